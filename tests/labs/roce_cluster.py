"""Real agents in the Soft-RoCE guest, one for each device, talking over the guest's loopback."""

import contextlib
import json
import shlex
import signal
from pathlib import Path

from tests.labs import roce
from tests.labs.agent import RINGWATCH, Agent
from tests.labs.cluster import PORT, Cluster

FETCH = Path(__file__).with_name("roce_guest") / "fetch.py"


class GuestAgent(Agent):
    START_TIMEOUT = 240  # the CPU is emulated
    POLL = 2

    def __init__(self, guest, name, **settings):
        # The emulated CPUs could not start the workers of a check side by side within any deadline.
        super().__init__(
            guest.shared / name,
            name,
            port=PORT,
            sysfs="/sys",
            disable_collectors="gpu",
            max_workers=1,
            **settings,
        )
        self._guest = guest
        self._fetcher = guest.spawn(f"exec python -S -P {FETCH}")
        (self.folder / "log").touch()

    def start(self, *, wait=True):
        command = shlex.join([*self.wrapper, str(RINGWATCH), "run", *self.flags])
        self.process = self._guest.spawn(f"exec {command} 2>> {self.folder}/log")
        if wait:
            self.wait_until_ready()
        return self

    @property
    def has_exited(self):
        return self.process.status is not None

    def stop(self, signal_number=signal.SIGTERM):
        return self.process.stop(signal_number)

    def get(self, path):
        self._fetcher.write_line(f"{self.host} {self.port} {path}")
        head, _, body = json.loads(self._fetcher.read_line()).partition("\r\n\r\n")
        if not head.startswith("HTTP/1.0 200"):
            raise OSError(f"{self.name} did not serve {path}: {head}")
        return body


@contextlib.contextmanager
def roce_cluster(folder, nodes, *, addresses=True, **settings):
    """Yields a running cluster whose `network` is the guest. Node n has rxe<n-1>, and the last one a bond."""
    with roce.boot(folder, devices=nodes - 1) as guest:
        guest.add_bonded_device()
        for device in () if addresses else range(nodes):
            guest.remove_address(device)
        own = {number: {"rails": f"roce=rxe{number - 1}"} | settings for number in range(1, nodes + 1)}
        with Cluster(guest_agents(guest, own), guest) as cluster:
            yield cluster


def guest_agents(guest, settings):
    """`settings` has each node's own, by its number."""
    hosts = {number: f"127.0.0.{number}" for number in sorted(settings)}
    shared = {
        "peers": ",".join(hosts.values()),
        "interval": "15s",
        "probe_timeout": "8s",
        "collect_interval": "15s",
    }
    return {
        number: GuestAgent(guest, f"node{number}", host=host, **(shared | settings[number]))
        for number, host in hosts.items()
    }
