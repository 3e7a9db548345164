"""Libraries and drivers that are missing, or do not fit each other."""

from ringwatch.diagnose.match import Marker, Tier, message
from ringwatch.model.catalogue.job import CUDA_DRIVER_MISMATCH, NCCL_VERSION_MISMATCH
from ringwatch.model.catalogue.ring import NCCL_LIBRARY_MISSING

# TensorFlow tries every library that it knows, and vLLM says so when it can do without.
_OPTIONAL = r"dlerror: |Failed to import NCCL library: "

SIGNATURES = (
    message(
        NCCL_LIBRARY_MISSING,
        "libnccl.so: cannot open shared",
        "dynamic library (libnccl.so",
        "dynamic library: libnccl.so",
        "You may need to install 'nccl2'",
    ),
    message(
        NCCL_LIBRARY_MISSING,
        "libnccl.so.2: cannot open shared",
        "libnccl.so.1: cannot open shared",
        unless_before=_OPTIONAL,
    ),
    message(
        NCCL_LIBRARY_MISSING,
        "Failed to load NCCL library",
        "Cannot find libnccl",
        "Unable to load NCCL library",
        "Unable to load NCCL",
        "NCCL library not found",
        "Can not find library: libnccl.so",
        "libnccl.so.2 => not found",
        "name 'ncclGetVersion' is not defined",
        unless_before=_OPTIONAL,
        until=Marker.PROGRESS,
    ),
    message(
        NCCL_LIBRARY_MISSING,
        "Distributed package doesn't have NCCL",
        fix="This PyTorch was built without NCCL. Install a CUDA build for Linux, or use the gloo backend.",
    ),
    # NCCL itself looks for each version of a plugin's symbol in turn.
    message(NCCL_VERSION_MISMATCH, "undefined symbol: nccl", after=r"(?!\w*(?:Plugin|_v\d))"),
    message(
        NCCL_VERSION_MISMATCH,
        "Mismatched NCCL version",
        "NCCL version mismatch",
        "NCCL library is too old",
        "NCCL library version is too old",
        "NCCL library is not backwards compatible",
        "compiled with too old version of NCCL",
    ),
    message(
        CUDA_DRIVER_MISMATCH,
        "driver version is insufficient",
        "cudaErrorInsufficientDriver",
        "unsupported display driver",
        "SYSTEM_DRIVER_MISMATCH",
        "cudaErrorSystemDriverMismatch",
        "forward compatibility was attempted",
        "COMPAT_NOT_SUPPORTED_ON_DEVICE",
        "river/library version mismatch",
        "NVML_ERROR_LIB_RM_VERSION_MISMATCH",
        "RM has detected an NVML/RM version mismatch",
        "CUDA Driver version found is",
        "NVIDIA driver on your system is too old",
        "NVRM: API mismatch",
        "does not match DSO version",
        "PTX was compiled with an unsupported toolchain",
        "requires a newer CUDA driver",
        "is a stub library",
        "unsatisfied condition: cuda",
    ),
    # Job scripts call nvidia-smi, which can fail where CUDA still works.
    message(CUDA_DRIVER_MISMATCH, "NVML: Driver/library version mismatch", until=Marker.RAN),
    message(CUDA_DRIVER_MISMATCH, "Cuda failure 'API call is not supported in the", tier=Tier.AMBIGUOUS),
)
