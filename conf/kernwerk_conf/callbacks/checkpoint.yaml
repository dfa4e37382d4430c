# Keep Lightning checkpoints of the best epochs in the run folder.
checkpoint:
  _target_: pytorch_lightning.callbacks.ModelCheckpoint
  monitor: validation_error
  mode: min
  save_top_k: 1
