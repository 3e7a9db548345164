"""Judges the transport that NCCL will take, and says why it is not RDMA."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ringwatch.config.nccl_names import is_garbled
from ringwatch.config.nccl_variables import HCA
from ringwatch.doctor.check import Check, as_note, judged, not_checked, with_commands
from ringwatch.doctor.libraries import NetworkLibraries
from ringwatch.doctor.nccl.plan import IB, PLUGIN, SOCKET, Plan, is_ib_disabled, wanted_transport
from ringwatch.doctor.nccl.ports import Port, exactly, selected_ports
from ringwatch.doctor.nccl.variables import Variables
from ringwatch.model.catalogue.doctor import NCCL_SETTING_WRONG
from ringwatch.model.catalogue.network import IB_PORT_DOWN
from ringwatch.model.catalogue.ring import SOCKET_FALLBACK
from ringwatch.model.findings import Component, Finding, Severity
from ringwatch.model.incidental_rdma import ETHERNET_DRIVERS

TRANSPORT, ACCESS = "NCCL transport", "RDMA access"
DEVICE_NODES = Path("/dev/infiniband")
GIVE_DEVICES = (
    "Give the container the devices: `--device /dev/infiniband` for Docker, or an RDMA resource for a pod. "
    "On the host, run `modprobe ib_uverbs`."
)
INSTALL_VERBS = with_commands(
    "Install rdma-core where the job runs:", "apt-get install libibverbs1 ibverbs-providers"
)


def wanted_ports(variables: Variables, ports: Sequence[Port]) -> list[Port]:
    """Some Ethernet cards show an RDMA port whether or not anyone wants one."""
    return [
        port
        for port in selected_ports(variables, ports)
        if HCA in variables or port.driver not in ETHERNET_DRIVERS
    ]


def access_check(
    variables: Variables, ports: Sequence[Port], libraries: NetworkLibraries, *, gpu_job: bool
) -> Check:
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
    variables: Variables, ports: Sequence[Port], libraries: NetworkLibraries, plan: Plan
) -> Check:
    if not plan.bootstrap or not plan.interfaces:
        return not_checked(TRANSPORT, "NCCL will not get that far without an interface")
    findings = [*_entries(variables, ports)] if not turned_off_by(variables) else []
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


def _why_closed(wanted: Sequence[Port], libraries: NetworkLibraries) -> tuple[str, str]:
    if libraries.error:
        return libraries.error, INSTALL_VERBS
    if refused := [port.device for port in wanted if port.device in libraries.refused]:
        return f"{refused[0]} does not open ({libraries.refused[refused[0]]})", GIVE_DEVICES
    if libraries.opened:
        return f"only {', '.join(libraries.opened)} can be opened here", f"{GIVE_DEVICES} Or change {HCA}."
    if not any(DEVICE_NODES.glob("uverbs*")):
        return f"there is no {DEVICE_NODES}/uverbs*", GIVE_DEVICES
    return "libibverbs has no provider for the cards", INSTALL_VERBS


def _settings_against_rdma(variables: Variables, ports: Sequence[Port]) -> Iterator[Finding]:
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


def _entries(variables: Variables, ports: Sequence[Port]) -> Iterator[Finding]:
    """NCCL passes over a name that matches nothing, and a port that is down, without a word."""
    names, chosen = variables.hca_list, selected_ports(variables, ports)
    if is_garbled(variables.text(HCA)):
        return  # the check of spelling has the better fix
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
