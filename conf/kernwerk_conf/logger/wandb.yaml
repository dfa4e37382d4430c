# Lightning's WandbLogger, with its local files in wandb/ of the run folder.
_name_: wandb
project: ${oc.env:WANDB_PROJECT,kernwerk}
entity: null
group: null
name: null
tags: []
# auto follows WANDB_MODE, and is otherwise online with a login and offline without.
mode: auto
# Upload the task's own files, such as model.ckpt, as an artifact.
checkpoint: false
# Also upload what has single rows of the data in it: scatter plots, predictions, a kernel model's checkpoint.
rows: false
# Seconds to wait for wandb's server, at the start of a run and again at its end.
timeout: 20
