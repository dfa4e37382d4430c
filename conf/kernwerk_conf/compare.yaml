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

# Small fits gain nothing from threads, so each core takes its own.
trainer:
  devices: all

# A comparison makes over a hundred fits, and a table needs no network of an image's size.
recipe:
  model:
    mlp: {width: 64, dropout: 0.0}
