"""`ringwatch fabric`: prints the leaves with their ports and uplinks, and what is bad or untested."""

import sys
from collections import Counter
from collections.abc import Sequence

import click

from ringwatch.api.messages import FABRIC_PATH, CabledPort, FabricReply
from ringwatch.cli.connection import AgentConnection
from ringwatch.cli.members import ask_all, silent_lines
from ringwatch.cli.options import reader_options
from ringwatch.cli.output import (
    LEVEL_COLOURS,
    Line,
    exit_status,
    findings_of,
    fix_lines,
    json_option,
    print_json,
    print_lines,
    wrapped,
)
from ringwatch.model.fabric import FabricScope, UplinkState
from ringwatch.model.findings import Level
from ringwatch.model.text import counted, first_few, natural_key
from ringwatch.views.fabric import LEVELS, LeafSummary, bad_spines, leaves_of

EXAMPLES = """\b
Examples:
  ringwatch fabric
  ringwatch fabric --agent gpu07 --json
"""
LEAVES_SHOWN = 4


@click.command(epilog=EXAMPLES)
@json_option
@reader_options
def fabric(agent: AgentConnection, as_json: bool) -> None:
    """Show each leaf with its ports and uplinks, the worst first.

    It asks every member, and starts no probe. Exit status 1 is a finding, and 3 is a part that is untested.
    """
    nodes, silent = ask_all(agent, FABRIC_PATH, FabricReply)
    nodes.sort(key=lambda each: natural_key(each.node))
    leaves, findings = leaves_of(nodes), findings_of(nodes)
    if as_json:
        print_json(findings=findings, leaves=leaves, silent=silent)
    else:
        print_lines([*map_lines(leaves), *silent_lines(silent), *fix_lines(findings)])
    could_tell = bool(leaves) and not silent and all(leaf.level is Level.OK for leaf in leaves)
    sys.exit(exit_status(findings, could_tell=could_tell))


def map_lines(leaves: Sequence[LeafSummary]) -> list[Line]:
    known = sum(bool(leaf.switch) for leaf in leaves)
    states = Counter(each.state for leaf in leaves for each in leaf.uplinks)
    parts = [
        f"{known:,} {'leaf' if known == 1 else 'leaves'}",
        counted(sum(len(leaf.ports) for leaf in leaves), "port"),
        counted(states.total(), "uplink"),
    ]
    by_state = ", ".join(f"{states[state]:,} {state}" for state in UplinkState if states[state])
    lines = wrapped("", ", ".join(parts) + (f" ({by_state})" if by_state else ""))
    for fault, reporters in bad_spines(leaves):
        seen_from = first_few(sorted(reporters, key=natural_key), LEAVES_SHOWN)
        text = f"The spine at {fault.link} is {fault.kind}, seen from {seen_from}"
        lines += [Line(""), *wrapped("", text, LEVEL_COLOURS[LEVELS[fault.kind]])]
    return lines + [line for leaf in leaves for line in (Line(""), *_leaf(leaf))]


def _leaf(leaf: LeafSummary) -> list[Line]:
    group = f" in {leaf.group}" if leaf.group else ""
    state = "not fully tested" if leaf.level is Level.UNKNOWN else leaf.level
    title = f"{leaf.switch or 'Other ports'} ({', '.join(leaf.rails)}){group}: {state}"
    lines = wrapped("", title, LEVEL_COLOURS.get(leaf.level, "green"))
    for port in leaf.ports:
        if port.level is not Level.OK:
            causes = ", ".join(port.causes) or "untested, or being checked"
            lines += wrapped("  ", f"Port {_port(port)} {port.device}: {causes}", LEVEL_COLOURS[port.level])
    for each in leaf.uplinks:
        if each.state is not UplinkState.OK and (each.detail or not leaf.limit):
            text = f"Uplink to {each.link} is {each.state}" + (each.detail and f": {each.detail}")
            lines += wrapped("  ", text, LEVEL_COLOURS[LEVELS[each.state]])
    for fault in leaf.faults:
        if fault.scope is FabricScope.UPLINK and not fault.link:
            text = f"An uplink is {fault.kind}: {fault.evidence}"
            lines += wrapped("  ", text, LEVEL_COLOURS[LEVELS[fault.kind]])
    if leaf.limit:
        lines += wrapped("  ", leaf.limit[0].upper() + leaf.limit[1:], LEVEL_COLOURS[Level.UNKNOWN])
    good_ports = " ".join(_port(port) for port in leaf.ports if port.level is Level.OK)
    good_uplinks = " ".join(each.link for each in leaf.uplinks if each.state is UplinkState.OK)
    return lines + wrapped("  Ports ok:   ", good_ports) + wrapped("  Uplinks ok: ", good_uplinks)


def _port(port: CabledPort) -> str:
    return f"{port.switch_port}={port.node}" if port.switch_port else port.node
