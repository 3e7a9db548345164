"""The management network: carries JSON between agents, with a delay."""

from collections import Counter

import msgspec

from benchmarks.simulator import clock, durations
from ringwatch.model.protocol import PeerError, Request

REQUESTS = msgspec.json.Decoder(Request)


class ModelNetwork:
    """One agent's `PeerClient`."""

    def __init__(self, caller, agents_by_name, rng):
        self.calls = Counter()  # by the type of request
        self.is_cut = False
        self._caller = caller
        self._agents = agents_by_name
        self._rng = rng

    async def call(self, member, request, reply, timeout):
        if self.is_cut:
            raise PeerError("the caller has died")
        self.calls[type(request)] += 1
        callee, deadline = self._agents[member.name], clock.now() + timeout
        await self._travel(callee, deadline)
        if (service := callee.service) is None:
            raise PeerError(f"{member.name} refused the connection")
        answer = await service.answer(REQUESTS.decode(msgspec.json.encode(request)))
        await self._travel(callee, deadline)
        if callee.service is not service:
            raise PeerError(f"the call to {member.name} broke off")
        return msgspec.json.decode(msgspec.json.encode(answer), type=reply)

    async def _travel(self, callee, deadline):
        """Messages to and from a frozen agent wait until it thaws."""
        leaves = max(clock.now(), self._caller.frozen_until, callee.frozen_until)
        arrives = leaves + self._rng.uniform(*durations.MESSAGE)
        await clock.sleep_until(min(arrives, deadline))
        if arrives > deadline:
            raise PeerError(f"{callee.me.name} did not answer in time")
