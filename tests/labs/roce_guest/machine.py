"""Boots the guest under QEMU and runs commands in it."""

import compileall
import json
import platform
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.labs.roce_guest import image
from tests.labs.support import REPOSITORY, require, require_programs

QEMU = "qemu-system-x86_64"
SERVER = Path(__file__).with_name("server.py")
PATIENCE = 120  # seconds; an emulated CPU on a busy host is very slow


class Machine:
    """A guest with no network card. It sees the host's files read-only, and under the same paths.

    Both sides may write to `shared`. The guest caches every other file, and may miss later changes to it.
    """

    def __init__(self, folder, *, cpus, memory_mib):
        require(platform.machine() == "x86_64", "an x86-64 host, whose programs the guest runs")
        require_programs(QEMU)
        self.shared = folder / "shared"
        self.shared.mkdir()
        self._console = folder / "console.log"
        self._processes = []
        self._changed = threading.Condition()
        self._booted = self._halted = False
        # The guest cannot keep what it compiles, and would do it again at every start of a program.
        compileall.compile_dir(REPOSITORY / "agent", quiet=2)
        self._qemu = subprocess.Popen(
            self._qemu_command(folder, cpus, memory_mib), stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def __enter__(self):
        return self

    def __exit__(self, *_error):
        self._qemu.kill()  # the guest has no disk to unmount
        self._listener.join()
        self._qemu.communicate()

    def run(self, command, timeout=PATIENCE):
        """Run a shell script as root in the checkout, and return its output. Any command may fail it."""
        process = self.spawn(command)
        status = process.wait(timeout)
        assert status == 0, f"exit status {status} from {process}"
        return process.stdout

    def spawn(self, command):
        """Start a shell script as `run` does, and leave it running. `exec` gives it a program's status."""
        self.wait_until(lambda: self._booted, "the guest to boot")
        with self._changed:
            process = Process(self, len(self._processes), command)
            self._processes.append(process)
            self.send(id=process.number, command=command, cwd=str(REPOSITORY))
        return process

    def kill_processes(self):
        """End whatever `spawn` has started."""
        for process in list(self._processes):
            process.stop(signal.SIGKILL)

    def send(self, **message):
        self._qemu.stdin.write(json.dumps(message).encode() + b"\n")
        self._qemu.stdin.flush()

    def wait_until(self, condition, what, timeout=PATIENCE):
        """Wait for something that a message from the guest makes true."""
        with self._changed:
            self._changed.wait_for(lambda: condition() or self._halted, timeout)
            if not condition():
                console = self._console.read_text(errors="replace")[-3000:]
                pytest.fail(f"waited in vain for {what}\nThe guest's console:\n{console}")

    def _listen(self):
        try:
            for message in map(json.loads, self._qemu.stdout):
                with self._changed:
                    self._booted = True
                    if "id" in message:
                        self._processes[message["id"]].take(message)
                    self._changed.notify_all()
        except ValueError:
            pass  # QEMU was killed in the middle of a message
        with self._changed:
            self._halted = True
            self._changed.notify_all()

    def _qemu_command(self, folder, cpus, memory_mib):
        kernel = image.unpacked_kernel()
        paths = {"KERNEL": kernel, "SHARED": self.shared, "PYTHON": sys.executable, "SERVER": SERVER}
        for_init = " ".join(f'{name}="{path}"' for name, path in paths.items())
        return [
            QEMU, "-nodefaults", "-no-reboot", "-nic", "none", "-display", "none",
            "-accel", "tcg", "-cpu", "max", "-smp", str(cpus), "-m", str(memory_mib),
            "-kernel", kernel / "vmlinuz", "-initrd", image.write_initramfs(kernel, folder),
            "-append", f"console=ttyS0 quiet panic=-1 mitigations=off {for_init}",
            "-serial", f"file:{self._console}",
            "-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
            "-virtfs", f"local,path={self.shared},mount_tag=shared,security_model=none",
            "-chardev", "stdio,id=server,signal=off",
            "-device", "virtio-serial", "-device", "virtserialport,chardev=server",
        ]  # fmt: skip


class Process:
    """A script in the guest. `stdout` and `stderr` grow by lines; `status` is None while it runs."""

    def __init__(self, machine, number, command):
        self.number = number
        self.stdout = self.stderr = ""
        self.status = None
        self._machine = machine
        self._command = command
        self._read_up_to = 0

    def __str__(self):
        return f"`{self._command}`\nstdout: {self.stdout[-2000:]}\nstderr: {self.stderr[-2000:]}"

    def write_line(self, line):
        self._machine.send(id=self.number, stdin=f"{line}\n")

    def read_line(self, timeout=PATIENCE):
        def has_line():
            return "\n" in self.stdout[self._read_up_to :]

        self._machine.wait_until(lambda: has_line() or self.status is not None, self, timeout)
        assert has_line(), f"exit status {self.status}, and no further line, from {self}"
        line = self.stdout[self._read_up_to :].partition("\n")[0]
        self._read_up_to += len(line) + 1
        return line

    def wait(self, timeout=PATIENCE):
        self._machine.wait_until(lambda: self.status is not None, self, timeout)
        return self.status

    def send_signal(self, number):
        """Signal the script and its children."""
        if self.status is None:
            self._machine.send(id=self.number, signal=number)

    def stop(self, number=signal.SIGTERM):
        self.send_signal(number)
        return self.wait()

    def take(self, message):
        self.stdout += message.get("stdout", "")
        self.stderr += message.get("stderr", "")
        self.status = message.get("status")
