"""The dictionary of base kernels."""
