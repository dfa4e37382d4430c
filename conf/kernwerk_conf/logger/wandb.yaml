_name_: wandb
project: kernwerk
entity: null
group: null
name: null
tags: []
# auto follows WANDB_MODE, and is otherwise online with a login and offline without.
mode: auto
