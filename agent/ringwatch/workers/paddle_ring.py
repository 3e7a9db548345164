"""A ring through `paddle.distributed`: over NCCL on one GPU, or over gloo. A process serves one lane."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import threading
from collections.abc import Callable

import channel
import collective
import meters
import nccl_process
import nccl_strays
import paddle_library
import paddle_store
import ring
import serving

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Paddle has no class of its own for these. Any other error is this node's, and says nothing of the link.
NETWORK_ERROR = re.compile(r"gloo/transport/|NCCL error|TCP (send|receive|connection)")
OWN_ERROR = re.compile(r"unhandled cuda error|gloo/transport/tcp/device|Too many open files", re.IGNORECASE)


class PaddleEndpoint(collective.CollectiveEndpoint):
    """One lane's Paddle process group, and its store."""

    def __init__(self, paddle: Any, settings: dict[str, Any]) -> None:
        self._paddle = paddle
        self._numpy = importlib.import_module("numpy")
        self._distributed = paddle.distributed
        self._on_gpu = os.environ["PADDLE_DISTRI_BACKEND"] == "nccl"
        self._log = nccl_process.Log()
        nccl_process.choose_gid(settings)
        if self._on_gpu and not paddle.device.cuda.device_count():
            # Paddle would carry on with the CPU, or end the process.
            raise ring.LocalError(f"Paddle {paddle.__version__} finds no GPU that it can use")
        self._place = paddle.CUDAPlace(0) if self._on_gpu else paddle.CPUPlace()
        try:
            self._incoming = self._tensor(bytes(settings["payload_bytes"]))
            self._token = self._tensor(bytes(4), "float32")
        except Exception as error:
            raise ring.LocalError(paddle_library.in_words(error)) from error
        self._thread = 0  # none yet
        self._store = paddle_store.Store(paddle.base.core, settings["store_address"])
        self.offer = self._store.offer

    def tasks(self, seat: ring.Seat) -> list[tuple[Callable[[], None], list[ring.End]]]:
        ends = [seat.sending, seat.receiving]
        tasks = [(lambda: self.run(seat), ends), (lambda: _keep_deadlines(ends), [])]
        if self._on_gpu:
            tasks.append((lambda: nccl_strays.keep_out(seat, [self.offer["port"]]), []))
        return tasks

    def time_lost(self, seat: ring.Seat) -> float:
        """Measure from outside, as the thread may be in a call. On a GPU, only the setup's waits count."""
        polling = self._on_gpu and seat.sending.phase != "setup"
        return 0 if polling else max(*seat.cpu_waits, meters.cpu_wait_of(self._thread))

    def log(self) -> str:
        return self._log.read()

    def run(self, seat: ring.Seat) -> None:
        self._thread = threading.get_native_id()
        try:
            super().run(seat)
        except (ring.LinkError, ring.LocalError):
            raise
        except Exception as error:
            words = paddle_library.in_words(error)
            is_remote = NETWORK_ERROR.search(words) and not OWN_ERROR.search(words)
            raise (ring.LinkError if is_remote else ring.LocalError)(words) from error

    def join(self, seat: ring.Seat) -> None:
        self._store.meet(seat)
        if self._on_gpu:
            self._distributed.init_parallel_env()
            # The first call makes the communicator, and returns before any byte has to cross the rail.
            self._first_task = self._distributed.all_reduce(self._token)

    def connect(self, seat: ring.Seat) -> None:
        if self._on_gpu:
            collective.poll(self._first_task.is_completed, seat)
        else:
            self._distributed.init_parallel_env()  # gloo connects here, over the rail
        for sender in range(seat.size):
            if seat.rank == sender:
                self.meet(seat, seat.next)
            elif seat.previous == sender:
                self.meet(seat, seat.previous)
            else:
                self.stand_by(collective.MEETING_MESSAGES)

    def stand_by(self, messages: int) -> None:
        """Make as many calls as the other ranks, since Paddle tags a gloo message with its sender's count.

        An empty all-reduce counts, and is refused before it sends anything. A group for each pair would do
        without that, but gloo's groups share their keys in the store, and connect to each other's old ports.
        """
        for _ in range(0 if self._on_gpu else messages):
            with contextlib.suppress(RuntimeError):
                self._distributed.all_reduce(self._tensor(b"", "float32"))

    def meet(self, seat: ring.Seat, peer: int) -> None:
        calls = [self._distributed.send, self._distributed.recv]
        for call in calls if seat.rank < peer else reversed(calls):
            self._move(seat, call, self._token, peer)

    def load(self, payload: bytes) -> None:
        self._outgoing = self._tensor(payload)

    def send(self, seat: ring.Seat) -> None:
        self._move(seat, self._distributed.send, self._outgoing, seat.next)

    def receive(self, seat: ring.Seat) -> None:
        self._move(seat, self._distributed.recv, self._incoming, seat.previous)

    def unload(self, seat: ring.Seat) -> bytes:
        return bytes(self._incoming.numpy())

    def all_reduce(self, seat: ring.Seat, floats: bytes) -> bytes:
        tensor = self._tensor(floats, "float32")
        collective.poll(self._distributed.all_reduce(tensor).is_completed, seat)
        return bytes(tensor.numpy())

    def _move(self, seat: ring.Seat, call: Callable[..., Any], tensor: Any, peer: int) -> None:
        collective.poll(call(tensor, peer).is_completed, seat)

    def _tensor(self, data: bytes, dtype: str = "uint8") -> Any:
        return self._paddle.to_tensor(self._numpy.frombuffer(data, dtype), place=self._place)


def _keep_deadlines(ends: list[ring.End]) -> None:
    """Enforce the deadlines, since Paddle's calls take none. A stuck thread ends with the process."""
    for end in ends:
        try:
            while not end.settled.wait(end.remaining()):
                pass
        except ring.LinkError as error:
            end.settle(str(error))


def main(line: channel.Channel) -> None:
    paddle = paddle_library.load()  # on the main thread, whose wait for a CPU the agent can see
    serving.serve(line, lambda settings: PaddleEndpoint(paddle, settings))


if __name__ == "__main__":
    channel.run(main)
