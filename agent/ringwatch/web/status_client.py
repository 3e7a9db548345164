"""Reads an agent's state."""

from collections.abc import Sequence
from http import HTTPStatus

from ringwatch.config.values import Address
from ringwatch.model.rings import Member
from ringwatch.web.transport import Reply, Response, Transport, deadline


class StatusClient:
    def __init__(self, transport: Transport, tokens: Sequence[bytes]) -> None:
        self._transport = transport
        self._tokens = tokens

    async def read(self, agent: Address | Member, path: str, reply: type[Reply], timeout: float) -> Reply:
        return (await self.get(agent, path, timeout)).decoded(reply)

    async def get(self, agent: Address | Member, path: str, timeout: float) -> Response:
        """A token travels as it is, so it goes only to an agent that asks for it."""
        async with deadline(agent, timeout):
            response = await self._transport.send(agent, path, {})
            for token in self._tokens:
                if response.status == HTTPStatus.UNAUTHORIZED:
                    bearer = f"Bearer {token.decode(errors='replace')}"
                    response = await self._transport.send(agent, path, {"Authorization": bearer})
        return response
