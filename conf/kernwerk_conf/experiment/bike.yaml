# @package _global_
# Greenfeld and Shalit, Table 1. The result owes much to stopping short of the optimum,
# so the whole schedule is written out here and does not follow the defaults.
defaults:
  - override /data: bike
  - override /model: linear

trainer:
  max_steps: 12000

recipe:
  model:
    linear: {init: zeros}
  loss:
    hsic:
      estimator: biased
      input_kernel: {rbf: {sigma: 2.0}}
      residual_kernel: {rbf: {sigma: 1.0}}
    sum: {weights: null}
  solver:
    gradient:
      optimizer: adam
      lr: 0.001
      weight_decay: 0.0
      schedule: constant
      batch_size: 32
      patience: null
      validation_fraction: 0.0
      warm_start: false
      length: long
