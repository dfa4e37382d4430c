_name_: train
data:
  _name_: table
  path: table.csv
  target: 'y'
  test_path: null
  features:
  - a
  - b
  drop: []
  task: auto
  holdout: 0.1
  categorical: []
  group: null
  period: season
  missing: []
  sep: null
  decimal: null
  thousands: null
  encoding: null
  header: null
  skip: null
  units: null
  footer: null
  sheet: null
  dayfirst: null
model:
  _name_: mlp
  depth: 2
  width: 8
  dropout: 0.5
loss:
  _name_: sum
  losses:
  - _name_: hsic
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
    rank: null
    fused: false
  - _name_: mse
  weights: auto
solver:
  _name_: gradient
  optimizer: adamw
  lr: auto
  weight_decay: auto
  momentum: 0.9
  schedule: auto
  batch_size: auto
  patience: auto
  validation_fraction: 0.1
  warm_start: true
  length: auto
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  precision: 64
  max_epochs: 3
  max_steps: null
  gradient_clip_val: null
seed: 0
out: sweep/0
resume: false
overwrite: false
logger:
  _name_: none
