"""The pieces that the page's sections share.

`data_key` tells refresh.js which element is which, so that it keeps what the reader has opened or selected.
"""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from ringwatch.web.overview.status import Level, Status
from ringwatch.web.overview.units import ABSENT
from ringwatch.web.page.markup import Content, Html, tag

Row = TypeVar("Row")

SIGNS = {Level.CRITICAL: "✕", Level.WARNING: "!", Level.UNKNOWN: "?", Level.INFO: "i", Level.OK: "✓"}


class Column(NamedTuple, Generic[Row]):
    title: str
    cell: Callable[[Row], Content]
    style: str | None = None  # a class in page.css


def sign(level: Level) -> Html:
    """Tells the level without colour. Words stand beside it, so screen readers skip it."""
    return tag("span", SIGNS[level], class_=f"sign {level}", aria_hidden="true")


def badge(status: Status) -> Html:
    words = tag("span", sign(status.level), status.text, class_=f"badge {status.level}")
    return tag("span", words, (" ", tag("small", f"({status.detail})")) if status.detail else None)


def section(name: str, title: str, *content: Content, note: Content = None) -> Html:
    heading = tag("header", tag("h2", title, id=f"{name}-title"), tag("p", note) if note else None)
    return tag("section", heading, content, id=name, data_key=name, aria_labelledby=f"{name}-title")


def nothing(why: str) -> Html:
    return tag("p", why, class_="nothing")


def table(columns: Sequence[Column[Row]], rows: Sequence[Row], key: Callable[[Row], str]) -> Html:
    """The first column names the row. One in which no row has a value is left out."""
    first, *rest = columns
    filled = [column for column in rest if any(column.cell(row) != ABSENT for row in rows)]

    def cell(column: Column[Row], row: Row) -> Html:
        content = column.cell(row)
        style = "absent" if content == ABSENT else None
        classes = " ".join(filter(None, (column.style, style))) or None
        return tag("td", content, class_=classes, data_key=column.title)

    def line(row: Row) -> Html:
        name = tag("th", first.cell(row), scope="row", data_key=first.title)
        return tag("tr", name, (cell(column, row) for column in filled), data_key=key(row))

    titles = (tag("th", column.title, scope="col", class_=column.style) for column in (first, *filled))
    return tag(
        "div", tag("table", tag("thead", tag("tr", titles)), tag("tbody", map(line, rows))), class_="card"
    )
