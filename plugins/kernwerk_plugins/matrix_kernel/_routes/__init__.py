"""The exact and the low-rank route from a dictionary to Gram matrices, folds and a solution."""
