"""Finds out which pods and Slurm jobs have been given the node's GPUs."""
