"""The NCCL ring among one node's own GPUs."""
