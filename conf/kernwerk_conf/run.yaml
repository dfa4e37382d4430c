# The keys that every task has.
defaults:
  - logger: none
  - _self_
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none

seed: 0
out: runs/${now:%Y%m%d-%H%M%S-%f}
resume: false
overwrite: false
# The metric by which -m chooses its best job.
sweep:
  objective: auto
  goal: auto

# Kernwerk makes the run folder itself, once the config has passed its checks.
hydra:
  output_subdir: null
  job:
    name: kernwerk
  run:
    dir: .
  sweep:
    dir: ${out}
