"""Reads settings from the file, then the environment, then the flags. Later ones win."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ringwatch.config.settings import OPTIONS, Settings, SettingsError
from ringwatch.config.values import Raw, nearest
from ringwatch.config.yaml_file import read_entries

PREFIX = "RINGWATCH_"
MOST_QUOTED = 150
OTHER_VARIABLES = {"agent", "config", "probe_token", "status_token", "token"}
# Kubernetes sets such variables in every pod for a Service whose name starts with "ringwatch".
SERVICE_LINK = re.compile(r"\w+_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_\w+=|PORT=[a-z]+://)")


class _Entry(NamedTuple):
    key: str
    raw: Raw
    where: str


def load(file: Path | None, environment: Mapping[str, str], flags: Mapping[str, str | None]) -> Settings:
    parsed = {}
    for key, raw, where in (*_from_file(file), *_from_environment(environment), *_from_flags(flags)):
        try:
            parsed[key] = OPTIONS[key].parse(raw)
        except (ValueError, OSError) as error:
            raise SettingsError(f"{where}: {_shortened(str(error))}") from None
    return Settings(**parsed)


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _shortened(words: str) -> str:
    """A complaint quotes the value, which may be a whole file, and ends with what is wrong."""
    return words if len(words) <= 2 * MOST_QUOTED else f"{words[:MOST_QUOTED]}...{words[-MOST_QUOTED:]}"


def _from_file(file: Path | None) -> Iterator[_Entry]:
    for key, raw, line in read_entries(file) if file else ():
        if key not in OPTIONS:
            word = _shortened(key)
            raise SettingsError(
                f"{file}, line {line}: unknown setting {word!r}; the nearest is {nearest(word, OPTIONS)!r}"
            )
        if raw is not None:
            yield _Entry(key, raw, f"{file}, line {line}: {key}")


def _from_environment(environment: Mapping[str, str]) -> Iterator[_Entry]:
    for name, raw in environment.items():
        key = name.removeprefix(PREFIX).lower()
        if not name.startswith(PREFIX) or not raw:
            continue
        if key in OTHER_VARIABLES or SERVICE_LINK.match(f"{name}={raw}"):
            continue
        if key not in OPTIONS:
            guess = PREFIX + nearest(key, [*OPTIONS, *OTHER_VARIABLES]).upper()
            raise SettingsError(f"unknown variable {name} in the environment; the nearest is {guess}")
        yield _Entry(key, raw, name)


def _from_flags(flags: Mapping[str, str | None]) -> Iterator[_Entry]:
    for key, raw in flags.items():
        if raw is not None:
            yield _Entry(key, raw, flag(key))
