defaults:
  - run
  - reading
  - _self_
  - experiment: null

# The folder of a training run or a comparison, or a model.ckpt.
run: ???
# Where the model runs: auto, cpu, cuda or cuda:N.
device: auto
# Import the classes and functions that the run names by _target_. They can run any code.
trust: false
# The level, such as 0.9, of a regression's prediction intervals or a classifier's sets.
interval: null
# The levels, such as [0.1,0.5,0.9], of a regression's quantiles.
quantiles: null
# For a model of curves, the coordinates at which to predict, such as [0.5,1.5].
at: null
# Also write the inputs of the model's last layer, as features.npy.
features: false
data:
  # A table, or for a model of images a folder or one image. For data of your own, give _target_ instead.
  path: null
  # A table of labelled rows from the same site, to which the model is first adapted.
  labelled: null
