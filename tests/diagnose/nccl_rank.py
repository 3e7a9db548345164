"""One of two ranks of a small NCCL job: `nccl_rank.py RANK ID_FILE [die]`. NCCL's log is its only output."""

import os
import signal
import sys
import time
from pathlib import Path

import libcuda
import libnccl
import ring

SIZE = 1 << 20


def wait(condition):
    while not condition():
        time.sleep(0.005)


def main(rank, id_file, dies):
    communicator, gpu = libnccl.Communicator(), libcuda.Gpu()
    outgoing, incoming = gpu.allocate(SIZE), gpu.allocate(SIZE)
    if rank == 0:
        draft = id_file.with_suffix(".draft")
        draft.write_bytes(communicator.new_unique_id())
        draft.replace(id_file)
    wait(id_file.exists)
    communicator.join(id_file.read_bytes(), rank, 2)
    wait(communicator.is_ready)
    for _ in range(2):
        communicator.exchange([(outgoing, 1 - rank)], [(incoming, 1 - rank)], SIZE, gpu.stream)
        wait(lambda: communicator.is_ready() and gpu.stream_is_idle())
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)
    # A rank that left at once could take its partner's last bytes with it.
    id_file.with_suffix(f".{rank}").touch()
    wait(id_file.with_suffix(f".{1 - rank}").exists)


try:
    main(int(sys.argv[1]), Path(sys.argv[2]), dies=sys.argv[3:] == ["die"])
except (ring.LinkError, ring.LocalError):
    os._exit(1)
os._exit(0)
