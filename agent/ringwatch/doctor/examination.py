"""One run of doctor: reads everything concurrently, under deadlines, and then runs each check."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import NamedTuple

from ringwatch.collectors.manager import CollectorManager
from ringwatch.config.nccl import NEWEST
from ringwatch.config.settings import Settings
from ringwatch.doctor import cuda, launcher, limits, software
from ringwatch.doctor.check import CheckResult, CheckStatus, judged, no_answer, not_checked
from ringwatch.doctor.nccl.network import NcclNetwork, network_checks, read_network
from ringwatch.doctor.nccl.ports import TransportPlan
from ringwatch.doctor.node import node_checks
from ringwatch.doctor.rendezvous import is_multi_node, ports_check, try_endpoints
from ringwatch.doctor.ring import RING, ring_check
from ringwatch.doctor.software import LIBRARY, Inspector, Software, find_software
from ringwatch.health.monitor import HealthMonitor
from ringwatch.isolation import WorkerError
from ringwatch.model.findings import Finding, ranked
from ringwatch.model.state import SavedState


class Examination(NamedTuple):
    checks: list[CheckResult]
    plan: TransportPlan | None

    @property
    def findings(self) -> tuple[Finding, ...]:
        return ranked(finding for check in self.checks for finding in check.findings)

    @property
    def could_tell(self) -> bool:
        return all(check.status is not CheckStatus.NO_ANSWER for check in self.checks)


async def examine(
    settings: Settings,
    environment: Mapping[str, str],
    *,
    timeout: float,
    ring: bool,
    hosts: Sequence[str] = (),
) -> Examination:
    """Run every check, giving each driver `timeout`. Raises SettingsError for a bad cabling file."""
    # A collector's deadline follows its interval, and one that hangs must report that within `timeout`.
    settings = dataclasses.replace(settings, collect_interval=timeout / 2)
    monitor = HealthMonitor(settings, SavedState())
    finding_software = asyncio.create_task(find_software(settings.python, environment, timeout))

    async def read_jobs_network() -> NcclNetwork | CheckResult:
        python, found = await finding_software
        nccl = found.jobs_nccl if isinstance(found, Software) else None
        version = nccl.version if nccl else NEWEST
        return await read_network(environment, version, settings.sysfs, Inspector(python, timeout), timeout)

    async with _running(CollectorManager(settings, (), changed=lambda: None)) as collectors:
        reading_network = asyncio.create_task(read_jobs_network())
        dialling = asyncio.create_task(try_endpoints(environment, timeout))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await collectors.first_readings()
        readings, statuses = collectors.readings(), collectors.statuses()
        gpus = readings.gpus
        python, answer = await finding_software
        driver = await Inspector(python, timeout).cuda(cuda.first_gpu(gpus, environment))
        network, attempts = await reading_network, await dialling

        found = answer if isinstance(answer, Software) else Software()
        nccl = found.jobs_nccl
        # A user who names an interpreter with a CUDA build means to run a GPU job here.
        gpu_job = bool(gpus or (settings.python and found.gpu_frameworks))
        checks = list(node_checks(settings, monitor, readings, statuses, nccl.release if nccl else ""))
        checks += [cuda.visible_check(gpus, environment)] if gpus else []
        checks.append(cuda.driver_check(driver, found.gpu_frameworks, gpu_job=gpu_job))
        if isinstance(answer, WorkerError):
            checks.append(no_answer(LIBRARY, f"{python} must be Python 3.9 or later, and answer; {answer}"))
        else:
            given = bool(settings.python)
            checks.append(software.framework_check(answer, python))
            checks.append(
                software.library_check(answer, python, environment, gpu_job=gpu_job, python_given=given)
            )
        if isinstance(network, NcclNetwork):
            checks += network_checks(network, environment, attempts, gpus=len(gpus), gpu_job=gpu_job)
        else:
            checks.append(network)
        has_ranks = len(gpus) != 1 or is_multi_node(environment)
        checks += [
            limits.shm_check(gpu_job=gpu_job and has_ranks),
            limits.memory_check(ranks=cuda.visible_count(gpus, environment)),
            limits.open_files_check(gpu_job=gpu_job),
            await limits.disk_check(environment, timeout, gpu_job=gpu_job),
            *cuda.imex_checks(gpus, environment, multi_node=is_multi_node(environment)),
            launcher.ranks_check(environment),
            await launcher.ssh_check(hosts, timeout),
            ports_check(environment, attempts),
        ]
        if not ring:
            checks.append(not_checked(RING, "left out by --no-ring"))
        elif readings.gpu is None or isinstance(driver, WorkerError):
            checks.append(not_checked(RING, "the driver does not work"))
        else:
            checks.append(
                await ring_check(settings, python, nccl, environment, readings.gpu, collectors, timeout)
            )
    wanted = [_without_turned_off(check, monitor) for check in checks]
    return Examination(wanted, network.plan if isinstance(network, NcclNetwork) else None)


@contextlib.asynccontextmanager
async def _running(collectors: CollectorManager) -> AsyncIterator[CollectorManager]:
    task = asyncio.create_task(collectors.run())
    try:
        yield collectors
    finally:
        task.cancel()
        await asyncio.wait([task])


def _without_turned_off(check: CheckResult, monitor: HealthMonitor) -> CheckResult:
    kept = [finding for finding in check.findings if not monitor.is_turned_off(finding)]
    if check.findings and not kept:
        return not_checked(check.name, "its findings are turned off by `disable_rules`")
    return judged(check.name, check.detail, kept) if kept else check
