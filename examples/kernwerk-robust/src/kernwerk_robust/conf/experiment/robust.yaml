# @package _global_
# Kernel regression under Huber's loss, on a linear task with heavy-tailed noise.
defaults:
  - override /data: synthetic
  - override /model: nystrom
  - override /solver: reweighted

recipe:
  data:
    synthetic: {noise: laplace, features: 20, test_rows: 2000}
  model:
    nystrom:
      kernel: {matern32: {scale: 2.0}}
  solver:
    reweighted: {penalty: 0.001}
