# Validate and keep an exponential moving average of the weights.
weight_averaging:
  _target_: pytorch_lightning.callbacks.EMAWeightAveraging
  # Lightning's 0.999 would leave a fifth of the initial weights in a run of 1,500 steps.
  decay: 0.99
