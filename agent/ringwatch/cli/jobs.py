"""`ringwatch jobs`: prints the jobs on a node, with their nodes, and whom a stalled one waits for."""

import sys

import click

from ringwatch.api.messages import JOBS_PATH, EmptyRequest, JobsReply
from ringwatch.cli.agent import read_private
from ringwatch.cli.connection import AgentConnection
from ringwatch.cli.options import private_options
from ringwatch.cli.output import (
    LEVEL_COLOURS,
    Line,
    exit_status,
    finding_lines,
    fix_lines,
    json_option,
    print_json,
    print_lines,
    wrapped,
)
from ringwatch.model.findings import Component
from ringwatch.model.jobs import JobState, JobStatus
from ringwatch.model.text import counted
from ringwatch.views.rows import JobRow, job_row

EXAMPLES = """\b
Examples:
  ringwatch jobs
  ringwatch jobs --agent gpu07 --json
"""
NODES_SHOWN = 64


@click.command(epilog=EXAMPLES)
@json_option
@private_options
def jobs(agent: AgentConnection, as_json: bool) -> None:
    """Show the jobs on an agent's node, and those that stalled there in the last week.

    It takes any one of the tokens. Exit status 1 is a stall or a straggler, and 3 is a job whose state is
    unknown.
    """
    reply = read_private(agent, JOBS_PATH, EmptyRequest(), JobsReply)
    if as_json:
        print_json(findings=reply.findings, node=reply.node, jobs=reply.jobs)
    else:
        print_lines(_reply_lines(reply))
    could_tell = reply.sees_gpus and all(job.state is not JobState.UNKNOWN for job in reply.jobs)
    sys.exit(exit_status(reply.findings, could_tell=could_tell))


def job_lines(job: JobRow) -> list[Line]:
    status = job.status
    return [
        *wrapped("", f"Job {job.name}: {status.text}", LEVEL_COLOURS.get(status.level)),
        *wrapped("  ", status.detail),
        *wrapped("  Nodes:    ", job.nodes),
        *wrapped("  Findings: ", "; ".join(job.findings)),
        *(line for each in job.history for line in wrapped("  ", each)),
    ]


def _reply_lines(reply: JobsReply) -> list[Line]:
    caveat = "" if reply.sees_gpus else " (its GPUs' processes cannot be read, so there may be more)"
    lines = wrapped("", f"{reply.node}: {counted(sum(not job.ended for job in reply.jobs), 'job')}{caveat}")
    for job in reply.jobs:
        lines += [Line(""), *job_lines(job_row(job, NODES_SHOWN)), *_processes(job)]
    for finding in (each for each in reply.findings if each.component is not Component.JOB):
        lines += [Line(""), *finding_lines(finding)]
    return lines + fix_lines(each for each in reply.findings if each.component is Component.JOB)


def _processes(job: JobStatus) -> list[Line]:
    named = (
        f"process {each.pid} on {each.node}" + ("" if each.rank is None else f" (rank {each.rank})")
        for each in job.waiting_for
    )
    return wrapped("  Waits for: ", ", ".join(named))
