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
  _name_: trees
loss:
  _name_: mse
solver:
  _name_: boosting
  leaves: 31
  lr: 0.1
  trees: 5
  validation_fraction: 0.0
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  precision: 32
  max_epochs: null
  max_steps: null
  gradient_clip_val: null
seed: 0
out: trees
resume: false
overwrite: false
logger:
  _name_: none
