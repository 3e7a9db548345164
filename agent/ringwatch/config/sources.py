"""Reads settings from the file, then the environment, then the flags. Later ones win."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ringwatch.config.settings import OPTIONS, Settings, SettingsError
from ringwatch.config.values import Raw, nearest

MAX_BYTES = 1 << 20
MAX_VALUES = 50_000
MAX_DEPTH = 8  # settings have three levels; a few more get a message that names the key
NULL = "tag:yaml.org,2002:null"
STANDARD_TAG = re.compile(r"tag:yaml\.org,2002:[a-z]+")
NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()  # as a copy from a web page has
# YAML's own words for these mistakes do not tell what to change.
ADVICE = {
    r"\t": "use spaces, not tabs",
    r"\[[\da-fA-F]*:[\w:.%]*\]": "put quotes around an IPv6 address in brackets",
    r"[\s\[,][*@%!^]": "put quotes around a value that starts with a sign",
}


PREFIX = "RINGWATCH_"
MAX_QUOTED = 150
OTHER_VARIABLES = {"agent", "config", "probe_token", "status_token", "token"}
# Kubernetes sets such variables in every pod for a Service whose name starts with "ringwatch".
SERVICE_LINK = re.compile(r"\w+_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_\w+=|PORT=[a-z]+://)")


# MERGED: Reads the settings file as text, lists of text and mappings of text.
# MERGED:
# MERGED: YAML's own typing is left out: it would read the node name 007 as seven and `no` as false.


class _ShapeError(Exception):
    def __init__(self, mark: yaml.Mark, problem: str) -> None:
        super().__init__(f"line {mark.line + 1}: {problem}")


class _BoundedLoader(yaml.SafeLoader):
    """Stops at the first sign of a file that would take long to read, counting an alias as what it names."""

    _depth = _values = _characters = 0

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        self._check_depth(self.flow_level)  # the scanner runs ahead of the composer, in quadratic time
        super().fetch_flow_collection_start(token_class)

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        self._check_depth(self._depth)
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not STANDARD_TAG.fullmatch(node.tag):
            raise _ShapeError(node.start_mark, f"the tag {node.tag} means nothing here; put quotes around it")
        self._count(node, with_parts=is_alias)
        return node

    def _count(self, node: yaml.Node, *, with_parts: bool) -> None:
        self._values += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            raise _ShapeError(self.get_mark(), "too many values, with those that aliases repeat")
        if with_parts and isinstance(node, yaml.CollectionNode):
            # One level will do: whatever lies deeper is refused unread.
            for part in node.value:
                for each in part if isinstance(part, tuple) else [part]:
                    self._count(each, with_parts=False)

    def _check_depth(self, depth: int) -> None:
        if depth >= MAX_DEPTH:
            raise _ShapeError(self.get_mark(), "nested too deeply to be a settings file")


def read_entries(file: Path) -> list[tuple[str, Raw | None, int]]:
    """Each top-level key with its value (None if it has none) and its line."""
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise SettingsError(f"{file}: larger than {MAX_BYTES >> 20} MiB, so not a settings file")
        root = yaml.compose(content.replace(NO_BREAK_SPACE, b" "), Loader=_BoundedLoader)
        if root is None or root.tag == NULL:
            return []
        return [(key, _value(key, node), line) for key, node, line in _pairs(root)]
    except OSError as error:
        raise SettingsError(f"cannot read the settings file {file}: {error.strerror}") from None
    except _ShapeError as error:
        raise SettingsError(f"{file}, {error}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise SettingsError(f"{file}, line {line}: not valid YAML: {problem}{_advice(error)}") from None
    except yaml.YAMLError:
        raise SettingsError(f"{file}: not text in UTF-8 or UTF-16") from None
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
        raise _ShapeError(mapping.start_mark, "expected lines of the form `key: value`")
    seen = set()
    for key_node, value_node in mapping.value:
        key = _text("a key", key_node)
        if key in seen:
            raise _ShapeError(key_node.start_mark, f"{key!r} is set twice")
        seen.add(key)
        yield key, value_node, key_node.start_mark.line + 1


def _value(key: str, node: yaml.Node) -> Raw | None:
    if isinstance(node, yaml.SequenceNode):
        return [_text(f"an item of {key}", item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {name: _text(f"{key}.{name}", item) for name, item, _ in _pairs(node)}
    return None if node.tag == NULL else _text(key, node)


def _text(what: str, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _ShapeError(node.start_mark, f"{what} must be plain text; put quotes around it")
    return str(node.value)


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
    return words if len(words) <= 2 * MAX_QUOTED else f"{words[:MAX_QUOTED]}...{words[-MAX_QUOTED:]}"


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
