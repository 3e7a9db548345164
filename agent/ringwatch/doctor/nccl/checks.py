"""Judges NCCL's settings, and the interface on which its ranks find each other."""

import difflib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ringwatch.config.nccl import (
    CONF_FILE,
    FIRST_WITH_CONF_FILE,
    GID_INDEX,
    HCA,
    Variable,
    is_garbled,
    tidied,
)
from ringwatch.doctor.check import Check, judged, with_commands
from ringwatch.doctor.nccl.interfaces import IFNAME, SocketAddress, is_named
from ringwatch.doctor.nccl.ports import TransportPlan
from ringwatch.doctor.nccl.variables import Variables
from ringwatch.model.catalogue.job import NO_SOCKET_INTERFACE, PEER_UNREACHABLE
from ringwatch.model.catalogue.node import NCCL_SETTING_WRONG
from ringwatch.model.findings import Finding, Severity
from ringwatch.model.text import counted

LISTS = (IFNAME, HCA)
NUMBERS = (GID_INDEX, "NCCL_IB_DISABLE", "NCCL_IB_TC", "NCCL_IB_SL", "NCCL_IB_TIMEOUT", "NCCL_P2P_DISABLE")
LIKENESS = 0.91  # about one letter in the shortest name
MEANT_AS_A_NAME = re.compile(r"\ufeff?\s*(?:export\s+)?(NCCL_\w+)\s*")


def spelling_check(variables: Variables) -> Check:
    own = [each for each in variables.by_name.values() if MEANT_AS_A_NAME.fullmatch(each.name)]
    places = " and ".join(["the environment", *map(str, variables.files)])
    findings = [finding for variable in own for finding in _mistakes(variable, variables)]
    findings += _unread_files(variables)
    return judged("NCCL settings", f"{counted(len(own), 'variable')} in {places}", findings)


def _unread_files(variables: Variables) -> Iterator[Finding]:
    for path in variables.wide_files:
        yield NCCL_SETTING_WRONG.found(f"NCCL ignores {path}, which is in UTF-16", fix="Save it as ASCII.")
    chosen = variables.text(CONF_FILE)
    if chosen and Path(chosen) not in (*variables.files, *variables.wide_files):
        why = "that file cannot be read" if variables.version >= FIRST_WITH_CONF_FILE else "it takes 2.23"
        yield NCCL_SETTING_WRONG.found(f"NCCL ignores {variables[CONF_FILE]}: {why}")


def _mistakes(variable: Variable, variables: Variables) -> Iterator[Finding]:
    name, value = MEANT_AS_A_NAME.sub(r"\1", variable.name), variable.value
    bare = value.strip(" \t\r\"'")
    if name != variable.name:
        evidence = f"NCCL ignores {variable}: the name must be all that stands before the `=`"
        yield NCCL_SETTING_WRONG.found(evidence, fix=with_commands("Write that line as:", f"{name}={bare}"))
    elif name not in (*LISTS, *NUMBERS):
        if meant := difflib.get_close_matches(name, (*LISTS, *NUMBERS), n=1, cutoff=LIKENESS):
            fix = variables.fix(f"It is probably meant to be {meant[0]}.", meant[0], value)
            yield NCCL_SETTING_WRONG.found(f"NCCL ignores {variable}: it has no such variable", fix=fix)
        elif variable.origin and bare != value:
            evidence = f"in {variable}, the quotes, blanks or line end are part of the value"
            yield NCCL_SETTING_WRONG.found(evidence, fix=variables.fix("Leave them out.", name, bare))
    elif name in LISTS and is_garbled(value):
        yield NCCL_SETTING_WRONG.found(
            f"in {variable}, stray characters become part of a name, which then matches nothing",
            fix=variables.fix(
                "Use commas alone, and `^` or `=` only at the very start.", name, tidied(value)
            ),
        )
    elif name in NUMBERS and value and not re.match(r"\s*[-+]?\d", value):
        number = {"true": "1", "yes": "1", "on": "1"}.get(bare.lower(), bare if bare.isdecimal() else None)
        fix = variables.fix("It takes a bare number.", name, number)
        yield NCCL_SETTING_WRONG.found(f"NCCL reads {variable} as 0", fix=fix)


INTERFACE = "NCCL interface"
GLOO_IFNAME = "GLOO_SOCKET_IFNAME"
# What container runtimes and cluster networks name the devices that end at this machine.
INSIDE_ONLY = ("docker", "br-", "virbr", "veth", "cni", "podman", "lxcbr", "lxdbr", "kube-", "nodelocaldns")


# MERGED: Judges the interface on which NCCL's ranks find each other, and Gloo's.


def interface_check(
    variables: Variables,
    addresses: Sequence[SocketAddress],
    plan: TransportPlan,
    *,
    multi_node: bool,
    toward_peers: set[str],
) -> Check:
    """`toward_peers` are the addresses from which this machine reaches the job's other nodes."""
    outward = [each for each in addresses if not _flaw(each)]
    best = min(outward, key=lambda each: str(each.address.ip) not in toward_peers, default=None)
    findings = list(_gloo(variables.text(GLOO_IFNAME), addresses, best))
    if not plan.bootstrap or not plan.interfaces:
        return judged(INTERFACE, "none", [_none_found(variables, addresses, plan, best), *findings])
    flaw = _flaw(plan.bootstrap)
    if flaw and (multi_node or (best and not is_named(variables))):
        findings.append(
            PEER_UNREACHABLE.found(
                f"NCCL will tell other nodes to reach it on {plan.bootstrap}, which {flaw}",
                plan.bootstrap.interface,
                severity=Severity.WARNING if multi_node else Severity.INFO,
                fix=_name_it(variables, best),
            )
        )
    return judged(INTERFACE, f"ranks meet on {plan.bootstrap}", findings)


def _flaw(each: SocketAddress) -> str:
    if not each.running:
        return "is down"
    if each.address.ip.is_loopback or each.interface.startswith(INSIDE_ONLY):
        return "leads no further than this machine"
    return "has only a link-local address" if each.address.ip.is_link_local else ""


def _none_found(
    variables: Variables, addresses: Sequence[SocketAddress], plan: TransportPlan, best: SocketAddress | None
) -> Finding:
    if not plan.bootstrap and "NCCL_COMM_ID" in variables:
        return NO_SOCKET_INTERFACE.found(
            f"no interface is in the subnet of {variables['NCCL_COMM_ID']}; {_choice(addresses)}",
            fix=variables.fix("Frameworks hand out NCCL's ID themselves.", "NCCL_COMM_ID", None),
        )
    settings = " with ".join(
        str(variables[name]) for name in (IFNAME, "NCCL_SOCKET_FAMILY") if name in variables
    )
    return NO_SOCKET_INTERFACE.found(
        f"{settings or 'NCCL'} finds no interface that is up and has an address; {_choice(addresses)}",
        fix=_name_it(variables, best)
        or (variables.fix("Let NCCL choose.", IFNAME, None) if settings else ""),
    )


def _gloo(names: str, addresses: Sequence[SocketAddress], best: SocketAddress | None) -> Iterator[Finding]:
    """Gloo has no grammar: each name must be an interface's."""
    known = {each.interface for each in addresses}
    if names and not known.issuperset(names.split(",")):
        command = f"export {GLOO_IFNAME}={best.interface}" if best else f"unset {GLOO_IFNAME}"
        yield NO_SOCKET_INTERFACE.found(
            f"{GLOO_IFNAME}={names} names an interface that has no address here; {_choice(addresses)}",
            fix=with_commands("Gloo takes whole names only, with no `^` or `=`.", command),
        )


def _name_it(variables: Variables, best: SocketAddress | None) -> str:
    return (
        variables.fix("Name the interface that joins the nodes.", IFNAME, f"={best.interface}")
        if best
        else ""
    )


def _choice(addresses: Sequence[SocketAddress]) -> str:
    first_of_each = {each.interface: each for each in reversed(addresses) if each.running}
    # A host has a veth for each pod.
    shown = [each for each in reversed(first_of_each.values()) if not each.address.ip.is_link_local]
    return f"here are {', '.join(map(str, shown))}" if shown else "none here has one"
