# Each job of a sweep as a SLURM job, with a task for each device. Needs kernwerk[launchers].
defaults:
  - submitit_slurm

nodes: ${oc.select:trainer.num_nodes,1}
tasks_per_node: ${kernwerk.tasks_per_node:${oc.select:trainer.devices,1},${.gpus_per_node}}
cpus_per_task: 4
timeout_min: 60
# A job that runs out of time is queued again, and goes on from its checkpoint.
max_num_timeout: 3
setup: [export SLURM_KILL_BAD_EXIT=1]
