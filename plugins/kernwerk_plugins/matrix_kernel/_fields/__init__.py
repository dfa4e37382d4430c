"""Ridge regression with matrix-valued kernels that are not separable, such as those of vector fields."""
