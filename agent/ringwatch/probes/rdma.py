"""The `rdma` backend: RDMA writes through verbs. It needs no GPU, so it keeps watch while jobs run."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from ringwatch import isolation
from ringwatch.config import values
from ringwatch.model.backends import RDMA
from ringwatch.model.rings import Lane, Obstacle, Skip, Waiver
from ringwatch.probes.driver import Driver, Launch, port_obstacle, roce_mtu
from ringwatch.probes.memlock import memlock_caveat
from ringwatch.probes.rails import Rail

SITE_FILE = Path("/etc/nccl.conf")
NO_RELIABLE_CONNECTION = Obstacle(Skip.UNSUPPORTED, "EFA has no reliable-connected queue pairs")


class RdmaDriver(Driver):
    backend = RDMA

    def suits(self, rail: Rail) -> bool:
        return rail.is_rdma

    def lane(self, rail: Rail, waiver: Waiver | None = None) -> Lane:
        family = "IPv6" if ":" in rail.nic.subnet and rail.nic.link_layer == "Ethernet" else ""
        is_efa = rail.port is not None and rail.port.driver == "efa"
        return Lane(
            backend=RDMA.name,
            rail=rail.name,
            device=rail.nic.device,
            fabric=f"{rail.fabric} {rail.nic.link_layer} {family}".strip(),
            obstacle=NO_RELIABLE_CONNECTION if is_efa else port_obstacle(rail),
            mtu=roce_mtu(rail),
            caveat=memlock_caveat(),
        )

    def launch(self, rails: Sequence[Rail]) -> Launch:
        shared = {
            "sysfs": str(self.settings.sysfs),
            "traffic_class": self._like_jobs(self.settings.traffic_class, "NCCL_IB_TC") or 0,
            "service_level": self._like_jobs(self.settings.service_level, "NCCL_IB_SL") or 0,
            "pkey": self.settings.pkey,
        }
        lanes = {
            rail.name: {"device": rail.nic.device, "port": rail.nic.port, "subnet": rail.subnet, **shared}
            for rail in rails
        }
        return Launch(argv=isolation.command("rdma"), lanes=lanes)

    def _like_jobs(self, setting: int | None, variable: str) -> int | None:
        """In another switch queue than the jobs', a probe would miss what breaks them."""
        if setting is not None:
            return setting
        variables = {**_site_file(), **os.environ, **self.settings.nccl_env}
        try:
            return values.whole_number(255)(variables.get(variable, ""))
        except ValueError:
            return None


@functools.cache
def _site_file() -> dict[str, str]:
    """NCCL fills in from this file whatever the environment leaves unset."""
    try:
        lines = SITE_FILE.read_text(errors="replace").splitlines()
    except OSError:
        return {}
    return {name: value for name, _, value in (line.partition("=") for line in reversed(lines))}
