"""The whole page as one document, so that it needs no second URL and works under any path prefix."""

import base64
import hashlib
import time
from collections.abc import Collection
from pathlib import Path

from ringwatch.model.rings import Member
from ringwatch.model.snapshot import Snapshot
from ringwatch.web.overview import overview
from ringwatch.web.overview.verdict import Verdict
from ringwatch.web.page.findings import blind_spots_section, findings_section
from ringwatch.web.page.hardware import gpus_section, ports_section
from ringwatch.web.page.markup import Content, Html, tag
from ringwatch.web.page.parts import SIGNS, sign
from ringwatch.web.page.peers import peers_section
from ringwatch.web.page.rails import rails_section
from ringwatch.web.status_messages import STATUS_PATH


def _shipped(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _by_hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


# Read at the start, since the page must still answer when the disk hangs.
STYLE, SCRIPT = _shipped("page.css"), _shipped("refresh.js")
POLICY = (
    f"default-src 'none'; style-src {_by_hash(STYLE)}; script-src {_by_hash(SCRIPT)}; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def status_page(snapshot: Snapshot, members: Collection[Member], scheme: str) -> bytes:
    view = overview(snapshot)
    main = (
        _masthead(snapshot, view.verdict),
        findings_section(snapshot, view),
        blind_spots_section(view),
        tag("div", gpus_section(snapshot, view), ports_section(snapshot, view), class_="hardware"),
        rails_section(snapshot, view),
        peers_section(snapshot, members, scheme),
    )
    return _document(f"{SIGNS[view.verdict.level]} {snapshot.node}: {view.verdict.headline}", main)


def outage_page(why: str) -> bytes:
    """For while there is no fresh snapshot. It turns into the status page by itself."""
    return _document("ringwatch: no fresh data", tag("h1", "ringwatch"), f"No fresh data: {why}.")


def _masthead(snapshot: Snapshot, verdict: Verdict) -> Html:
    taken = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(snapshot.time))
    about = f"ringwatch {snapshot.version}" + (f", group {snapshot.group}" if snapshot.group else "")
    return tag(
        "header",
        tag("h1", snapshot.node),
        tag(
            "p",
            tag(
                "strong",
                sign(verdict.level),
                verdict.headline,
                class_=f"badge {verdict.level}",
                role="status",
            ),
            tag("span", "; ".join(verdict.caveats)),
            id="verdict",
        ),
        tag("p", tag("span", about), tag("span", "as of ", tag("time", taken)), class_="about"),
        class_="masthead",
    )


def _document(title: str, main: Content, outage: str = "") -> bytes:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("link", rel="icon", href="data:,"),  # or the browser asks for one, outside the prefix
        tag("style", Html(STYLE)),
    )
    footer = tag(
        "footer",
        tag("noscript", "Without JavaScript this page does not refresh itself."),
        tag("a", "Metrics", href="metrics"),
        tag("a", "JSON", href=STATUS_PATH.lstrip("/")),
    )
    body = tag(
        "body",
        tag("p", outage, id="outage", role="alert"),
        tag("main", main),
        footer,
        tag("script", Html(SCRIPT)),
        data_assets=_by_hash(STYLE + SCRIPT),
    )
    # A name from the kernel need not be UTF-8.
    return b"<!doctype html>" + tag("html", head, body, lang="en").source.encode(errors="replace")
