"""`ringwatch diagnose`: reads a failed job's logs, and prints the cause."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from ringwatch.cli import output
from ringwatch.cli.options import find_agent, is_flag, optional_agent_options, parsed
from ringwatch.config import host_lists
from ringwatch.diagnose import advice, files, incidents, job_logs, ranking
from ringwatch.model.catalogue import CATALOGUE
from ringwatch.model.catalogue.job import UNRECOGNISED_FAILURE
from ringwatch.model.findings import Severity

EXAMPLES = """\b
Examples:
  ringwatch diagnose log/                  # Paddle's workerlog.N, all ranks together
  ringwatch diagnose slurm-4711.out.gz
  ringwatch diagnose slurm-4711.out --agent gpu01    # did a GPU, link or switch fail then?
  kubectl logs --prefix --tail=-1 -l job-name=train | ringwatch diagnose -
"""


@click.command(epilog=EXAMPLES)
@click.argument("logs", metavar="LOG...", nargs=-1)
@click.option(
    "--nodes", metavar="LIST", callback=parsed(host_lists.expand),
    help="The job's nodes, for --agent.  [default: those that the logs name]",
)  # fmt: skip
@output.json_option
@optional_agent_options
def diagnose(logs: tuple[str, ...], nodes: tuple[str, ...] | None, as_json: bool) -> None:
    """Name the cause of a failed job from its logs: files, directories, or - for standard input.

    Only with --agent or --nodes does it ask the cluster whether a GPU, link or switch failed at that time.
    """
    job = _read(logs)
    result = ranking.diagnose(job.matches, job.traces, nccl_directory=_directory_without_link())
    more = {}
    if (is_flag("agent") or nodes) and not (result.healthy and job.is_whole):
        # The HTTP client takes a quarter of the memory that this command may use.
        from ringwatch.cli.diagnose_cluster import look_up  # noqa: PLC0415

        hosts = nodes or incidents.hosts_in(job.matches, job.traces)
        periods = incidents.periods_of(result.first, job.matches, job.written)
        found, more["history"] = look_up(find_agent(), hosts, periods)
        result = result._replace(findings=incidents.joined(result.findings, found))

    summary = _summary(result, is_whole=job.is_whole)
    if as_json:
        output.print_json(
            findings=result.findings, summary=summary, read=job.read, problems=job.problems, **more
        )
    else:
        _print([summary, *more.values()], result.findings)
    sys.exit(output.exit_status(result.findings, could_tell=job.is_whole and result.healthy is not None))


def _print(paragraphs: Sequence[str], findings: Sequence[ranking.LogFinding]) -> None:
    output.echo("\n".join(map(output.fill_terminal, paragraphs)) + "\n" * bool(findings))
    for finding in findings:
        meaning = CATALOGUE[finding.cause].meaning
        if not finding.node:  # it comes from the logs, and not from a node's history
            meaning = advice.MEANINGS.get(finding.cause, meaning)
        output.print_lines([*output.explained_finding_lines(finding, meaning), output.Line("")])


def _read(logs: Sequence[str]) -> job_logs.JobLogs:
    """Read the logs, or exit if there are none."""
    if not logs and sys.stdin and sys.stdin.isatty():
        raise click.UsageError("name a log or a directory of logs, or pipe one in")
    missing = [path for path in logs if path != files.STANDARD_INPUT and _is_missing(path)]
    for path in missing:
        output.print_error(f"{path} does not exist")
    if missing:
        sys.exit(output.ExitStatus.BAD_INPUT)

    job = job_logs.read_job(logs or [files.STANDARD_INPUT])
    for file, problem in job.problems.items():
        output.print_error(f"{file} {problem}")
    if not job.read:
        sys.exit(output.ExitStatus.BAD_INPUT)
    return job


def _is_missing(path: str) -> bool:
    """Check only that the path exists. Other errors, such as a permission, show when it is read."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _summary(result: ranking.Diagnosis, *, is_whole: bool) -> str:
    causes = [each.cause for each in result.findings if each.severity is not Severity.INFO]
    if any(each.cause == UNRECOGNISED_FAILURE.name for each in result.findings[:1]):
        return "The log shows a failure, and no known cause matches."
    if causes:
        where = f", seen by {result.findings[0].node}" if result.findings[0].node else ""
        others = " What else is listed may follow from it." if causes[1:] else ""
        return f"Cause: {causes[0]}{where}.{others}"
    if not is_whole:
        return "No failure found in what could be read, but part of the logs could not be."
    if result.healthy:
        return f"No failure found. The job got as far as {result.healthy}"
    if result.findings:
        return f"No failure is certain. Possible: {result.findings[0].cause}."
    return (
        "Nothing recognised: no known failure, and no sign that the job ran. Run it again with "
        "NCCL_DEBUG=INFO (and GLOG_v=3 for Paddle, or TORCH_CPP_LOG_LEVEL=INFO for PyTorch), "
        "and give every rank's log."
    )


LIBRARY_DIRECTORIES = (
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/local/lib",
)


def _directory_without_link() -> str:
    """Return the directory that has libnccl.so.2 but no libnccl.so, or "" if there is none."""
    directories = [*filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")), *LIBRARY_DIRECTORIES]
    for directory in directories:
        # Unlike Path.exists, this does not raise for a directory that may not be read.
        if os.access(Path(directory, "libnccl.so.2"), os.F_OK):
            return "" if os.access(Path(directory, "libnccl.so"), os.F_OK) else directory
    return ""
