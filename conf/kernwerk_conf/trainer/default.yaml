accelerator: auto
devices: 1
num_nodes: 1
precision: 32
# With neither limit, the solver sets one.
max_epochs: null
max_steps: null
gradient_clip_val: null
