defaults:
  - run
  - data: digits
  - model: mlp
  - loss: hsic
  - solver: gradient
  - trainer: default
  - _self_
  - experiment: null

recipe:
  loss:
    hsic:
      # As in HSICLoss(): with the plain median, training can run off to where the loss saturates.
      residual_kernel: {rbf: {median_factor: 2.0}}
