_name_: train
data:
  _name_: table
  path: table.csv
  target: 'y'
  test_path: null
  features: null
  drop: z
  task: auto
  holdout: 0.1
  categorical: []
  group: patient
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
  _name_: mse
solver:
  _name_: least_squares
  alpha: 0.0
  validation_fraction: 0.0
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  precision: 64
  max_epochs: null
  max_steps: null
  gradient_clip_val: null
callbacks: {}
metrics: {}
seed: 0
out: linear
resume: false
overwrite: false
logger:
  _name_: none
