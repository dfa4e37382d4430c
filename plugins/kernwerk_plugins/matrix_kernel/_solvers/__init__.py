"""Block descent, and the solver of each block."""
