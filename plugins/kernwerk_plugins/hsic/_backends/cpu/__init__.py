"""The fused back end for Gaussian kernels on the CPU. Numba is imported only by the modules in here."""
