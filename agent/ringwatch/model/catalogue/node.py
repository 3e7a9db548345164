"""The causes that concern the node as a whole."""

from ringwatch.model.findings import Cause, Component, Severity

WORKER_STUCK = Cause(
    "worker_stuck",
    Severity.CRITICAL,
    Component.NODE,
    meaning="A worker has outlived SIGKILL by 10 s, so it is stuck in a driver. No other starts behind it.",
    fix="Read `/proc/PID/stack` and the kernel log to see which driver. Drain the node and reboot it.",
    clears="When the process is gone.",
)
STATE_NOT_SAVED = Cause(
    "state_not_saved",
    Severity.WARNING,
    Component.NODE,
    meaning="The agent cannot keep its state in `state_dir`. A restart would lose its holds, its faults and "
    "what it knows of the node's parts.",
    fix="Free some space, make the folder writable for the agent, or set `state_dir` to a local disk.",
    clears="When the state has been written. If it could not be read at the start, after a restart.",
)
