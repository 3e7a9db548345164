"""The network as one errand's rings see it."""

import asyncio
import contextlib
from typing import TypeVar

from msgspec.structs import replace

from ringwatch.model.rings import Member, Waiver
from ringwatch.rings.protocol import Answer, Finish, Hello, Invite, Request
from ringwatch.rings.surroundings import Network, PeerError

Reply = TypeVar("Reply")

CALL_OFF_TIMEOUT = 3


class WaivedNetwork:
    """Adds the waiver to greetings and invitations, and knows which rings are still open."""

    def __init__(self, network: Network, waiver: Waiver) -> None:
        self._network = network
        self._waiver = waiver
        self._seats: set[tuple[Member, str]] = set()

    async def call(self, member: Member, request: Request, reply: type[Reply], timeout: float) -> Reply:
        if isinstance(request, Hello | Invite):
            request = replace(request, waiver=self._waiver)
        if isinstance(request, Invite):
            self._seats.add((member, request.ring))
        try:
            # A call to this agent itself must end as one to a peer does: by Finish, and not in mid-step.
            answer = await asyncio.shield(self._network.call(member, request, reply, timeout))
        except PeerError:
            if isinstance(request, Invite | Finish):  # no other call follows these
                self._seats.discard((member, request.ring))
            raise
        is_declined = isinstance(answer, Answer) and not answer.accepted
        if isinstance(request, Finish) or (isinstance(request, Invite) and is_declined):
            self._seats.discard((member, request.ring))
        return answer

    async def call_off(self) -> None:
        """Stop the workers now. A lease would leave one on a GPU for minutes."""
        await asyncio.gather(*(self._finish(member, ring) for member, ring in self._seats))

    async def _finish(self, member: Member, ring: str) -> None:
        with contextlib.suppress(PeerError):
            await self._network.call(member, Finish(ring, {}), type(None), CALL_OFF_TIMEOUT)
