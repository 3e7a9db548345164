"""Runs `ringwatch run` for each of the demo's nodes, and reads its status."""

import contextlib
import http.client
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from ringwatch.api.messages import STATUS_PATH
from ringwatch.cli.demo.network import DemoNode, die_with, join
from ringwatch.config import sources
from ringwatch.model.backends import TCP
from ringwatch.model.snapshot import LaneStatus, Snapshot, State

BACKEND = TCP.name
INTERVAL = "1s"
STATUS_TIMEOUT = 2
STOP_TIMEOUT = 3


class DemoAgent:
    """One agent's process and its latest status. `running` starts it, and `Watch` refreshes it."""

    def __init__(self, node: DemoNode, peers: Sequence[DemoNode], folder: Path, token: str) -> None:
        self.node = node
        self.status: Snapshot | None = None  # None while it does not answer
        self._log = folder / "log"
        folder.mkdir()
        demo_pid = os.getpid()

        def prepare() -> None:
            die_with(demo_pid)
            if node.namespace is not None:
                join(node.namespace)

        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ringwatch", "run", *_flags(node, peers, folder)],
                env=_environment(token),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the demo, which then stops the agents
                preexec_fn=prepare,  # noqa: PLW1509 - the demo has no threads yet
            )

    @property
    def lane(self) -> LaneStatus | None:
        return self.status.lanes[0] if self.status and self.status.lanes else None

    @property
    def passes(self) -> bool:
        return self.lane is not None and self.lane.state is State.OK

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def refresh(self) -> None:
        self.status = None
        connection = http.client.HTTPConnection(*self.node.listen, timeout=STATUS_TIMEOUT)
        with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
            connection.request("GET", STATUS_PATH)
            with connection.getresponse() as response:
                if response.status == http.HTTPStatus.OK:
                    self.status = msgspec.json.decode(response.read(), type=Snapshot)


@contextlib.contextmanager
def running(nodes: Sequence[DemoNode], token: str) -> Iterator[list[DemoAgent]]:
    """Start an agent on each node, and stop them all on the way out."""
    agents: list[DemoAgent] = []
    with tempfile.TemporaryDirectory(prefix="ringwatch-demo-") as folder:
        try:
            agents.extend(DemoAgent(node, nodes, Path(folder, node.name), token) for node in nodes)
            yield agents
        finally:
            _stop([agent.process for agent in agents])


def _stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.terminate()
    for process in processes:
        try:
            process.wait(STOP_TIMEOUT)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _flags(node: DemoNode, peers: Sequence[DemoNode], folder: Path) -> list[str]:
    (folder / "sysfs").mkdir()  # empty, so that this machine's cards play no part
    settings = {
        "node_name": node.name,
        "listen": node.listen,
        "peers": ",".join(str(peer.listen) for peer in peers),
        "backend": BACKEND,
        "rails": node.rail,
        "interval": INTERVAL,
        "probe_timeout": INTERVAL,
        "collect_interval": INTERVAL,
        "state_dir": folder / "state",
        "sysfs": folder / "sysfs",
        "disable_collectors": "gpu,kmsg",
    }
    return [f"{sources.flag(key)}={value}" for key, value in settings.items()]


def _environment(token: str) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(sources.PREFIX)}
    return inherited | {"RINGWATCH_TOKEN": token}
