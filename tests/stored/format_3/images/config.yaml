_name_: train
data:
  _name_: image_folder
  path: train
  test_path: null
  classes: null
  size: 4
  mean:
  - 0.485
  - 0.456
  - 0.406
  std:
  - 0.229
  - 0.224
  - 0.225
  transform: null
  augment: true
  train_transform: null
  holdout: 0.0
  workers: auto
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
    momentum: 0.0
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
  validation_fraction: 0.1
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
  precision: 32
  max_epochs: 20
  max_steps: null
  gradient_clip_val: null
callbacks: {}
metrics: {}
seed: 0
out: images
resume: false
overwrite: false
logger:
  _name_: none
