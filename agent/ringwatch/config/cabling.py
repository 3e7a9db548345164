"""Reads the cabling file: a CSV table, as a spreadsheet or an inventory system saves it."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from ringwatch.config.settings import SettingsError
from ringwatch.config.values import nearest
from ringwatch.model.health import Cable

REQUIRED = ("device", "switch", "switch_port")
COLUMNS = ("node", *REQUIRED)
ALIASES = dict.fromkeys(("host", "hostname", "host_name", "node_name"), "node") | {
    "switchport": "switch_port"
}
DELIMITERS = ",;\t"
HEADER = re.compile(rf'(^|[{DELIMITERS}])[ "]*device[ "]*([{DELIMITERS}]|$)', re.IGNORECASE)
MOST_BYTES = 16 << 20
BOMS = ((codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))


class _LineError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def read_cabling(file: Path | None, node: str) -> tuple[Cable, ...]:
    """This node's cables. Every line is checked, so that a mistake shows on the first node to read it."""
    if file is None:
        return ()
    try:
        with file.open("rb") as opened:
            content = opened.read(MOST_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"cannot read the cabling file {file}: {error.strerror}") from None
    if len(content) > MOST_BYTES:
        raise SettingsError(f"the cabling file {file} is larger than {MOST_BYTES >> 20} MiB")
    try:
        return tuple(cable for owner, cable in _cables(_decoded(content)) if _is_node(owner, node))
    except _LineError as error:
        raise SettingsError(f"{file}, {error}") from None


def _is_node(written: str, node: str) -> bool:
    """A short name and a full one match. Two full names must be equal."""
    names = written, node.lower()
    return (
        not written or written == names[1] or any(a == b.partition(".")[0] for a, b in (names, names[::-1]))
    )


def _decoded(content: bytes) -> str:
    encoding = next((name for bom, name in BOMS if content.startswith(bom)), "utf-8-sig")
    try:
        return content.decode(encoding)
    except UnicodeError:
        return content.decode("cp1252", errors="replace")  # what Excel saves as plain "CSV"


def _cables(text: str) -> Iterator[tuple[str, Cable]]:
    rows = _rows(text)
    columns = _columns(*next(rows, (1, [])))
    seen: dict[tuple[str, str], tuple[int, Cable]] = {}
    for line, cells in rows:
        row = _checked(line, cells, columns)
        if not row["switch"] and not row["switch_port"]:
            continue  # an inventory lists uncabled ports too
        node = row.get("node", "").lower()
        cable = Cable(device=row["device"], switch=row["switch"], switch_port=row["switch_port"])
        first_line, first = seen.setdefault((node, cable.device), (line, cable))
        if first != cable:
            raise _LineError(line, f"{cable.device} is cabled elsewhere on line {first_line}")
        if first_line == line:
            yield node, cable


def _rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """Those from the header on that have anything in them, each with its first line."""
    lines = ["\n" if re.match(r"\s*#|sep=.$", line) else line for line in io.StringIO(text, newline=None)]
    title_lines = next((number for number, line in enumerate(lines) if HEADER.search(line)), 0)
    lines[:title_lines] = ["\n"] * title_lines
    header = next((line for line in lines if line.strip()), "")
    reader = csv.reader(
        lines, delimiter=max(DELIMITERS, key=header.count), skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise _LineError(line, f"this is not CSV: {error}") from None


def _columns(line: int, header: list[str]) -> list[str]:
    names = (re.sub(r"[\s-]+", "_", cell.lower()) for cell in header)
    columns = [ALIASES.get(name, name) for name in names]
    if "switch_port" not in columns:
        columns = ["switch_port" if name == "port" else name for name in columns]
    for name in COLUMNS:
        if columns.count(name) > 1:
            raise _LineError(line, f"the header has the column {name} twice")
        if name in REQUIRED and name not in columns:
            raise _LineError(line, f"the header has no column {name}; it should be {','.join(COLUMNS)}")
    # Without this check, a misspelt column would give every node the cables of all.
    if "node" not in columns and (others := set(columns) - {*COLUMNS, ""}):
        raise _LineError(line, f"the header has no column node; the nearest is {nearest('node', others)!r}")
    return columns


def _checked(line: int, cells: list[str], columns: list[str]) -> dict[str, str]:
    row = dict(zip(columns, cells, strict=False))
    if any(cells[len(columns) :]) or any(name not in row for name in columns if name in COLUMNS):
        raise _LineError(line, f"it has {len(cells)} fields, and the header has {len(columns)}")
    row = {name: value for name, value in row.items() if name in COLUMNS}
    for name, value in row.items():
        if not value.isprintable():
            raise _LineError(line, f"the {name} {value!r} has an invisible or control character in it")
        if not value and (name in ("node", "device") or (name == "switch" and row["switch_port"])):
            raise _LineError(line, f"the {name} is empty")
    return row
