# The other keys, such as lags and fdr, come from the task's constructor.
defaults:
  - run
  - reading
  - _self_
  - experiment: null

data:
  path: ???
  time: null
  trial: null
  features: null
  covariates: null
  groups: null
  drop: []
  transpose: false

# Several processes divide the effect nodes among them.
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
