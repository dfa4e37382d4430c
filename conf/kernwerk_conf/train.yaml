defaults:
  - run
  - data: digits
  - model: mlp
  - loss: hsic
  - solver: gradient
  - trainer: default
  - callbacks: null
  - _self_
  - experiment: null

# Each maps a name of your choice to a _target_ with its arguments.
callbacks: {}
metrics: {}
