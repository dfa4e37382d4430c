# @package _global_
# The default dictionary on the three views of each leaf.
defaults:
  - override /data: leaves
  - override /model: matrix_kernel
  - override /solver: block_descent

recipe:
  model:
    matrix_kernel:
      groups: {view 0: v0_*, view 1: v1_*, view 2: v2_*}
