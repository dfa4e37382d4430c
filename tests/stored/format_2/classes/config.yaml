_name_: train
data:
  _name_: table
  path: table.csv
  target: site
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
  _name_: linear
  init: zeros
loss:
  _name_: cross_entropy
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
out: classes
resume: false
overwrite: false
logger:
  _name_: none
