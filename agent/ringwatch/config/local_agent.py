"""Finds the settings of this node's agent, so that commands need no flags.

They come from the agent's process in /proc: its flags, its variables and its settings file. Without such a
process they come from the systemd unit's files.
"""

import contextlib
import dataclasses
import os
import re
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ringwatch.config import sources
from ringwatch.config.settings import OPTIONS, SettingsError
from ringwatch.config.values import DEFAULT_PORT

UNIT_CONFIG = Path("/etc/ringwatch/ringwatch.yaml")
UNIT_VARIABLES = Path("/etc/default/ringwatch")
UNIT_CGROUP = re.compile(r"^\d+:[^:\n]*:/system\.slice/ringwatch\.service$", re.MULTILINE)
ASSIGNMENT = re.compile(r"""^[ \t]*(RINGWATCH_\w+)[ \t]*=[ \t]*(["']?)(.*?)\2[ \t]*$""", re.MULTILINE)
PROC = Path("/proc")
SEARCH_TIMEOUT = 10
LISTENING = "0A"  # a socket's state in /proc/net/tcp


@dataclasses.dataclass(frozen=True, repr=False)  # the variables may hold tokens
class LocalAgent:
    """The sources of a local agent's settings. A command reads only the settings that it needs."""

    config: Path | None
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    flags: Mapping[str, str] = dataclasses.field(default_factory=dict)
    folder: Path = Path()  # what its relative paths start from
    is_running: bool = False  # otherwise only its files were found

    def settings(self, keys: Collection[str]) -> dict[str, Any]:
        """Return those of `keys` that are set. Raises SettingsError."""
        chosen = sources.load_some(keys, self.config, self.variables, self.flags)
        return {key: self.folder / each if isinstance(each, Path) else each for key, each in chosen.items()}


def find(config: Path | None) -> list[LocalAgent]:
    """Return the agents that use the file `config`, or all of them if it is None."""
    running: list[LocalAgent] = []
    # Reading the command line of a process that hangs in a driver can hang too.
    search = threading.Thread(target=lambda: running.extend(_running()), daemon=True)
    search.start()
    search.join(SEARCH_TIMEOUT)
    if config:
        same = [each for each in running if each.config and _is_same_file(each.config, config)]
        return same if len(same) == 1 else [LocalAgent(config, _unit_variables(config))]
    if running or not os.path.lexists(UNIT_CONFIG):
        return running[:]
    return [LocalAgent(UNIT_CONFIG, _unit_variables(UNIT_CONFIG))]


def another_user_listens(port: int) -> bool:
    """Whether another user listens on the port. Any user can take it while the agent is stopped."""
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            rows = (line.split() for line in (PROC / "net" / table).read_text().splitlines()[1:])
            users = {int(row[7]) for row in rows if row[1].endswith(f":{port:04X}") and row[3] == LISTENING}
            if users - {0, os.getuid()}:
                return True
    return False


def _running() -> Iterator[LocalAgent]:
    by_name: dict[bytes, list[Path]] = {b"ringwatch": [], b"python": []}
    for process in PROC.glob("[0-9]*"):
        with contextlib.suppress(OSError):
            name = (process / "comm").read_bytes().rstrip(b"0123456789.\n")
            if name in by_name and _is_trusted(process) and _shares_our_network(process):
                by_name[name].append(process)
    for processes in by_name.values():
        has_found = False
        for process in processes:
            with contextlib.suppress(OSError):
                if agent := _agent_in(process):
                    has_found = True
                    yield agent
        if has_found:
            return


def _is_trusted(process: Path) -> bool:
    """Whether the process is root's, this user's or the systemd unit's.

    Another user's process could name any of our files as its token, and itself as the address.
    """
    real_user = re.search(rb"^Uid:\t(\d+)", (process / "status").read_bytes(), re.MULTILINE)
    if real_user and int(real_user[1]) in (0, os.getuid()):
        return True
    return _is_the_unit(process)


def _is_the_unit(process: Path) -> bool:
    return bool(UNIT_CGROUP.search(os.fsdecode((process / "cgroup").read_bytes())))


def _shares_our_network(process: Path) -> bool:
    """Compare network namespaces by the inode of net/dev. Unlike ns/net, any user may look at it."""
    return (process / "net/dev").stat().st_ino == (PROC / "self/net/dev").stat().st_ino


def _agent_in(process: Path) -> LocalAgent | None:
    words = _words(process / "cmdline")
    start = words.index("run") if "run" in words else 0
    if not start or Path(words[start - 1]).name != "ringwatch":
        return None
    flags = _flags(words[start + 1 :])
    try:
        variables = {
            name: value for name, _, value in (each.partition("=") for each in _words(process / "environ"))
        }
        folder, program = (process / "cwd").readlink(), (process / "exe").readlink()
    except PermissionError:
        config = Path("/", flags.get("config", UNIT_CONFIG))
        is_known = _is_the_unit(process) and config.is_file()
        return LocalAgent(config, _unit_variables(config), flags, is_running=True) if is_known else None
    # Any user can start a setuid program as root, and choose its name, arguments and variables.
    if not program.name.startswith("python"):
        return None
    named = flags.get("config") or variables.get("RINGWATCH_CONFIG")
    agent = LocalAgent(folder / named if named else None, variables, flags, folder, is_running=True)
    if not _sees_the_same(process, Path("/")):
        return None
    if agent.config:
        return agent if agent.config.is_file() and _sees_the_same(process, agent.config) else None
    return agent if _has_default_port(agent) else None


def _sees_the_same(process: Path, path: Path) -> bool:
    """Whether the path is the same file for the process as for us. In a container it may not be."""
    return _is_same_file(path, process / "root" / path.relative_to("/"))


def _has_default_port(agent: LocalAgent) -> bool:
    """Whether it listens on the default port. With another port and no file, it is a demo or a test."""
    with contextlib.suppress(SettingsError):
        listen = agent.settings(["listen"]).get("listen")
        return not listen or listen.port == DEFAULT_PORT
    return False


def _words(file: Path) -> list[str]:
    return os.fsdecode(file.read_bytes()).split("\0")


def _flags(words: Sequence[str]) -> dict[str, str]:
    """Parse the flags of `ringwatch run`, each of which has a value."""
    keys = {sources.flag(key): key for key in (*OPTIONS, "config")}
    flags, rest = {}, iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        if name in keys:
            flags[keys[name]] = value if equals else next(rest, "")
    return flags


def _unit_variables(config: Path) -> dict[str, str]:
    with contextlib.suppress(OSError):
        if _is_same_file(config, UNIT_CONFIG):
            return {
                name: value
                for name, _, value in ASSIGNMENT.findall(UNIT_VARIABLES.read_text(errors="replace"))
            }
    return {}


def _is_same_file(one: Path, other: Path) -> bool:
    with contextlib.suppress(OSError):
        return one.samefile(other)
    return False
