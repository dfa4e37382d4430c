"""A job's wandb run. The job writes a journal; a process of its own reads that and talks to wandb.

So nothing that wandb does, be it to hang, crash or fail to import, can reach the job.
"""
