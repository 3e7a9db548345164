"""Checks the transport that NCCL will use: why it is not RDMA, and whether its RDMA ports can connect."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ringwatch.config.nccl import GID_INDEX, HCA, is_garbled
from ringwatch.doctor.check import CheckResult, as_note, judged, not_checked, with_commands
from ringwatch.doctor.nccl.ports import (
    IB,
    PLUGIN,
    SOCKET,
    NcclGid,
    NcclPort,
    TransportPlan,
    exactly,
    gid_index,
    is_ib_disabled,
    selected_ports,
    wanted_transport,
)
from ringwatch.doctor.nccl.variables import Variables
from ringwatch.doctor.software import NetworkLibraries
from ringwatch.model.catalogue.job import IB_QP_SETUP_FAILED
from ringwatch.model.catalogue.network import IB_PORT_DOWN
from ringwatch.model.catalogue.node import NCCL_SETTING_WRONG
from ringwatch.model.catalogue.ring import SOCKET_FALLBACK
from ringwatch.model.findings import Component, Finding, Severity
from ringwatch.model.snapshot import ETHERNET_DRIVERS

TRANSPORT, ACCESS, ADDRESSES = "NCCL transport", "RDMA access", "RDMA addresses"
DEVICE_NODES = Path("/dev/infiniband")
GIVE_DEVICES = (
    "Give the container the devices: `--device /dev/infiniband` for Docker, or an RDMA resource for a pod. "
    "On the host, run `modprobe ib_uverbs`."
)
INSTALL_VERBS = with_commands(
    "Install rdma-core where the job runs:", "apt-get install libibverbs1 ibverbs-providers"
)


def wanted_ports(variables: Variables, ports: Sequence[NcclPort]) -> list[NcclPort]:
    """Return the selected ports, less those of ordinary Ethernet NICs unless NCCL_IB_HCA is set."""
    return [
        port
        for port in selected_ports(variables, ports)
        if HCA in variables or port.driver not in ETHERNET_DRIVERS
    ]


def access_check(
    variables: Variables, ports: Sequence[NcclPort], libraries: NetworkLibraries, *, gpu_job: bool
) -> CheckResult:
    if not ports:
        return not_checked(ACCESS, "this machine shows no RDMA device")
    # A pod is given some of the host's devices, and sysfs shows it all of them.
    detail = f"libibverbs opens {', '.join(libraries.opened) or 'no device'}"
    wanted = wanted_ports(variables, ports)
    if any(port.device in libraries.opened for port in wanted) or (libraries.opened and not wanted):
        return judged(ACCESS, detail)
    if not wanted or turned_off_by(variables):
        return not_checked(ACCESS, f"{detail}, and NCCL would use none")
    why, fix = _why_closed(wanted, libraries)
    finding = _no_rdma(variables, f"{why}, though {wanted[0]} is active", fix)
    return judged(ACCESS, detail, [finding if gpu_job else as_note(finding)])


def transport_check(
    variables: Variables, ports: Sequence[NcclPort], libraries: NetworkLibraries, plan: TransportPlan
) -> CheckResult:
    if not plan.bootstrap or not plan.interfaces:
        return not_checked(TRANSPORT, "NCCL will not get that far without an interface")
    findings = [*_hca_findings(variables, ports)] if not turned_off_by(variables) else []
    if plan.transport == PLUGIN:
        detail = f"the plugin {libraries.plugin} loads, and chooses by rules of its own"
        return judged(TRANSPORT, detail, findings) if findings else not_checked(TRANSPORT, detail)
    if plan.transport == IB:
        kinds = " and ".join(sorted({port.kind for port in plan.ports}))
        return judged(TRANSPORT, f"NET/IB ({kinds}) on {', '.join(map(str, plan.ports))}", findings)
    findings += _settings_against_rdma(variables, ports)
    if plan.transport == SOCKET:
        return judged(TRANSPORT, f"NET/Socket on {', '.join(map(str, plan.interfaces))}", findings)
    detail = f"none, as {variables['NCCL_NET']} cannot be met"
    return judged(TRANSPORT, detail, findings) if findings else not_checked(TRANSPORT, detail)


def turned_off_by(variables: Variables) -> str | None:
    """Return the name of the variable that turns RDMA off, if any."""
    if is_ib_disabled(variables):
        return "NCCL_IB_DISABLE"
    return "NCCL_NET" if wanted_transport(variables) == SOCKET else None


def _no_rdma(variables: Variables, why: str, fix: str) -> Finding:
    if wanted_transport(variables) == IB:
        evidence = f"NCCL will not start with {variables['NCCL_NET']}: {why}"
        return NCCL_SETTING_WRONG.found(evidence, severity=Severity.CRITICAL, fix=fix)
    return SOCKET_FALLBACK.found(
        f"NCCL will use NET/Socket, not RDMA: {why}", component=Component.JOB, fix=fix
    )


def _why_closed(wanted: Sequence[NcclPort], libraries: NetworkLibraries) -> tuple[str, str]:
    """Return why libibverbs opens none of the wanted ports, and the fix."""
    if libraries.error:
        return libraries.error, INSTALL_VERBS
    if refused := [port.device for port in wanted if port.device in libraries.refused]:
        return f"{refused[0]} does not open ({libraries.refused[refused[0]]})", GIVE_DEVICES
    if libraries.opened:
        return f"only {', '.join(libraries.opened)} can be opened here", f"{GIVE_DEVICES} Or change {HCA}."
    if not any(DEVICE_NODES.glob("uverbs*")):
        return f"there is no {DEVICE_NODES}/uverbs*", GIVE_DEVICES
    return "libibverbs has no provider for the cards", INSTALL_VERBS


def _settings_against_rdma(variables: Variables, ports: Sequence[NcclPort]) -> Iterator[Finding]:
    active = [port for port in ports if port.usable and port.driver not in ETHERNET_DRIVERS]
    listed, names = ", ".join(map(str, active)), variables.hca_list
    is_required = wanted_transport(variables) == IB
    if wanted_transport(variables) == PLUGIN:
        yield NCCL_SETTING_WRONG.found(
            f"NCCL will not start: {variables['NCCL_NET']} is not IB or Socket, and no network plugin loads",
            severity=Severity.CRITICAL,
            fix=variables.fix("Put the plugin on LD_LIBRARY_PATH, or let NCCL choose.", "NCCL_NET", None),
        )
    elif switch := turned_off_by(variables):
        if active or is_required:
            why = f"{variables[switch]} turns it off" + (f", though {active[0]} is active" if active else "")
            yield _no_rdma(variables, why, variables.fix("Turn RDMA on again.", switch, None))
    elif active and not selected_ports(variables, ports):
        fix = variables.fix("Name the ports that join the nodes.", HCA, exactly(active))
        yield _no_rdma(variables, f"{variables[HCA]} selects none of the active ports, {listed}", fix)
    elif not selected_ports(variables, ports) and (is_required or (names.entries and not names.excludes)):
        states = ", ".join(f"{port} is {port.state or 'unreadable'}" for port in ports)
        why = f"no port is active ({states})" if ports else "this machine shows no RDMA device"
        asked = "" if is_required else f"{variables[HCA]} asks for it, but "
        yield _no_rdma(variables, asked + why, IB_PORT_DOWN.fix if ports else GIVE_DEVICES)


def _hca_findings(variables: Variables, ports: Sequence[NcclPort]) -> Iterator[Finding]:
    """Check NCCL_IB_HCA. NCCL silently skips an entry that matches nothing, or a port that is down."""
    names, chosen = variables.hca_list, selected_ports(variables, ports)
    if is_garbled(variables.text(HCA)):
        return  # `spelling_check` has the better fix
    devices = {port.device for port in ports}
    for entry in names.entries:
        matched = [port for port in ports if names.matches(entry, port.device, port.number)]
        named = [port for port in matched if port.device == entry.name]
        if not names.excludes and named and not any(port.usable for port in named):
            evidence = f"{variables[HCA]} names {named[0]}, which is {named[0].state or 'unreadable'}"
            yield IB_PORT_DOWN.found(evidence, entry.name)
        elif not names.excludes and not matched and chosen:
            yield NCCL_SETTING_WRONG.found(
                f"in {variables[HCA]}, {entry} matches no port; here are {', '.join(map(str, ports))}",
                fix=variables.fix("Correct it, or leave it out.", HCA, exactly(chosen)),
            )
        listed = {each.name for each in names.entries}
        if entry.name in devices and (extra := [p for p in matched if p.usable and p.device not in listed]):
            exact = ("^=" if names.excludes else "=") + ",".join(map(str, names.entries))
            yield NCCL_SETTING_WRONG.found(
                f"in {variables[HCA]}, {entry} is a prefix, so it also matches {', '.join(map(str, extra))}",
                fix=variables.fix("A leading `=` makes the names exact.", HCA, exact),
            )


def gid_check(variables: Variables, ports: Sequence[NcclPort], gpus: int) -> CheckResult:
    """Check that the ports can connect: each has a GID that routes, and all have one link layer."""
    if not ports:
        return not_checked(ADDRESSES, "NCCL will use no RDMA port")
    tables = [(port, port.gids) for port in ports if port.gids is not None]
    if not tables and any(port.kind == "RoCE" for port in ports):
        return not_checked(ADDRESSES, "sysfs shows no table of GIDs")
    findings, seen = list(_mixed_link_layers(variables, ports, gpus)), []
    for port, gids in tables:
        index = gid_index(variables, gids)
        seen.append(f"{port} GID {index} ({gids.get(index, 'empty')})")
        findings += _bad_gid(variables, port, gids, index, ports)
    return judged(ADDRESSES, ", ".join(seen) or "InfiniBand needs no GID index", findings)


def _bad_gid(
    variables: Variables, port: NcclPort, gids: dict[int, NcclGid], index: int, ports: Sequence[NcclPort]
) -> Iterator[Finding]:
    gid = gids.get(index)
    if gid and (gid.routes or variables.number("NCCL_IB_ROCE_VERSION_NUM", 2) == 1):
        return
    is_set = variables.number(GID_INDEX, -1) >= 0
    chooser = str(variables[GID_INDEX]) if is_set else "NCCL"
    flaw = f"({gid}), which does not cross a router" if gid else "which is empty"
    routable = sorted((slot for slot in gids if gids[slot].routes), key=lambda slot: gids[slot].ip_version)
    if not routable:
        fix = _leave_out(variables, ports)
    elif is_set and variables.version >= (2, 21) and gids[routable[0]].ip_version == 4:
        fix = variables.fix(f"This NCCL finds GID {routable[0]} by itself.", GID_INDEX, None)
    else:
        fix = variables.fix(f"GID {routable[0]} routes ({gids[routable[0]]}).", GID_INDEX, str(routable[0]))
    yield IB_QP_SETUP_FAILED.found(
        f"on {port}, {chooser} picks GID {index}{' ' if gid else ', '}{flaw}",
        port.device,
        severity=Severity.WARNING if gid else None,
        fix=fix,
    )


def _leave_out(variables: Variables, ports: Sequence[NcclPort]) -> str:
    advice = "Give the port's interface an IP address, in the job's network namespace."
    routable_ports = [
        port for port in ports if port.gids is None or any(gid.routes for gid in port.gids.values())
    ]
    return (
        variables.fix(f"{advice} Or leave it out.", HCA, exactly(routable_ports))
        if routable_ports
        else advice
    )


def _mixed_link_layers(variables: Variables, ports: Sequence[NcclPort], gpus: int) -> Iterator[Finding]:
    (usual, count), *others = Counter(port.kind for port in ports).most_common()
    if others:
        odd = ", ".join(str(port) for port in ports if port.kind != usual)
        yield IB_QP_SETUP_FAILED.found(
            f"NCCL may pair {usual} with {others[0][0]} on {odd}, and those cannot connect",
            # Each GPU takes its nearest port, so with enough of one kind the odd ones often stay unused.
            severity=Severity.INFO if count >= gpus else Severity.WARNING,
            fix=variables.fix("Keep to one kind.", HCA, exactly([p for p in ports if p.kind == usual])),
        )
