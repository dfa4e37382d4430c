"""The fused back end for closed forms on the CPU. Numba is imported only by the modules in here."""
