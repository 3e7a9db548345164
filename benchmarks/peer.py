"""Debian's node_exporter, on the ports and interfaces that an agent reads."""

import contextlib
import subprocess
from types import SimpleNamespace

from tests.labs.agent import DIRECT
from tests.labs.support import require_programs, wait_for

PORT = 9100
# Each collector, with a series that shows that it has found the ports.
COLLECTORS = {
    "infiniband": 'node_infiniband_state_id{device="mlx5_0"',
    "netdev": 'node_network_receive_bytes_total{device="rail0"',
    "netclass": 'node_network_mtu_bytes{device="rail0"',
}


@contextlib.contextmanager
def node_exporter(agent):
    """Beside an agent of a `full_cluster`."""
    require_programs("prometheus-node-exporter")
    address = f"{agent.host}:{PORT}"
    command = [
        *agent.wrapper, "prometheus-node-exporter", "--collector.disable-defaults",
        *(f"--collector.{name}" for name in COLLECTORS),
        f"--path.sysfs={agent.folder}/sys", f"--web.listen-address={address}",
    ]  # fmt: skip

    def shows_the_ports():
        with contextlib.suppress(OSError), DIRECT.open(f"http://{address}/metrics", timeout=5) as response:
            text = response.read().decode()
            return all(series in text for series in COLLECTORS.values())

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as exporter:
        try:
            wait_for(shows_the_ports, "node_exporter to show the ports")
            yield SimpleNamespace(address=address, pid=exporter.pid)
        finally:
            exporter.kill()
