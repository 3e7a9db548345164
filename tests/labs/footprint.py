"""What an agent holds of its machine, for tests that look for leaks."""

import contextlib
from pathlib import Path

from tests.labs.support import wait_for

# A reason gets its series when it first occurs, and the reasons are a fixed list.
SERIES_BY_REASON = "ringwatch_ring_skips_total"


def processes_of(host):
    """Those in a node's network namespace, whoever their parent is by now, less the namespace's holder."""
    namespace, found = Path(f"/proc/{host.holder.pid}/ns/net").readlink(), set()
    for link in Path("/proc").glob("[0-9]*/ns/net"):
        with contextlib.suppress(OSError):
            if link.readlink() == namespace:
                found.add(int(link.parts[2]))
    return found - {host.holder.pid}


class Footprint:
    """A probe holds things for a moment and a leak for ever, so each count is the least that is seen."""

    def __init__(self, agent, host):
        self._agent, self._host = agent, host
        self._series = self._series_now()
        self._counts = self._counts_now()

    def look_again(self):
        self._lower(self._counts)

    def assert_no_larger(self):
        least = self._counts_now()

        def excess():
            self._lower(least)
            grown = {name: (self._counts[name], n) for name, n in least.items() if n > self._counts[name]}
            return grown or self._series_now() - self._series

        wait_for(lambda: not excess(), lambda: f"{self._agent.name} to let go of {excess()}")

    def _lower(self, least):
        least |= {name: min(count, least[name]) for name, count in self._counts_now().items()}

    def _counts_now(self):
        folder = Path(f"/proc/{self._agent.process.pid}")
        return {
            "processes": len(processes_of(self._host)),
            "children": _children(self._agent.process.pid),  # a zombie is in no namespace
            "descriptors": len(list((folder / "fd").iterdir())),
            "threads": len(list((folder / "task").iterdir())),
        }

    def _series_now(self):
        lines = self._agent.get("/metrics").splitlines()
        return {line.rpartition(" ")[0] for line in lines if not line.startswith(("#", SERIES_BY_REASON))}


def _children(pid):
    count = 0
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            count += f"\nPPid:\t{pid}\n" in status.read_text()
    return count
