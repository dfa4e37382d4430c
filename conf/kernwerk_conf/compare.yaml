# The other keys, such as losses and seeds, come from the task's constructor.
defaults:
  - run
  - data: table
  - model: mlp
  - loss: null
  - solver: gradient
  - trainer: default
  - _self_
  - experiment: null

# Small fits gain nothing from threads, so they run in one process for each core.
trainer:
  devices: all

# A comparison makes over a hundred fits, and a table needs a smaller network than images do.
recipe:
  model:
    mlp: {width: 64, dropout: 0.0}
