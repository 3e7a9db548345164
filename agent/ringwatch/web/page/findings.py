"""What is wrong and what to do about it, and what the agent cannot see."""

from ringwatch.model.catalogue import CATALOGUE
from ringwatch.model.findings import Finding
from ringwatch.model.snapshot import Snapshot
from ringwatch.web.overview import Overview
from ringwatch.web.overview.notices import Notice
from ringwatch.web.overview.status import Level, Status
from ringwatch.web.overview.verdict import fitness_in_words
from ringwatch.web.page.markup import Content, Html, tag
from ringwatch.web.page.parts import badge, section, sign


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
        tag("h3", badge(Status(level, finding.severity)), tag("span", finding.cause, place)),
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
