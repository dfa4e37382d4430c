_name_: train
data:
  _name_: table
  path: table.csv
  target:
  - 'y'
  - z
  test_path: null
  features:
  - a
  - b
  drop: []
  task: auto
  holdout: 0.1
model:
  _name_: matrix_kernel
  kernels: null
  by: auto
  groups: null
  bandwidths: null
  rank: 3
loss:
  _name_: mse
solver:
  _name_: block_descent
  lam: 0.01
  cv: null
  p: 1.0
  elastic_net: null
  learn_weights: true
  output_kernel: learn
  output_graph: null
  tau: null
  rho: 1.0
  route: auto
  memory_gb: null
  ridge_step: auto
  output_step: auto
  hazan_steps: 30
  accelerate: true
  prune: true
  tol: 0.005
  max_iter: 500
  dtype: float64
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
out: low_rank
resume: false
overwrite: false
logger:
  _name_: none
