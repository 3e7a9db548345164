"""Loads the pages' Jinja2 templates, styles and script, and makes the headers that allow only those."""

import base64
import hashlib
import re
from collections.abc import Callable, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import jinja2
from aiohttp import web

from ringwatch.api.messages import MEMBERS_PATH, STATUS_PATH
from ringwatch.model.catalogue import CATALOGUE
from ringwatch.model.findings import Level
from ringwatch.model.text import counted
from ringwatch.views.units import ABSENT, ago, duration, utc

HERE = Path(__file__).parent
SIGNS = {Level.CRITICAL: "✕", Level.WARNING: "!", Level.UNKNOWN: "?", Level.INFO: "i", Level.OK: "✓"}


class Column(NamedTuple):
    """A column of a table, as a template declares it for the macro `table`."""

    title: str
    field: str  # of the row
    style: str | None = None  # a class in page.css
    macro: Callable[[object], str] | None = None  # renders the row's cell, in place of the field's text

    def has_value(self, row: object) -> bool:
        return getattr(row, self.field) not in (ABSENT, ())

    def is_filled(self, rows: Sequence[object]) -> bool:
        return any(map(self.has_value, rows))

    def cell(self, row: object) -> object:
        if not self.has_value(row):
            return ABSENT
        return self.macro(row) if self.macro else getattr(row, self.field)

    def classes(self, row: object) -> str | None:
        return self.style if self.has_value(row) else f"{self.style or ''} absent".lstrip()


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


class Pages:
    """Compiled templates with their style. All is read at the start, since a disk may hang later."""

    def __init__(
        self, folders: Sequence[str], styles: Sequence[str], *, in_cluster_page: bool = False
    ) -> None:
        style = "".join((HERE / "static" / name).read_text(encoding="utf-8") for name in styles)
        script = (HERE / "static/refresh.js").read_text(encoding="utf-8")
        files = (file for folder in folders for file in (HERE / folder).glob("[!.]*.html"))
        # Line breaks and indents would show as gaps in the page.
        sources = {file.name: re.sub(r"\n\s*", "", file.read_text(encoding="utf-8")) for file in files}
        environment = jinja2.Environment(
            loader=jinja2.DictLoader(sources), autoescape=True, undefined=jinja2.StrictUndefined
        )
        environment.filters.update(ago=ago, counted=counted, duration=duration, utc=utc)
        environment.tests.update(filled=Column.is_filled)
        environment.globals.update(
            ASSETS_HASH=_hash(style + script),
            CATALOGUE=CATALOGUE,
            Column=Column,
            IN_CLUSTER_PAGE=in_cluster_page,
            MEMBERS_LINK=MEMBERS_PATH.lstrip("/"),
            SCRIPT=script,
            SIGNS=SIGNS,
            STATUS_LINK=STATUS_PATH.lstrip("/"),
            STYLE=style,
        )
        self._templates = {name: environment.get_template(name) for name in sources}
        forms = "'self'" if in_cluster_page else "'none'"
        self._headers = {
            "Cache-Control": "no-store",
            "Content-Security-Policy": (
                f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; "
                f"connect-src 'self'; img-src data:; base-uri 'none'; form-action {forms}; "
                "frame-ancestors 'none'"
            ),
            "Content-Type": "text/html; charset=utf-8",
            "Referrer-Policy": "no-referrer",
            "X-Content-Type-Options": "nosniff",
        }

    def render(self, template: str, **values: object) -> bytes:
        return self._templates[template].render(values).encode(errors="replace")  # names need not be UTF-8

    def unchanged(self, request: web.Request, version: str) -> web.Response | None:
        """Return the reply for a reader that has this version already."""
        if any(shown.value == version for shown in request.if_none_match or ()):
            return self.response(None, version, HTTPStatus.NOT_MODIFIED)
        return None

    def response(self, body: bytes | None, version: str = "", status: int = HTTPStatus.OK) -> web.Response:
        tag = {"ETag": f'W/"{version}"'} if version else {}
        return web.Response(body=body, status=status, headers=self._headers | tag)

    def outage(self, why: str, status: int = HTTPStatus.SERVICE_UNAVAILABLE, title: str = "") -> web.Response:
        return self.response(self.render("outage.html", why=why, title=title or "ringwatch"), status=status)


RUNBOOK = HERE / "runbook.html"  # `make docs` writes it from the manual
_RUNBOOK_BODY = RUNBOOK.read_bytes()  # at the start, since a disk may hang later


async def runbook(_request: web.Request) -> web.Response:
    """Serve the page that alerts link to."""
    headers = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}
    return web.Response(body=_RUNBOOK_BODY, content_type="text/html", charset="utf-8", headers=headers)
