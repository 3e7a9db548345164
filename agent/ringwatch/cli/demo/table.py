"""The agents' rings as a table that fits 80 columns."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.table import Column, Table
from rich.text import Text

from ringwatch.cli.demo.agents import Agent
from ringwatch.model.snapshot import State
from ringwatch.web.overview.lanes import lane_rows
from ringwatch.web.overview.units import ABSENT

STYLES: dict[str, str] = {State.OK: "green", State.SUSPECT: "yellow", State.FAULTY: "bold red"}


class Row(NamedTuple):
    node: str
    state: str
    partners: str = ABSENT
    bandwidth: str = ABSENT
    latency: str = ABSENT
    passed: str = ABSENT
    failed: str = ABSENT
    fault: str = ABSENT


def row(agent: Agent) -> Row:
    if not agent.status or not agent.lane:
        return Row(agent.node.name, State.UNKNOWN if agent.status else "silent")
    lane = lane_rows(agent.status)[0]
    return Row(
        node=agent.status.node,
        state=lane.status.text,
        partners=" ".join(lane.partners) or ABSENT,
        bandwidth=lane.bandwidth,
        latency=lane.latency,
        passed=str(lane.passed),
        failed=str(lane.failed),
        fault=", ".join(lane.faults) or ABSENT,
    )


def table(rows: Sequence[Row]) -> Table:
    # The widths keep the columns from jumping as the values change.
    drawn = Table(
        Column("node", width=5),
        Column("state", width=7),
        Column("partners", width=11),
        Column("bandwidth", width=10, justify="right"),
        Column("latency", width=8, justify="right"),
        Column("passed", width=6, justify="right"),
        Column("failed", width=6, justify="right"),
        Column("fault", overflow="fold"),
        box=None,
        pad_edge=False,
    )
    for node, state, *measured, fault in rows:
        style = STYLES.get(state, "dim")
        drawn.add_row(Text(node), Text(state, style), *map(Text, measured), Text(fault, style))
    return drawn
