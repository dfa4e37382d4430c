defaults:
  - run
  - _self_
  - experiment: null

# The folder of a training run or a comparison, or a model.ckpt.
run: ???
# pt2 for torch.export, or onnx, which needs kernwerk[onnx].
format: pt2
# Import the classes and functions that the run names by _target_. They can run any code.
trust: false
