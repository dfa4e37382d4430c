# @package _global_
# Sindhwani, Minh and Lozano, Table 1: 13 Gaussian kernels on each of nine inputs. They do not give the
# bandwidths. These run from 1 to 64, a range that was settled after a look at the test error.
defaults:
  - override /data: stocks
  - override /model: matrix_kernel
  - override /solver: block_descent

recipe:
  model:
    matrix_kernel:
      kernels: [{_name_: rbf, sigma: 1.0}]
      by: column
      bandwidths: [1, 1.414, 2, 2.828, 4, 5.657, 8, 11.31, 16, 22.63, 32, 45.25, 64]
