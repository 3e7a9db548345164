"""How launchers and shells report the end of a process."""

import signal
from collections.abc import Iterable, Mapping

from ringwatch.diagnose.match import LogMatch, Marker, Tier, message
from ringwatch.model.catalogue.job import SILENT_EXIT

_CODE = r"(?P<code>-?[1-9]\d{,2})\b"
_SIGNAL = r"(?P<signal>SIG[A-Z]+|\d{1,2})\b"

SIGNATURES = (
    # Paddle
    message(SILENT_EXIT, "ABORT!!! Out of all", after=r"(?:.{,60}rank=\[(?P<failed_rank>\d{1,6}))?"),
    message(SILENT_EXIT, "Container failed !!!", "Pod failed", "train job failed"),
    message(SILENT_EXIT, " status failed cmd ", before=r"Container rank (?P<failed_rank>\d{1,6})"),
    message(SILENT_EXIT, "] code ", before=r"'", after=rf"{_CODE} log (?P<log>\S*?workerlog\.\d+)"),
    message(SILENT_EXIT, " Exit code ", before=r"LAUNCH INFO [\d\-:, ]+", after=_CODE),
    # PyTorch
    message(
        SILENT_EXIT, "failed (exitcode: ", after=rf"{_CODE}(?:\) local_rank: (?P<failed_rank>\d{{1,6}}))?"
    ),
    message(SILENT_EXIT, "ChildFailedError"),
    message(SILENT_EXIT, "exitcode  : ", "exitcode : ", after=rf"{_CODE} \(pid"),
    message(SILENT_EXIT, "terminated with signal ", "Process received death signal ", after=_SIGNAL),
    message(SILENT_EXIT, " death signal, shutting down", before=rf"Received (?:Signals\.)?{_SIGNAL}"),
    message(
        SILENT_EXIT,
        "is killed by signal",
        before=r"DataLoader worker \(pid \d+\) ",
        after=r"(?!: Terminated)",
    ),
    message(SILENT_EXIT, "terminated with exit code ", "exits with return code = ", after=_CODE),
    message(SILENT_EXIT, " terminated with code ", before=r"Child process with PID \d+", after=_CODE),
    message(SILENT_EXIT, "died with ", before=r"\]' ", after=rf"<Signals\.{_SIGNAL}"),
    message(
        SILENT_EXIT,
        "returned non-zero exit status ",
        before=r"\]' ",
        after=_CODE,
        unless_before=r"\['(?:git|which|ninja)'.*",
        until=Marker.PROGRESS,
    ),
    # A launcher ends the other ranks once one has failed. A paste may stop before it says which.
    message(SILENT_EXIT, "Killing subprocess ", after=r"\d", tier=Tier.TEARDOWN, until=Marker.PROGRESS),
    message(
        SILENT_EXIT,
        " closing signal SIG",
        before=r"Sending process \d+",
        tier=Tier.TEARDOWN,
        until=Marker.PROGRESS,
    ),
    message(SILENT_EXIT, " died, exit code: ", after=_CODE),  # vLLM
    message(SILENT_EXIT, "Worker unexpectedly exits with", "because its worker process has died"),  # Ray
    # MPI and Slurm
    message(SILENT_EXIT, "exited on signal ", after=_SIGNAL),
    message(SILENT_EXIT, "processes exited with non-zero status", "BAD TERMINATION OF ONE OF YOUR"),
    message(SILENT_EXIT, "Per user-direction, the job has been aborted"),
    message(SILENT_EXIT, "Exited with exit code ", after=_CODE),
    message(
        SILENT_EXIT,
        ": Killed",
        ": Aborted",
        ": Terminated",
        before=r"srun: error: \S+ tasks? [\d,-]+",
    ),
    message(SILENT_EXIT, " Killed ", before=r"line \d+: \d+"),
)


def first_signals(exits: Iterable[LogMatch]) -> set[int | None]:
    """Return the signal of each file's first exit with a status. The launcher itself ends the later ones."""
    firsts: dict[str, int | None] = {}
    for each in exits:
        if each.details.keys() & {"code", "signal"}:
            firsts.setdefault(each.file, signal_of(each.details))
    signals = set(firsts.values())
    return signals - {signal.SIGTERM} or signals


def signal_of(details: Mapping[str, str]) -> int | None:
    """Return an exit's signal. Launchers give a name, a number, a negative status, or 128 plus the number."""
    if name := details.get("signal"):
        return int(name) if name.isdecimal() else getattr(signal.Signals, name, None)
    code = int(details.get("code", 0))
    return -code if code < 0 else code - 128 if 128 < code < 160 else None
