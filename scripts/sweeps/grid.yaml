# Three losses at two learning rates, on the synthetic task. See docs/command-line.md.
program: kernwerk
project: kernwerk
method: grid
metric:
  name: validation/mse
  goal: minimize
parameters:
  loss:
    values: [hsic, mse, mae]
  solver.lr:
    values: [0.001, 0.01]
command:
  - ${program}
  - train
  - data=synthetic
  - model=linear
  - logger=wandb
  - out=runs/${oc.env:WANDB_SWEEP_ID}/${oc.env:WANDB_RUN_ID}
  - ${args_no_hyphens}
