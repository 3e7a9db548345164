"""Reads settings from the file, then the environment, then the flags. A later source wins.

The file is read as text, lists of text and mappings of text. YAML's own types are not used, because they
would turn the node name 007 into seven, and `no` into false.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import webencodings
import yaml

from ringwatch.config.settings import OPTIONS, Settings, SettingsError
from ringwatch.config.values import Raw, nearest

PREFIX = "RINGWATCH_"
OTHER_VARIABLES = {"agent", "config", "probe_token", "status_token", "token"}
# Kubernetes sets such variables in every pod for a Service whose name starts with "ringwatch".
SERVICE_LINK = re.compile(r"\w+_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_\w+=|PORT=[a-z]+://)")
MAX_QUOTED = 150

MAX_BYTES = 1 << 20
NULL = "tag:yaml.org,2002:null"
STANDARD_TAG = re.compile(r"tag:yaml\.org,2002:[a-z]+")
# PyYAML's messages for these mistakes do not say what to change.
ADVICE = {
    r"\t": "use spaces, not tabs",
    r"\[[\da-fA-F]*:[\w:.%]*\]": "put quotes around an IPv6 address in brackets",
    r"\w\[\d[\d,-]*\]": "put quotes around a host list",
    r"[\s\[,][*@%!^]": "put quotes around a value that starts with a sign",
}


class _Entry(NamedTuple):
    key: str
    raw: Raw
    where: str


def load(file: Path | None, environment: Mapping[str, str], flags: Mapping[str, str | None]) -> Settings:
    return Settings(**_parsed((*_from_file(file), *_from_environment(environment), *_from_flags(flags))))


def load_some(
    keys: Collection[str], file: Path | None, environment: Mapping[str, str], flags: Mapping[str, str]
) -> dict[str, Any]:
    """Return those of `keys` that are set. A mistake in another setting does not stop a command."""
    variables = {name: raw for name, raw in environment.items() if name.removeprefix(PREFIX).lower() in keys}
    entries = (*_from_file(file, only=keys), *_from_environment(variables), *_from_flags(flags))
    return _parsed(each for each in entries if each.key in keys)


def _parsed(entries: Iterable[_Entry]) -> dict[str, Any]:
    parsed = {}
    for key, raw, where in entries:
        try:
            parsed[key] = OPTIONS[key].parse(raw)
        except (ValueError, OSError) as error:
            raise SettingsError(f"{where}: {_shortened(str(error))}") from None
    return parsed


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _shortened(words: str) -> str:
    """Cut the middle out of a long message: it quotes a value, and ends with what is wrong."""
    return words if len(words) <= 2 * MAX_QUOTED else f"{words[:MAX_QUOTED]}...{words[-MAX_QUOTED:]}"


def _from_file(file: Path | None, only: Collection[str] | None = None) -> Iterator[_Entry]:
    for key, raw, line in _read_yaml(file) if file else ():
        if only is not None and key not in only:
            continue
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


def read_file(what: str, file: Path, max_bytes: int) -> bytes:
    """Read a file that the operator has named. If it is too large, the result exceeds `max_bytes`."""
    try:
        with file.open("rb") as stream:
            return stream.read(max_bytes + 1)
    except OSError as error:
        raise SettingsError(f"cannot read the {what} file {file}: {error.strerror}") from None


class _ShapeError(Exception):
    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def _read_yaml(file: Path) -> list[tuple[str, Raw | None, int]]:
    """Return each top-level key with its value (None if it has none) and its line."""
    try:
        content = read_file("settings", file, MAX_BYTES)
        if len(content) > MAX_BYTES:
            raise SettingsError(f"{file}: larger than {MAX_BYTES >> 20} MiB, so not a settings file")
        text, _ = webencodings.decode(content, webencodings.UTF8)
        # Text that was copied from a web page has no-break spaces.
        root = yaml.compose(text.replace("\N{NO-BREAK SPACE}", " "), Loader=yaml.SafeLoader)
        if root is None or root.tag == NULL:
            return []
        return [(key, _value(key, node), line) for key, node, line in _pairs(root)]
    except _ShapeError as error:
        raise SettingsError(f"{file}, {error}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise SettingsError(f"{file}, line {line}: not valid YAML: {problem}{_advice(error)}") from None
    except yaml.YAMLError:
        raise SettingsError(f"{file}: has control characters; save it as plain text in UTF-8") from None
    except RecursionError:
        raise SettingsError(f"{file}: nested too deeply to be a settings file") from None
    except (ValueError, OverflowError):  # PyYAML lets these through
        raise SettingsError(f"{file}: not valid YAML: an escape or a number is out of range") from None


def _advice(error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark
    if not mark or not mark.buffer:
        return ""
    line = mark.buffer[mark.pointer - mark.column :].partition("\n")[0]
    return next((f"; {advice}" for mistake, advice in ADVICE.items() if re.search(mistake, line)), "")


def _pairs(mapping: yaml.Node) -> Iterator[tuple[str, yaml.Node, int]]:
    if not isinstance(mapping, yaml.MappingNode):
        raise _ShapeError(mapping, "expected lines of the form `key: value`")
    seen = set()
    for key_node, value_node in mapping.value:
        key = _text("a key", key_node)
        if key in seen:
            raise _ShapeError(key_node, f"{key!r} is set twice")
        seen.add(key)
        _refuse_tag(value_node)
        yield key, value_node, key_node.start_mark.line + 1


def _value(key: str, node: yaml.Node) -> Raw | None:
    if isinstance(node, yaml.SequenceNode):
        return [_text(f"an item of {key}", item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {name: _text(f"{key}.{name}", item) for name, item, _ in _pairs(node)}
    return None if node.tag == NULL else _text(key, node)


def _text(what: str, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _ShapeError(node, f"{what} must be plain text; put quotes around it")
    _refuse_tag(node)
    return str(node.value)


def _refuse_tag(node: yaml.Node) -> None:
    """YAML reads the value `!mlx5_0` as a tag on an empty value, which would silently lose it."""
    if not STANDARD_TAG.fullmatch(node.tag):
        raise _ShapeError(node, f"the tag {node.tag} means nothing here; put quotes around it")
