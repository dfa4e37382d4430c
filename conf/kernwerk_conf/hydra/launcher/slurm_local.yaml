# slurm.yaml's layout on this machine, to try a sweep before it goes to the cluster. All jobs start at once.
defaults:
  - submitit_local

tasks_per_node: ${kernwerk.tasks_per_node:${oc.select:trainer.devices,1},${.gpus_per_node}}
timeout_min: 60
