"""Finds the GPU behind the name that a device plugin, a DRA driver or Slurm gives to a device."""

import re

from ringwatch.model.gpu import GpuReading

UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# A shared device has a suffix such as ::3. Older drivers name a MIG device MIG-GPU-UUID/1/0.
WHOLE_GPU = re.compile(f"(?:MIG-)?(GPU-{UUID})")
MIG_DEVICE = re.compile(f"MIG-{UUID}")
# GKE's nvidia0, nvidia0/gi1 and nvidia0/vgpu2, and DRA's gpu-0 and gpu-0-mig-19-0-1.
BY_MINOR_NUMBER = re.compile(r"(?:nvidia|gpu-)(\d+)(?:/.*|-mig-.*)?")
# NVIDIA's network operator names its resources nvidia.com/... as well.
GPU_KIND = re.compile(r"nvidia\.com/(p?gpu|mig-)|(k8s\.)?gpu\.nvidia\.com")


def gpu_of(kind: str, device: str, known: GpuReading) -> str | None:
    """Return the GPU's UUID, "" for a GPU that cannot be identified, or None if the device is no GPU."""
    if whole := WHOLE_GPU.match(device):
        return whole[1]
    if mig := MIG_DEVICE.match(device):
        return next((gpu.uuid for gpu in known.gpus for each in gpu.mig_instances if each.uuid == mig[0]), "")
    if not GPU_KIND.match(kind):
        return None
    minor = BY_MINOR_NUMBER.fullmatch(device)
    return next((gpu.uuid for gpu in known.gpus if minor and gpu.minor_number == int(minor[1])), "")
