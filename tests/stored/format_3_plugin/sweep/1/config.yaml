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
  weight: null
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
  timezone: null
  percent: null
model:
  _name_: linear
  init: zeros
loss:
  _name_: hsic
  input_kernel:
    _name_: matern
    sigma: 3.0
  residual_kernel:
    _name_: rbf
    sigma: median
    learnable: false
    median_factor: 2.0
    momentum: 0.0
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
  validation_fraction: 0
  warm_start: true
  length: auto
  scheduler: null
  interval: auto
  monitor: auto
  mode: auto
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  precision: 64
  max_epochs: null
  max_steps: 20
  gradient_clip_val: null
callbacks: {}
metrics: {}
seed: 0
out: sweep/1
resume: false
overwrite: false
logger:
  _name_: none
