"""The page at `/`. It is rendered when it is asked for, and nothing of it is kept."""

import base64
import hashlib
import heapq
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from html import escape
from http import HTTPStatus
from pathlib import Path
from typing import Generic, NamedTuple, TypeAlias, TypeVar
from urllib.parse import quote

from aiohttp import web
from aiohttp.typedefs import Handler

from ringwatch.api.messages import MEMBERS_PATH, STATUS_PATH
from ringwatch.config.values import Address
from ringwatch.model.catalogue import CATALOGUE
from ringwatch.model.findings import Finding, Level
from ringwatch.model.rings import Member, Result
from ringwatch.model.snapshot import Snapshot
from ringwatch.model.text import counted
from ringwatch.views.rows import GpuRow, LaneRow, PortRow, Round, RowStatus
from ringwatch.views.summary import Headline, Notice, Overview, fitness_in_words, overview
from ringwatch.views.units import ABSENT, naturally

VOID = frozenset({"link", "meta"})


Row = TypeVar("Row")

SIGNS = {Level.CRITICAL: "✕", Level.WARNING: "!", Level.UNKNOWN: "?", Level.INFO: "i", Level.OK: "✓"}

MAX_LINKS = 48


NOTE = "Oldest round first. A round can fail through a partner's fault: only the state blames this node."
LEVELS = {Result.OK: Level.OK, Result.SKIPPED: Level.UNKNOWN, Result.SLOW: Level.WARNING}


# MERGED: Builds HTML in which a string is always text. Only `tag` makes markup.


class Html:
    """Not a str, so that formatting or joining cannot pass text off as markup."""

    __slots__ = ("source",)

    def __init__(self, source: str) -> None:
        self.source = source


Content: TypeAlias = "Html | str | Iterable[Content] | None"


def tag(element: str, /, *content: Content, **attributes: str | None) -> Html:
    """`class_` stands for class, and `aria_label` for aria-label. None leaves a thing out."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{escape(value)}"'
        for name, value in attributes.items()
        if value is not None
    )
    end = "" if element in VOID else f"</{element}>"
    return Html(f"<{element}{written}>{_source(content)}{end}")


def _source(content: Content) -> str:
    if isinstance(content, Html):
        return content.source
    if isinstance(content, str):
        return escape(content, quote=False)
    return "".join(map(_source, content or ()))


# MERGED: The pieces that the page's sections share.
# MERGED:
# MERGED: `data_key` tells refresh.js which element is which, so that it keeps what the reader has opened or selected.


class Column(NamedTuple, Generic[Row]):
    title: str
    cell: Callable[[Row], Content]
    style: str | None = None  # a class in page.css


def sign(level: Level) -> Html:
    """Tells the level without colour. Words stand beside it, so screen readers skip it."""
    return tag("span", SIGNS[level], class_=f"sign {level}", aria_hidden="true")


def badge(status: RowStatus) -> Html:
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


# MERGED: What is wrong and what to do about it, and what the agent cannot see.


def findings_section(snapshot: Snapshot, view: Overview) -> Html | None:
    if not snapshot.findings:
        return None
    gpus = {gpu.uuid: f"GPU {gpu.number}" for gpu in view.gpus if gpu.uuid}
    cards = (_card(finding, gpus.get(finding.device)) for finding in snapshot.findings)
    fitness = tag("p", words, id="fitness") if (words := fitness_in_words(snapshot)) else None
    return section("findings", "Findings", (fitness, tag("div", cards, class_="cards")))


def blind_spots_section(view: Overview) -> Html | None:
    items = [
        *(_notice(f"The {each.name} collector is failing", each) for each in view.failed_collectors),
        *(_notice(f"On hold for {each.name}", each) for each in view.holds),
    ]
    return section("blind-spots", "Not being watched", tag("ul", items, class_="card")) if items else None


def _card(finding: Finding, gpu: str | None) -> Html:
    level, cause = Level(finding.severity), CATALOGUE.get(finding.cause)
    place = (" on ", tag("bdi", gpu or finding.device)) if finding.device else None
    facts: dict[str, Content] = {"Evidence": finding.evidence, "Fix": _with_code(finding.fix)}
    more: dict[str, Content] = {"UUID": finding.device} if gpu else {}
    if cause:
        more |= {"Meaning": _with_code(cause.meaning), "Clears": _with_code(cause.clears)}
    return tag(
        "article",
        tag("h3", badge(RowStatus(level, finding.severity)), tag("span", finding.cause, place)),
        _terms(facts),
        tag("details", tag("summary", "What it means, and when it clears"), _terms(more)) if cause else None,
        class_=f"card finding {level}",
        data_key=f"{finding.cause} {finding.place}",
    )


def _terms(terms: dict[str, Content]) -> Html:
    pairs = ((tag("dt", term), tag("dd", text, class_=term.lower())) for term, text in terms.items())
    return tag("dl", pairs)


def _with_code(text: str) -> Content:
    """The catalogue puts commands between backticks."""
    pieces = text.split("`")
    if len(pieces) % 2 == 0:
        return text
    return [tag("code", piece) if position % 2 else piece for position, piece in enumerate(pieces)]


def _notice(title: str, notice: Notice) -> Html:
    return tag("li", sign(Level.UNKNOWN), tag("span", tag("b", title), ": ", notice.text), data_key=title)


# MERGED: The tables of GPUs and ports.


GPU_COLUMNS: list[Column[GpuRow]] = [
    Column("GPU", lambda gpu: tag("span", str(gpu.number), title=gpu.uuid or None)),
    Column("State", lambda gpu: badge(gpu.status), "state"),
    Column("Temp", lambda gpu: gpu.temperature.replace(" C", " °C"), "number"),
    Column("Power", lambda gpu: gpu.power, "number"),
    Column("Memory", lambda gpu: gpu.memory, "number"),
    Column("Busy", lambda gpu: gpu.utilization, "number"),
    Column("Owner", lambda gpu: _lines(gpu.owners), "prose"),
]
PORT_COLUMNS: list[Column[PortRow]] = [
    Column("Port", lambda port: port.name),
    Column("State", lambda port: badge(port.status), "state"),
    Column("Link", lambda port: port.link),
    Column("Rate", lambda port: port.rate, "number"),
    Column("Rail", lambda port: port.rail),
    Column("Kind", lambda port: port.kind),
    Column("Cable", lambda port: port.cable),
    Column("Errors so far", lambda port: _lines(port.errors), "prose"),
]


def gpus_section(snapshot: Snapshot, view: Overview) -> Html:
    if not view.gpus:
        why = "This node has no GPU." if snapshot.readings.gpu else "The GPUs, if any, are not being read."
        return section("gpus", "GPUs", nothing(why))
    models = Counter(gpu.model for gpu in view.gpus if gpu.model != ABSENT)
    facts = [f"{count} \N{MULTIPLICATION SIGN} {model}" for model, count in models.items()]
    if driver := snapshot.known_gpus.driver_version:
        facts.append(f"driver {driver}")
    ring = tag("p", "Ring among them: ", badge(view.local_ring), class_="foot") if view.local_ring else None
    rows = table(GPU_COLUMNS, view.gpus, lambda gpu: str(gpu.number))
    return section("gpus", "GPUs", rows, ring, note=", ".join(facts))


def ports_section(snapshot: Snapshot, view: Overview) -> Html:
    if not view.ports:
        is_read = snapshot.readings.rdma and snapshot.readings.netdev
        why = "This node has no port to watch." if is_read else "The ports, if any, are not being read."
        return section("ports", "Ports", nothing(why))
    return section("ports", "Ports", table(PORT_COLUMNS, view.ports, lambda port: port.name))


def _lines(texts: tuple[str, ...]) -> Content:
    return [tag("div", text) for text in texts] or ABSENT


# MERGED: Links to other agents' pages. The page does not grow with the cluster.


def peers_section(snapshot: Snapshot, members: Collection[Member], scheme: str) -> Html:
    peers = [member for member in members if member.name != snapshot.member]
    if not peers:
        return section("peers", "Peers", nothing("This agent has no peers, and watches only its own node."))
    nodes, recency = _met(snapshot)
    chosen = heapq.nsmallest(MAX_LINKS, peers, key=lambda peer: (-recency.get(peer.name, 0), peer.name))
    chosen.sort(key=lambda peer: (peer.name not in nodes, naturally(nodes.get(peer.name, peer.name))))
    links = (
        tag("li", tag("a", nodes.get(peer.name, peer.name), href=_page_of(peer, scheme)), data_key=peer.name)
        for peer in chosen
    )
    note = None
    if len(peers) > len(chosen):
        everyone = tag("a", counted(len(peers), "peer"), href=MEMBERS_PATH.lstrip("/"))
        note = f"{len(chosen)} of ", everyone, ", recent partners first"
    return section("peers", "Peers", tag("ul", links), note=note)


def _met(snapshot: Snapshot) -> tuple[dict[str, str], dict[str, float]]:
    """By member, its node's name and when it last shared a ring. Discovery knows only addresses."""
    probes = sorted((probe for lane in snapshot.lanes for probe in lane.history), key=lambda each: each.time)
    nodes = {member: node for probe in probes for member, node in probe.ring.nodes.items()}
    return nodes, {member: probe.time for probe in probes for member in probe.ring.nodes}


def _page_of(peer: Member, scheme: str) -> str:
    """As the operator wrote it, which a certificate would match. Kubernetes lists node names instead."""
    place = peer.name if peer.name.endswith(f":{peer.port}") else str(Address(peer.address, peer.port))
    return f"{scheme}://{quote(place, safe=':[]')}/"


# MERGED: The table of lanes. Each one's strip of rounds opens into a list of them.
COLUMNS: list[Column[LaneRow]] = [
    Column("Rail", lambda lane: lane.rail),
    Column("State", lambda lane: badge(lane.status), "state"),
    Column("Backend", lambda lane: lane.backend),
    Column("Device", lambda lane: lane.device),
    Column("Bandwidth", lambda lane: lane.bandwidth, "number"),
    Column("Latency", lambda lane: lane.latency.replace(" us", " \N{MICRO SIGN}s"), "number"),
    Column("Recent rounds", lambda lane: _rounds(lane) if lane.rounds else ABSENT, "rounds"),
]


def rails_section(snapshot: Snapshot, view: Overview) -> Html:
    has_rounds = any(lane.rounds for lane in view.lanes)
    if snapshot.members <= 1 and not has_rounds and not any(lane.faults for lane in view.lanes):
        return section("rails", "Rails", nothing("Rings need a peer, so no link is probed."))
    if not view.lanes:
        return section("rails", "Rails", nothing("No backend has a rail to probe on this node."))
    rows = table(COLUMNS, view.lanes, lambda lane: f"{lane.backend} {lane.rail}")
    return section("rails", "Rails", rows, note=NOTE if has_rounds else None)


def _rounds(lane: LaneRow) -> Html:
    passed = sum(each.result is Result.OK for each in lane.rounds)
    strip = tag(
        "span",
        map(_sign, lane.rounds),
        class_="strip",
        role="img",
        aria_label=f"{passed} of {counted(len(lane.rounds), 'round')} passed",
    )
    summary = tag("summary", strip, tag("small", f"last {_with(lane.partners)}"))
    return tag("details", summary, tag("ol", map(_entry, reversed(lane.rounds)), aria_label="Newest first"))


def _entry(ring: Round) -> Html:
    told: Content = tag("b", ring.result), f" {_with(ring.partners)}, {ring.age}"
    notes = (tag("small", note) for note in ring.notes)
    return tag("li", _sign(ring), tag("span", told, notes), data_key=str(ring.time))


def _sign(ring: Round) -> Html:
    return sign(LEVELS.get(ring.result, Level.CRITICAL))


def _with(partners: tuple[str, ...]) -> str:
    return f"with {' and '.join(partners) or 'no partner'}"


# MERGED: The whole page as one document, so that it needs no second URL and works under any path prefix.


def _shipped(name: str) -> str:
    return (Path(__file__).with_name("static") / name).read_text(encoding="utf-8")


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


def _masthead(snapshot: Snapshot, verdict: Headline) -> Html:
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


HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": POLICY,
    "Content-Type": "text/html; charset=utf-8",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def page_handlers(
    snapshot: Callable[[], Snapshot], members: Callable[[], Collection[Member]]
) -> dict[str, Handler]:
    """`snapshot` raises 503, with the reason, while there is no fresh one."""

    async def page(request: web.Request) -> web.Response:
        try:
            latest = snapshot()
        except web.HTTPServiceUnavailable as error:
            body = outage_page((error.text or error.reason).strip())
            return web.Response(body=body, status=error.status, headers=HEADERS)
        version = repr(latest.time)
        headers = {**HEADERS, "ETag": f'W/"{version}"'}
        if any(shown.value == version for shown in request.if_none_match or ()):
            return web.Response(status=HTTPStatus.NOT_MODIFIED, headers=headers)
        return web.Response(body=status_page(latest, members(), request.scheme), headers=headers)

    return {"/": page}
