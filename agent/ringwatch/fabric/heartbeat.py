"""Pings a few peers from each port, so that a port that stops carrying traffic is checked within seconds.

Silence only starts a check. The rings decide whether there is a fault.
"""

import asyncio
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Protocol

from ringwatch.fabric import udp

PEERS = 3
MIN_PEERS = 2  # one silent peer is most likely that peer's own trouble
BEAT = 1  # seconds
REPLY_TIME = 0.25
RETRIES = 2
MUTE_AFTER = 4  # pings in a row without a reply


class HeartbeatListener(Protocol):
    """How a heartbeat reports to the rings."""

    def note_silence(self, rail: str, is_silent: bool) -> None: ...

    def note_loss(self, rail: str) -> None:
        """Note that most of a port's peers have stopped answering, but not all."""


@dataclass
class _Peer:
    address: tuple[str, int]
    token: bytes = field(default_factory=lambda: os.urandom(udp.TOKEN_BYTES))  # proves a reply
    unanswered: int = 0
    has_answered: bool = False


class Heartbeat:
    """One port's peers and their replies. `FabricService` gives it peers, and `keep_beating` runs it."""

    def __init__(self, rail: str, binding: udp.Binding, listener: HeartbeatListener) -> None:
        self._pinger = udp.Pinger(binding)
        self._rail, self._listener = rail, listener
        self.peers: dict[str, _Peer] = {}  # by member, the next to be pinged first
        self.is_silent = False
        self.mute_rounds = 0  # in a row, in which it had peers and none answered

    def close(self) -> None:
        self._set_silent(is_silent=False)
        self._pinger.socket.close()

    def add(self, member: str, address: tuple[str, int]) -> None:
        self.peers[member] = _Peer(address)

    def end_round(self, members: Collection[str]) -> None:
        """Drop the peers that have left or do not answer, so that others take their place."""
        mute = {name for name, peer in self.peers.items() if peer.unanswered >= MUTE_AFTER}
        if not self.peers:
            self.mute_rounds = 0
            self._set_silent(is_silent=False)
        elif all(peer.unanswered for peer in self.peers.values()):
            self.mute_rounds += 1
        self.peers = {name: peer for name, peer in self.peers.items() if name in members and name not in mute}

    def ping_next(self) -> None:
        if name := next(iter(self.peers), None):
            self.peers[name] = self.peers.pop(name)
            self._ping(self.peers[name])

    def ping_all(self) -> None:
        for peer in self.peers.values():
            self._ping(peer)

    def has_missed(self, pings: int) -> bool:
        """Read the replies. Return whether a peer that used to answer has missed exactly `pings` pings."""
        answered, refused = self._pinger.read()
        for name, peer in list(self.peers.items()):
            # Its agent has stopped or is on hold. A peer that has never answered may be behind a firewall.
            if peer.token in refused and peer.has_answered:
                del self.peers[name]
            elif peer.token in answered:
                peer.unanswered, peer.has_answered, self.mute_rounds = 0, True, 0
                self._set_silent(is_silent=False)
        return any(peer.has_answered and peer.unanswered == pings for peer in self.peers.values())

    def report_misses(self) -> None:
        """Report to the rings if few peers, or none, have answered the retries."""
        known = [peer for peer in self.peers.values() if peer.has_answered]
        stopped = sum(peer.unanswered >= RETRIES for peer in known)
        if stopped >= MIN_PEERS and all(peer.unanswered >= RETRIES for peer in self.peers.values()):
            self._set_silent(is_silent=True)
        elif stopped >= MIN_PEERS:
            self._listener.note_loss(self._rail)

    def _ping(self, peer: _Peer) -> None:
        peer.unanswered += 1
        self._pinger.ping(peer.token, peer.address)

    def _set_silent(self, *, is_silent: bool) -> None:
        if is_silent != self.is_silent:
            self.is_silent = is_silent
            self._listener.note_silence(self._rail, is_silent)


async def keep_beating(heartbeats: Callable[[], Collection[Heartbeat]]) -> None:
    """Ping one peer from each port in each beat, and all of a port's peers if that one does not answer.

    The ports beat together, and replies are read after a pause, so a beat wakes the agent only twice.
    """

    async def unheard(waiting: Collection[Heartbeat], pings: int) -> list[Heartbeat]:
        await asyncio.sleep(REPLY_TIME)
        current = heartbeats()
        return [each for each in waiting if each in current and each.has_missed(pings)]

    while True:
        waiting = list(heartbeats())
        for each in waiting:
            each.ping_next()
        waiting = await unheard(waiting, 1)
        for retry in range(RETRIES):
            for each in waiting:
                each.ping_all()
            waiting = await unheard(waiting, 2 + retry) if waiting else []
        for each in waiting:
            each.report_misses()
        await asyncio.sleep(BEAT - REPLY_TIME)
