"""The local ring: NCCL among one node's own GPUs."""
