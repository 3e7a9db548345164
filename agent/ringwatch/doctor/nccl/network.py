"""Gathers what NCCL's choice of network depends on, and runs the checks on it."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ringwatch.blocking import ThreadRunner
from ringwatch.doctor.check import CheckResult, no_answer
from ringwatch.doctor.limits import memlock_check
from ringwatch.doctor.nccl.interfaces import Ip, SocketAddress, interface_check, read_addresses
from ringwatch.doctor.nccl.ports import (
    NcclPort,
    TransportPlan,
    plan_of,
    plugin_names,
    read_ports,
    verbs_names,
)
from ringwatch.doctor.nccl.transport import (
    TRANSPORT,
    access_check,
    gid_check,
    transport_check,
    turned_off_by,
    wanted_ports,
)
from ringwatch.doctor.nccl.variables import Variables, spelling_check
from ringwatch.doctor.rendezvous import Attempts, is_multi_node, resolve, split
from ringwatch.doctor.software import Inspector, NetworkLibraries, Version
from ringwatch.isolation import WorkerError


class NcclNetwork(NamedTuple):
    variables: Variables
    addresses: list[SocketAddress]
    root: Ip | None  # the address in NCCL_COMM_ID
    ports: list[NcclPort]
    libraries: NetworkLibraries

    @property
    def plan(self) -> TransportPlan:
        return plan_of(self.variables, self.addresses, self.root, self.ports, self.libraries)


async def read_network(
    environment: Mapping[str, str], version: Version, sysfs: Path, inspector: Inspector, timeout: float
) -> NcclNetwork | CheckResult:
    """Read the variables, interfaces, ports and libraries. On failure, return a check that says why."""

    def read() -> NcclNetwork:
        variables, root = Variables(environment, version), None
        if root_id := variables.text("NCCL_COMM_ID"):
            with contextlib.suppress(OSError):
                root = resolve(split(root_id)[0])
        return NcclNetwork(variables, read_addresses(), root, read_ports(sysfs), NetworkLibraries())

    try:
        network = await ThreadRunner().run("network", read, timeout)
    except TimeoutError:
        return no_answer(
            TRANSPORT, f"nccl.conf, the interfaces or the RDMA ports gave no answer in {timeout:g} s"
        )
    except OSError as error:
        return no_answer(TRANSPORT, str(error))
    verbs = verbs_names(network.variables) if network.ports else []
    libraries = await inspector.network(verbs, plugin_names(network.variables))
    if isinstance(libraries, WorkerError):
        return no_answer(TRANSPORT, f"while it opened the RDMA devices, {libraries}")
    return network._replace(libraries=libraries)


def network_checks(
    network: NcclNetwork, environment: Mapping[str, str], attempts: Attempts, *, gpus: int, gpu_job: bool
) -> list[CheckResult]:
    variables, ports, plan = network.variables, network.ports, network.plan
    # Ports that cannot be opened are checked too, so that one run shows every problem.
    wanted = plan.ports or ([] if turned_off_by(variables) else wanted_ports(variables, ports))
    sources = {tried.source for tried in attempts.values() if tried.source}
    multi_node = is_multi_node(environment) or bool(sources)
    return [
        spelling_check(variables),
        interface_check(
            variables,
            network.addresses,
            plan.bootstrap,
            plan.interfaces,
            multi_node=multi_node,
            toward_peers=sources,
        ),
        transport_check(variables, ports, network.libraries, plan),
        access_check(variables, ports, network.libraries, gpu_job=gpu_job),
        gid_check(variables, wanted, gpus),
        memlock_check(rdma=bool(wanted), gpu_job=gpu_job),
    ]
