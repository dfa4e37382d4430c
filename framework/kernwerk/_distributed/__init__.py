"""The ranks of a job, their devices and their memory."""
