"""A ring over NCCL. The environment pins it to one GPU and one port, so a process serves one lane."""

from __future__ import annotations

from collections.abc import Callable

import collective
import libcuda
import libnccl
import meters
import nccl_process
import nccl_strays
import ring
import serving

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

TOKEN_BYTES = 4
FLOAT_BYTES = 4


class NcclEndpoint(collective.CollectiveEndpoint):
    """One lane's GPU and NCCL communicator."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._log = nccl_process.Log()
        nccl_process.choose_gid(settings)
        self._communicator = libnccl.Communicator()
        self._gpu = libcuda.Gpu()
        self._outgoing = self._gpu.allocate(settings["payload_bytes"])
        self._incoming = self._gpu.allocate(settings["payload_bytes"])
        self._tokens = [self._gpu.allocate(TOKEN_BYTES) for _neighbour in range(2)]
        try:
            # Ranks are given out after the offers, so every member offers an ID and rank 0's is used.
            self.offer = {"unique_id": self._communicator.new_unique_id().hex()}
        except ring.LinkError as error:
            warnings = [line for line in self.log().splitlines() if "NCCL WARN" in line]
            raise ring.LocalError(": ".join([str(error), *warnings[:1]])) from error

    def tasks(self, seat: ring.Seat) -> list[tuple[Callable[[], None], list[ring.End]]]:
        return [
            (lambda: self.run(seat), [seat.sending, seat.receiving]),
            (lambda: nccl_strays.keep_out(seat), []),
        ]

    def time_lost(self, seat: ring.Seat) -> float:
        """Count only the setup's waits for a CPU. Polling waits all the time, and is not delayed by it."""
        if seat.sending.phase != "setup":
            return 0
        # The setup runs on NCCL's own threads. Those spin while they wait for a peer, so only half counts.
        return meters.longest_cpu_wait() / 2

    def log(self) -> str:
        return self._log.read()

    def close(self) -> None:
        self._gpu.attach_thread()
        self._communicator.abort()

    def join(self, seat: ring.Seat) -> None:
        self._gpu.attach_thread()
        self._communicator.join(bytes.fromhex(seat.offers[0]["unique_id"]), seat.rank, seat.size)
        self._wait(seat)

    def connect(self, seat: ring.Seat) -> None:
        self._meet_all(seat, {seat.previous, seat.next})

    def meet(self, seat: ring.Seat, peer: int) -> None:
        self._meet_all(seat, {peer})

    def load(self, payload: bytes) -> None:
        self._gpu.write(self._outgoing, payload)

    def send(self, seat: ring.Seat) -> None:
        self._exchange(seat, [(self._outgoing, seat.next)], [], seat.payload_bytes)

    def receive(self, seat: ring.Seat) -> None:
        self._exchange(seat, [], [(self._incoming, seat.previous)], seat.payload_bytes)

    def unload(self, seat: ring.Seat) -> bytes | bytearray:
        return self._gpu.read(self._incoming, seat.payload_bytes)

    def all_reduce(self, seat: ring.Seat, floats: bytes) -> bytes | bytearray:
        self.load(floats)
        count = len(floats) // FLOAT_BYTES
        self._communicator.sum_floats(self._outgoing, self._incoming, count, self._gpu.stream)
        self._wait(seat)
        return self._gpu.read(self._incoming, len(floats))

    def _meet_all(self, seat: ring.Seat, peers: set[int]) -> None:
        sends = [(self._outgoing, peer) for peer in peers]
        self._exchange(seat, sends, list(zip(self._tokens, peers)), TOKEN_BYTES)

    def _exchange(
        self, seat: ring.Seat, sends: list[tuple[Any, int]], receives: list[tuple[Any, int]], size: int
    ) -> None:
        self._communicator.exchange(sends, receives, size, self._gpu.stream)
        self._wait(seat)

    def _wait(self, seat: ring.Seat) -> None:
        collective.poll(lambda: self._communicator.is_ready() and self._gpu.stream_is_idle(), seat)


if __name__ == "__main__":
    serving.main(NcclEndpoint)
