"""NCCL's variables: the environment, and then the nccl.conf files for whatever is still unset."""

import contextlib
import os
import pwd
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ringwatch.doctor.check import with_commands
from ringwatch.doctor.libraries import Version

NEWEST = (2, 30, 7)  # stands in for a library that does not load
CONF_FILE, FIRST_WITH_CONF_FILE = "NCCL_CONF_FILE", (2, 23)
SYSTEM_FILE = Path("/etc/nccl.conf")
MOST_FILE_BYTES = 1 << 20
C_NUMBER = re.compile(r"\s*([-+]?)(0[xX][0-9a-fA-F]+|0[0-7]*|[0-9]{1,20})", re.ASCII)


class Variable(NamedTuple):
    name: str
    value: str
    origin: str = ""  # the file and the line, or empty for the environment

    def __str__(self) -> str:
        value = self.value.replace("\r", "\\r")
        return f"{self.name}={value}" + (f" ({self.origin})" if self.origin else "")


class Variables:
    def __init__(self, environment: Mapping[str, str], version: Version) -> None:
        """This reads files, which may be on a network disk: keep it off the event loop."""
        self.version = version
        self.files: list[Path] = []
        self.wide_files: list[Path] = []  # in UTF-16, of which NCCL reads nothing
        self.by_name = {name: Variable(name, value) for name, value in environment.items()}
        for path in (_users_file(environment, version), SYSTEM_FILE):
            for variable in self._read(path) if path else ():
                self.by_name.setdefault(variable.name, variable)

    def __getitem__(self, name: str) -> Variable:
        return self.by_name[name]

    def __contains__(self, name: str) -> bool:
        return name in self.by_name

    def text(self, name: str) -> str:
        return self[name].value if name in self else ""

    def number(self, name: str, default: int) -> int:
        """As C's strtoll reads it: `true` is 0, and `010` is 8. NCCL ignores one that overflows."""
        if not self.text(name):
            return default
        if not (match := C_NUMBER.match(self.text(name))):
            return 0
        sign, digits = match.groups()
        number = int(sign + digits, 16 if "x" in digits.lower() else 8 if digits.startswith("0") else 10)
        return number if -(2**63) <= number < 2**63 else default

    def fix(self, advice: str, name: str, value: str | None) -> str:
        """A fix that sets a variable, or with None takes it away."""
        origin = self[name].origin if name in self else ""
        if origin and value is None:
            return f"{advice} Remove {name} from {origin}."
        command = f"unset {name}" if value is None else f"export {name}={_quoted(value)}"
        return with_commands(advice + (f" Change {origin}, or for this shell:" if origin else ""), command)

    def _read(self, path: Path) -> Iterator[Variable]:
        """NCCL cuts a line at its first `=` and trims nothing, so blanks, quotes and `export` all count."""
        try:
            with path.open("rb") as file:
                text = file.read(MOST_FILE_BYTES).decode(errors="replace")
        except OSError:
            return
        (self.wide_files if "N\0C\0C\0L" in text else self.files).append(path)
        for number, line in enumerate(text.split("\n"), start=1):
            as_read = line.removesuffix("\r") if self.version >= (2, 30, 7) else line
            name, equals, value = as_read.partition("=")
            if equals and not name.startswith("#"):
                yield Variable(name, value, f"{path}, line {number}")


def _quoted(value: str) -> str:
    """zsh would take a bare `=eth0` for the path of a command."""
    quoted = shlex.quote(value)
    return f"'{quoted}'" if quoted.startswith("=") else quoted


def _users_file(environment: Mapping[str, str], version: Version) -> Path | None:
    if version >= FIRST_WITH_CONF_FILE and (chosen := environment.get(CONF_FILE)):
        return Path(chosen)
    home = environment.get("HOME")
    if version < (2, 30):
        home = None
        with contextlib.suppress(KeyError):  # a container's user may have no entry
            home = pwd.getpwuid(os.getuid()).pw_dir
    return Path(home, ".nccl.conf") if home else None
