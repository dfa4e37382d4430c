# A search for a network that learns the digits with HSIC. See docs/command-line.md.
program: kernwerk
project: kernwerk
method: bayes
run_cap: 20
metric:
  name: validation/accuracy
  goal: maximize
parameters:
  solver.lr:
    distribution: log_uniform_values
    min: 1.0e-4
    max: 1.0e-2
  solver.batch_size:
    values: [32, 64, 128]
  model.width:
    values: [64, 256]
command:
  - ${program}
  - train
  - data=digits
  - model=mlp
  - loss=hsic
  - logger=wandb
  - out=runs/${oc.env:WANDB_SWEEP_ID}/${oc.env:WANDB_RUN_ID}
  - ${args_no_hyphens}
