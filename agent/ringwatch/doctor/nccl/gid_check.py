"""Judges whether the chosen ports can connect: their GIDs, and their link layers."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ringwatch.config.nccl_variables import GID_INDEX, HCA
from ringwatch.doctor.check import Check, judged, not_checked
from ringwatch.doctor.nccl.ports import Gid, Port, exactly, gid_index
from ringwatch.doctor.nccl.variables import Variables
from ringwatch.model.catalogue.job import IB_QP_SETUP_FAILED
from ringwatch.model.findings import Finding, Severity

ADDRESSES = "RDMA addresses"


def gid_check(variables: Variables, ports: Sequence[Port], gpus: int) -> Check:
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
    variables: Variables, port: Port, gids: dict[int, Gid], index: int, ports: Sequence[Port]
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


def _leave_out(variables: Variables, ports: Sequence[Port]) -> str:
    advice = "Give the port's interface an IP address, in the job's network namespace."
    sound = [port for port in ports if port.gids is None or any(gid.routes for gid in port.gids.values())]
    return variables.fix(f"{advice} Or leave it out.", HCA, exactly(sound)) if sound else advice


def _mixed_link_layers(variables: Variables, ports: Sequence[Port], gpus: int) -> Iterator[Finding]:
    (usual, count), *others = Counter(port.kind for port in ports).most_common()
    if others:
        odd = ", ".join(str(port) for port in ports if port.kind != usual)
        yield IB_QP_SETUP_FAILED.found(
            f"NCCL may pair {usual} with {others[0][0]} on {odd}, and those cannot connect",
            # Each GPU takes its nearest port, so with enough of one kind the odd ones often stay unused.
            severity=Severity.INFO if count >= gpus else Severity.WARNING,
            fix=variables.fix("Keep to one kind.", HCA, exactly([p for p in ports if p.kind == usual])),
        )
