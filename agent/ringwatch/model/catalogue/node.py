"""The causes that concern the node as a whole."""

from ringwatch.model.findings import Cause, Component, Severity

WORKER_STUCK = Cause(
    "worker_stuck",
    Severity.CRITICAL,
    Component.NODE,
    meaning="A worker is still there 10 s after SIGKILL, so it is stuck in a driver. The agent starts no "
    "other in its place.",
    fix="Read `/proc/PID/stack` and the kernel log to see which driver. Drain the node and reboot it.",
    clears="When the process is gone.",
)
STATE_NOT_SAVED = Cause(
    "state_not_saved",
    Severity.WARNING,
    Component.NODE,
    meaning="The agent cannot keep its state in `state_dir`. A restart would lose its holds, its faults and "
    "its list of the node's devices.",
    fix="Free some space, make the folder writable for the agent, or set `state_dir` to a local disk.",
    clears="When the state has been written. If it could not be read at the start, after a restart.",
)

EACH_RUN = "Only `doctor` reports it, and it keeps nothing between runs."

GPU_UNUSABLE = Cause(
    "gpu_unusable",
    Severity.CRITICAL,
    Component.JOB,
    meaning="The machine has GPUs, but a job that starts here cannot use them.",
    fix="If `nvidia-smi` fails on the host, repair the driver. If it works there, give the container the "
    "GPUs: `--gpus all` for Docker, or a limit on `nvidia.com/gpu` for a pod.",
    clears=EACH_RUN,
)
NCCL_SETTING_WRONG = Cause(
    "nccl_setting_wrong",
    Severity.WARNING,
    Component.JOB,
    meaning="A variable, or a line of `nccl.conf`, does not do what it seems to, and NCCL gives no warning. "
    "It is `critical` if NCCL would not start.",
    fix="Correct the setting that the evidence names.",
    clears=EACH_RUN,
)
