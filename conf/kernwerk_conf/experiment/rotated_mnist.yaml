# @package _global_
# Greenfeld and Shalit, Figure 3. The learning rate is the middle of the range that they draw from.
defaults:
  - override /data: rotated_mnist

trainer:
  max_epochs: 7

recipe:
  loss:
    hsic:
      estimator: biased
      input_kernel: {rbf: {sigma: 22.0}}
      residual_kernel: {rbf: {sigma: 1.0}}
    sum: {weights: null}
  solver:
    gradient:
      optimizer: adam
      lr: 0.00025
      weight_decay: 0.0
      schedule: constant
      batch_size: 32
      patience: null
      validation_fraction: 0.0
      warm_start: false
      length: long
