_name_: train
data:
  _name_: table
  path: table.csv
  target: load
  test_path: null
  features: null
  drop: []
  task: auto
  holdout: 0.1
  categorical: []
  group: null
  period: season
  missing: -200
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
  rank: null
  fused: false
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
  precision: 32
  max_epochs: null
  max_steps: 40
  gradient_clip_val: null
seed: 0
out: hsic
resume: false
overwrite: false
logger:
  _name_: none
