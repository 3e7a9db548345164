"""How long a probe on request takes on a healthy cluster. The clock counts messages and workers, not CPU."""

import math

from benchmarks.simulator import clock
from benchmarks.simulator.agents import Site
from ringwatch.model.protocol import ProbeRequest


def seconds(layout):
    """Infinite unless every node passes."""
    return clock.run(_seconds(layout))


async def _seconds(layout):
    async with Site(layout).running(rounds=False) as site:
        results = await site.agents[0].service.preflight(ProbeRequest()).run()
        passed = sum(node.has_passed for node in results)
        return clock.now() if passed == layout.nodes else math.inf
