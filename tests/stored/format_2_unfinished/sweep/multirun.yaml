hydra:
  run:
    dir: .
  sweep:
    dir: sweep
    subdir: ${hydra.job.num}
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: ${hydra.job.name}
    header: '${hydra.help.app_name} is powered by Hydra.

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: '${hydra.help.header}

      == Configuration groups ==

      Compose your configuration from those groups (group=option)


      $APP_CONFIG_GROUPS


      == Config ==

      Override anything in the config (foo.bar=value)


      $CONFIG


      ${hydra.help.footer}

      '
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  env: {}
  mode: MULTIRUN
  searchpath: []
  callbacks: {}
  output_subdir: null
  overrides:
    hydra:
    - hydra.sweep.dir='sweep'
    - hydra.mode=MULTIRUN
    task:
    - data=table
    - data.path=table.csv
    - data.features=[a,b]
    - trainer.precision=64
    - data.target=y
    - model.width=8
    - loss=sum
    - loss.losses=[hsic,mse]
    - trainer.max_epochs=3
    - seed=0,1
    - out=sweep
  job:
    name: kernwerk
    chdir: null
    override_dirname: data.features=[a,b],data.path=table.csv,data.target=y,data=table,loss.losses=[hsic,mse],loss=sum,model.width=8,out=sweep,seed=0,1,trainer.max_epochs=3,trainer.precision=64
    id: ???
    num: ???
    config_name: task_train
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: .
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: kernwerk_conf
      schema: pkg
      provider: main
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      experiment: null
      trainer: default
      solver: gradient
      loss: sum
      model: mlp
      data: table
      logger: none
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: none
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: basic
      hydra/output: default
  verbose: false
logger:
  _name_: none
seed: 0
out: sweep
resume: false
overwrite: false
sweep:
  objective: auto
  goal: auto
data:
  _name_: table
  path: table.csv
  target: 'y'
  test_path: null
  features:
  - a
  - b
  drop: []
  task: auto
  holdout: 0.1
  categorical: []
  group: null
  period: season
  missing: []
  sep: null
  decimal: null
  thousands: null
  encoding: null
  header: null
  skip: null
  units: null
  footer: null
  sheet: null
  dayfirst: null
model:
  _name_: mlp
  depth: 2
  width: 8
  dropout: 0.5
loss:
  _name_: sum
  losses:
  - hsic
  - mse
  weights: auto
solver:
  _name_: gradient
  optimizer: adamw
  lr: auto
  weight_decay: auto
  momentum: 0.9
  schedule: auto
  batch_size: auto
  patience: auto
  validation_fraction: 0.1
  warm_start: true
  length: auto
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  precision: 64
  max_epochs: 3
  max_steps: null
  gradient_clip_val: null
