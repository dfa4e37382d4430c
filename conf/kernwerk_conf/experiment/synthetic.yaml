# @package _global_
# Greenfeld and Shalit, Figure 1. The learning rate is the middle of the range that they draw from; they give no
# number of steps. Under Adam, solver.weight_decay is their l₂ penalty.
defaults:
  - override /data: synthetic
  - override /model: linear

trainer:
  max_steps: 3000

recipe:
  model:
    linear: {init: zeros}
  loss:
    hsic:
      estimator: biased
      input_kernel: {rbf: {sigma: 1.0}}
      residual_kernel: {rbf: {sigma: 1.0}}
    sum: {weights: null}
  solver:
    gradient:
      optimizer: adam
      lr: 0.00015
      weight_decay: 0.0
      schedule: constant
      batch_size: 32
      patience: null
      validation_fraction: 0.0
      warm_start: false
      length: long
