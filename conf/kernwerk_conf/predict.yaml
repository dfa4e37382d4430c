defaults:
  - run
  - reading
  - _self_
  - experiment: null

# The folder of a training run or a comparison, or a model.ckpt.
run: ???
data:
  path: ???
