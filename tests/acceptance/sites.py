"""A model of a fabric, in which a pair carries what its slowest part does."""

import asyncio
from collections import Counter

from ringwatch.acceptance.bandwidth import LoadPort, PairResult, Refusal, rail_tests
from ringwatch.model.rings import Obstacle, SkipReason

FULL = 50e9


class Site:
    """Node n is `n<n>`. `shares` has what a node's port, or a leaf's uplinks, carry of the full rate."""

    def __init__(self, leaves, backend="rdma", rails=1, busy=(), **shares):
        self.ports = [
            LoadPort(
                f"n{n}",
                f"n{n}",
                f"r{rail}",
                "mlx5_0",
                1,
                backend,
                "",
                "HGX",
                leaf,
                FULL,
                "a job" * (n in busy),
            )
            for leaf, nodes in leaves.items()
            for n in nodes
            for rail in range(rails)
        ]
        self.shares, self.doubt, self.arrives = shares, "", set()
        self.pairs, self._loaded = [], Counter()

    async def load(self, one, other):
        assert not one.obstacle
        assert not other.obstacle
        for port in (one, other):
            if port.node in self.arrives:
                return Refusal(port, Obstacle(SkipReason.GPU_OWNED, "a job has come"))
        used = {one.leaf, other.leaf, one.node, other.node}
        self._loaded.update(used)
        assert max(self._loaded.values()) == 1, "a leaf or a node has two pairs at once"
        await asyncio.sleep(0)
        self._loaded.subtract(used)
        self.pairs.append((one, other))
        path = (one.node, other.node, *((one.leaf, other.leaf) if one.leaf != other.leaf else ()))
        share = min(self.shares.get(each, 0.97) for each in path)
        return PairResult(share * FULL, error="" if share else "timed out", doubt=self.doubt)

    async def test(self, *named):
        """Return the cause or the gap of each named node that has not passed."""
        subjects = [port for port in self.ports if not named or port.node in named]
        tests = rail_tests(subjects, self.ports, self.load)
        verdicts = [
            each for test in await asyncio.gather(*(test.run() for test in tests)) for each in test.items()
        ]
        assert len(verdicts) == len(subjects)
        results = {port.node: each.finding.cause if each.finding else each.gap for port, each in verdicts}
        return {node: result for node, result in results.items() if result}
