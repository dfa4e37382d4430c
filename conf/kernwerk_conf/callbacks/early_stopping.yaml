# Stop once the validation error no longer falls.
early_stopping:
  _target_: pytorch_lightning.callbacks.EarlyStopping
  monitor: validation_error
  mode: min
  patience: 10
  min_delta: 0.0
