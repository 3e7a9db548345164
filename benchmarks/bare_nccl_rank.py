"""One rank of the plainest NCCL ring: `python bare_nccl_rank.py RANK SIZE ID_FILE`.

It connects, sends 4 MiB once over each hop, and does two all-reduces. It shares no code with the product,
and prints the time of its result.
"""

# Importing pathlib would slow the start, and so flatter the product.
# ruff: noqa: PTH104, PTH110, PTH123

import ctypes
import os
import struct
import sys
import time
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p

BYTES, TOKEN_BYTES = 4 << 20, 4
IN_PROGRESS, NOT_READY, UNDEFINED = 7, 600, -(2**31)
UINT8, FLOAT32, SUM = 1, 7, 0
LINGER = 0.3  # a rank that aborts at once can take its partner's last bytes with it

nccl, cuda = ctypes.CDLL("libnccl.so.2"), ctypes.CDLL("libcuda.so.1")


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Config(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int),
        ("cgaClusterSize", c_int), ("minCTAs", c_int), ("maxCTAs", c_int), ("netName", ctypes.c_char_p),
    )  # fmt: skip


def ok(status, pending=None):
    assert status in (0, pending), status
    return status == 0


def made(create, *arguments):
    handle = c_void_p()
    ok(create(byref(handle), *arguments), IN_PROGRESS)
    return handle


def shared_id(rank, path):
    if rank == 0:
        ok(nccl.ncclGetUniqueId(byref(unique_id := UniqueId())))
        with open(f"{path}~", "wb") as file:
            file.write(unique_id)
        os.rename(f"{path}~", path)
    while not os.path.exists(path):
        time.sleep(0.01)
    with open(path, "rb") as file:
        return UniqueId.from_buffer_copy(file.read())


class Rank:
    def __init__(self, rank, size, id_file):
        ok(cuda.cuInit(0))
        ok(cuda.cuDeviceGet(byref(device := c_int()), 0))
        ok(cuda.cuCtxSetCurrent(made(cuda.cuDevicePrimaryCtxRetain, device)))
        self.stream = made(cuda.cuStreamCreate, 1)
        self.outgoing, self.incoming, self.token = (
            made(cuda.cuMemAlloc_v2, c_size_t(each)) for each in (BYTES, BYTES, TOKEN_BYTES)
        )
        config = Config(ctypes.sizeof(Config), 0xCAFEBEEF, 21700, 0, UNDEFINED, UNDEFINED, UNDEFINED, None)
        self.communicator = made(
            nccl.ncclCommInitRankConfig, size, shared_id(rank, id_file), rank, byref(config)
        )
        self.wait()

    def wait(self):
        while True:
            ok(nccl.ncclCommGetAsyncError(self.communicator, byref(state := c_int())), IN_PROGRESS)
            if ok(state.value, IN_PROGRESS) and ok(cuda.cuStreamQuery(self.stream), NOT_READY):
                return
            time.sleep(0.0005)

    def fill(self, buffer, value):
        (word,) = struct.unpack("I", struct.pack("f", value))
        ok(cuda.cuMemsetD32_v2(buffer, word, c_size_t(BYTES // 4)))
        ok(cuda.cuCtxSynchronize())

    def expect(self, value):
        copy = ctypes.create_string_buffer(BYTES)
        ok(cuda.cuMemcpyDtoH_v2(copy, self.incoming, c_size_t(BYTES)))
        assert copy.raw == struct.pack("f", value) * (BYTES // 4)

    def exchange(self, receiver, sender, size=BYTES):
        target = self.incoming if size == BYTES else self.token
        ok(nccl.ncclGroupStart())
        for call, buffer, peer in (nccl.ncclSend, self.outgoing, receiver), (nccl.ncclRecv, target, sender):
            if peer is not None:
                ok(call(buffer, c_size_t(size), UINT8, peer, self.communicator, self.stream), IN_PROGRESS)
        ok(nccl.ncclGroupEnd(), IN_PROGRESS)
        self.wait()

    def all_reduce(self):
        operands = self.outgoing, self.incoming, c_size_t(BYTES // 4), FLOAT32, SUM
        ok(nccl.ncclAllReduce(*operands, self.communicator, self.stream), IN_PROGRESS)
        self.wait()


def main(rank, size, id_file):
    me, following, previous = Rank(rank, size, id_file), (rank + 1) % size, (rank - 1) % size
    me.fill(me.outgoing, rank + 1)
    me.exchange(following, previous)
    for sender in range(size):
        if sender == rank:
            me.exchange(following, following, TOKEN_BYTES)
            me.exchange(following, None)
        elif sender == previous:
            me.fill(me.incoming, 0)
            me.exchange(previous, previous, TOKEN_BYTES)
            me.exchange(None, previous)
            me.expect(previous + 1)
    for _ in range(2):
        me.fill(me.incoming, 0)
        me.all_reduce()
    me.expect(size * (size + 1) / 2)
    print(time.time(), flush=True)
    time.sleep(LINGER)
    nccl.ncclCommAbort(me.communicator)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
