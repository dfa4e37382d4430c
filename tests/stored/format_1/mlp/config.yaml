_name_: train
data:
  _name_: table
  path: table.csv
  target: kind
  test_path: null
  features:
  - a
  - b
  drop: []
  task: auto
  holdout: 0.1
model:
  _name_: mlp
  depth: 2
  width: 4
  dropout: 0.5
loss:
  _name_: hsic
  input_kernel:
    _name_: rbf
    sigma: median
    learnable: false
    median_factor: 1.0
  residual_kernel:
    _name_: rbf
    sigma: median
    learnable: false
    median_factor: 2.0
  estimator: biased
solver:
  _name_: gradient
  optimizer: adamw
  lr: 0.1
  weight_decay: 0.0
  momentum: 0.9
  schedule: constant
  batch_size: 32
  patience: 15
  validation_fraction: 0.1
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  precision: 32
  max_epochs: 6
  max_steps: null
  gradient_clip_val: null
seed: 0
out: mlp
resume: false
overwrite: false
logger:
  _name_: none
