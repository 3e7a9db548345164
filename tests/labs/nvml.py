"""Scripted GPUs behind the real `pynvml`, which a test can change or break while an agent reads them."""

import fcntl
from dataclasses import replace

from tests.labs.native import STANDINS, build_library
from tests.labs.nvml_cards import a100, geforce, h100, h100_busy, h100_mig, h100_node, l40s, links
from tests.labs.nvml_script import script_values

__all__ = [
    "EVERY_CALL",
    "NvmlLab",
    "a100",
    "geforce",
    "h100",
    "h100_busy",
    "h100_mig",
    "h100_node",
    "l40s",
    "links",
]

EVERY_CALL = "*"


class NvmlLab:
    """One node's NVML. A process needs `environment`, and `library_dir` on its LD_LIBRARY_PATH.

    `set_gpus(h100_node())` makes eight healthy H100s, and `h100_node(h100_busy)` eight that train.

    A fault names its call as pynvml does, without a version suffix: `nvmlInit`, `nvmlDeviceGetUUID`.
    It strikes the GPU with the index `gpu`, or else all of them, until `repair`.
    """

    def __init__(self, folder):
        self.library_dir = build_library("libnvidia-ml.so.1", STANDINS / "nvml").parent
        folder.mkdir(parents=True, exist_ok=True)
        self._script = folder / "nvml-script"
        self._journal = folder / "nvml-journal"
        self._journal.write_text("")
        self._faults = {}
        self.environment = {
            "NVML_STANDIN_SCRIPT": str(self._script),
            "NVML_STANDIN_JOURNAL": str(self._journal),
        }
        self.set_gpus([])

    def set_gpus(self, gpus):
        self.gpus = list(gpus)
        self._write_script()

    def change(self, index, **fields):
        self.gpus[index] = replace(self.gpus[index], **fields)
        self._write_script()

    def fail(self, call, code, *, gpu=None):
        """Make a call return one of pynvml's NVML_ERROR_* codes."""
        self._add_fault(call, gpu, code)

    def hang(self, call=EVERY_CALL, *, gpu=None):
        """Make a call block until it is repaired. Only SIGKILL ends the process meanwhile."""
        self._add_fault(call, gpu, "hang")

    def segfault(self, call=EVERY_CALL, *, gpu=None):
        self._add_fault(call, gpu, "segfault")

    def print_garbage(self, call=EVERY_CALL, *, gpu=None):
        """Make a call write to every pipe that the process has open, and then succeed."""
        self._add_fault(call, gpu, "garbage")

    def repair(self):
        self._faults.clear()
        self._write_script()

    @property
    def initialised(self):
        """Whether any process holds the driver now."""
        with self._journal.open() as journal:
            try:
                fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    @property
    def shut_down_in_order(self):
        """Whether pynvml was initialised, and called nvmlShutdown as many times."""
        return 0 < self.count("init") == self.count("shutdown")

    def count(self, event):
        """How often `init` (by pynvml, and successful), `shutdown`, `hang` or `sample_free` happened."""
        return self._journal.read_text().split().count(event)

    def _add_fault(self, call, gpu, behaviour):
        target = "all" if gpu is None else f"gpu{gpu}"
        self._faults[f"fault.{target}.{call}"] = behaviour
        self._write_script()

    def _write_script(self):
        values = {"count": len(self.gpus), **self._faults}
        for index, gpu in enumerate(self.gpus):
            values |= {f"gpu{index}.{name}": value for name, value in script_values(gpu).items()}
        lines = [f"{key}={value}\n" for key, value in values.items() if value is not None]
        # The library may read at any moment, and must never see half a script.
        draft = self._script.with_suffix(".draft")
        draft.write_text("".join(lines), errors="surrogateescape")
        draft.replace(self._script)
