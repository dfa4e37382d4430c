"""The dictionary of base kernels."""

from kernwerk_plugins.matrix_kernel._dictionary.terms import Term as Term  # Pickles look for it here.
