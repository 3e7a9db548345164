"""Who has been given the GPUs: pods by the kubelet, and jobs by Slurm."""
