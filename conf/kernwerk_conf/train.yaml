defaults:
  - run
  - data: digits
  - model: mlp
  - loss: hsic
  - solver: gradient
  - trainer: default
  - _self_
  - experiment: null
