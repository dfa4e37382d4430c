"""Starts the processes of one job, or joins those that torchrun, `srun` or submitit has started."""
