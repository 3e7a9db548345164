"""The NCCL calls that a probe needs, through ctypes. Run as a script, it reports the library's version."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterable, Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p

import channel
import ring

SONAME = "libnccl.so.2"
SUCCESS, CUDA_ERROR, IN_PROGRESS = 0, 1, 7
UINT8, FLOAT32 = 1, 7
SUM = 0
UNDEFINED = -(2**31)

Pointers = Sequence[c_void_p]


class UniqueId(ctypes.Structure):
    """A structure, not an array, because NCCL takes it by value."""

    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Config(ctypes.Structure):
    """ncclConfig_t as of 2.17. Later libraries go by `version`, and default what they have added."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("cgaClusterSize", c_int),
        ("minCTAs", c_int),
        ("maxCTAs", c_int),
        ("netName", ctypes.c_char_p),
    )


def load() -> ctypes.CDLL:
    """Load NCCL by its usual name, or else from NVIDIA's wheel in this interpreter."""
    try:
        return ctypes.CDLL(SONAME)
    except OSError:
        for folder in sys.path:
            in_wheel = os.path.join(folder, "nvidia", "nccl", "lib", SONAME)
            if os.path.exists(in_wheel):
                return ctypes.CDLL(in_wheel)
        raise


class _Calls:
    """The loaded NCCL library, whose failed calls raise errors."""

    def __init__(self) -> None:
        self._library = load()
        self._library.ncclGetErrorString.restype = ctypes.c_char_p

    def _call(self, function: str, *arguments: object) -> None:
        self._check(function, getattr(self._library, function)(*arguments))

    def _check(self, what: str, status: int) -> None:
        if status not in (SUCCESS, IN_PROGRESS):
            # NCCL appends advice to set NCCL_DEBUG, which a probe has already followed.
            meaning = self._library.ncclGetErrorString(status).decode().partition(" (run with")[0]
            kind = ring.LocalError if status == CUDA_ERROR else ring.LinkError
            raise kind(f"{what} failed with {status} ({meaning})")


class Communicator(_Calls):
    """A non-blocking communicator: calls return at once, and `is_ready` shows when NCCL has caught up."""

    def __init__(self) -> None:
        super().__init__()
        self._handle = c_void_p()

    def new_unique_id(self) -> bytes:
        unique_id = UniqueId()
        self._call("ncclGetUniqueId", byref(unique_id))
        return bytes(unique_id)

    def join(self, unique_id: bytes, rank: int, size: int) -> None:
        config = Config(ctypes.sizeof(Config), 0xCAFEBEEF, 21700, 0, UNDEFINED, UNDEFINED, UNDEFINED, None)
        root = UniqueId.from_buffer_copy(unique_id)
        self._call("ncclCommInitRankConfig", byref(self._handle), size, root, rank, byref(config))

    def exchange(
        self,
        sends: Iterable[tuple[c_void_p, int]],
        receives: Iterable[tuple[c_void_p, int]],
        size: int,
        stream: c_void_p,
    ) -> None:
        """Start sends and receives, each a buffer and a peer's rank, as one group."""
        self._call("ncclGroupStart")
        for function, transfers in (("ncclSend", sends), ("ncclRecv", receives)):
            for buffer, peer in transfers:
                self._call(function, buffer, c_size_t(size), UINT8, peer, self._handle, stream)
        self._call("ncclGroupEnd")

    def sum_floats(self, source: c_void_p, target: c_void_p, count: int, stream: c_void_p) -> None:
        self._call("ncclAllReduce", source, target, c_size_t(count), FLOAT32, SUM, self._handle, stream)

    def is_ready(self) -> bool:
        state = c_int()
        self._call("ncclCommGetAsyncError", self._handle, byref(state))
        self._check("NCCL", state.value)
        return state.value == SUCCESS

    def abort(self) -> None:
        if self._handle:
            self._library.ncclCommAbort(self._handle)


class LocalCommunicators(_Calls):
    """A blocking communicator for each of this process's GPUs. Lists go by rank, which is the ordinal."""

    def create(self, count: int) -> None:
        self._handles = (c_void_p * count)()
        self._call("ncclCommInitAll", self._handles, count, None)

    @property
    def can_send(self) -> bool:
        return hasattr(self._library, "ncclSend")  # from 2.7

    def all_to_all(self, sources: Pointers, targets: Pointers, size: int, streams: Pointers) -> None:
        """Send part n of each buffer, of `size` bytes, n + 1 ranks ahead, and receive from as far behind."""
        count = len(self._handles)
        self._call("ncclGroupStart")
        for rank, handle in enumerate(map(c_void_p, self._handles)):
            for step in range(1, count):
                sending, receiving = ("ncclSend", sources, rank + step), ("ncclRecv", targets, rank - step)
                for function, buffers, peer in (sending, receiving):
                    part = c_void_p((buffers[rank].value or 0) + (step - 1) * size)
                    self._call(function, part, c_size_t(size), UINT8, peer % count, handle, streams[rank])
        self._call("ncclGroupEnd")

    def sum_floats(self, sources: Pointers, targets: Pointers, count: int, streams: Pointers) -> None:
        # Outside a group the first rank's call would wait for the others', which this thread has yet to make.
        self._call("ncclGroupStart")
        for source, target, handle, stream in zip(sources, targets, map(c_void_p, self._handles), streams):
            self._call("ncclAllReduce", source, target, c_size_t(count), FLOAT32, SUM, handle, stream)
        self._call("ncclGroupEnd")

    def destroy(self) -> None:
        for handle in map(c_void_p, self._handles):
            self._library.ncclCommDestroy(handle)


def report_version(line: channel.Channel) -> None:
    version = c_int()
    try:
        load().ncclGetVersion(byref(version))  # needs no GPU
    except (OSError, AttributeError) as error:
        line.send({"error": str(error)})
    else:
        line.send({"version": version.value})


if __name__ == "__main__":
    channel.run(report_version)
