"""Joins the findings of all nodes into problems, so that a cause that many nodes share is one entry."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ringwatch.api.messages import PlacedFinding
from ringwatch.fleet.poll import Node
from ringwatch.model.catalogue import CATALOGUE
from ringwatch.model.catalogue.fabric import SPINE_FAULT, UPLINK_FAULT
from ringwatch.model.catalogue.job import JOB_STALLED
from ringwatch.model.catalogue.node import DRAIN_NEEDS_PERSON, NODE_DRAINED
from ringwatch.model.catalogue.ring import DOMAIN_FAULT
from ringwatch.model.findings import Level, Severity
from ringwatch.model.history import Silence
from ringwatch.model.text import counted, natural_key
from ringwatch.views.rows import rank

# For these, the finding's device is what is at fault, and the node only reports it.
NOT_OF_A_NODE = {UPLINK_FAULT.name: "uplink", SPINE_FAULT.name: "spine", JOB_STALLED.name: "job"}
DRAINS = NODE_DRAINED.name, DRAIN_NEEDS_PERSON.name
SHARED = (
    "Other nodes on the leaf, or most peers, have this too. Look for a common cause before you drain any."
)

SILENT, REFUSED, UNLISTED, BLIND = "Silent", "Token refused", "No longer listed", "Cannot tell"
# The problems that come from no finding: what each means, and what to do.
UNKNOWNS = {
    SILENT: (
        "The agent does not answer, so nothing is known of its node.",
        "Check that the node is up, that its agent runs, and that `ringwatch ui` can reach the agent's port.",
    ),
    REFUSED: (
        "The agent wants the status token, and does not take this page's.",
        "Give the agent and `ringwatch ui` the same status token.",
    ),
    UNLISTED: (
        "The node was a member, and has left the list. The page forgets it after an hour.",
        "If nobody has removed the node, check that it is up and that its agent runs.",
    ),
    BLIND: (
        "The agent has found no fault, but cannot see all of its node.",
        "Open the node's page, which says what is not being watched.",
    ),
}


class Occurrence(NamedTuple):
    """One place that has the problem: a node's device, a switch or a job."""

    subject: str  # the switch or job; empty for a node
    nodes: Sequence[Node]
    facts: Sequence[str]  # the device, its serial and its cable
    evidence: str
    since: float | None
    fix: str = ""


class Problem(NamedTuple):
    level: Level
    title: str  # a cause, or a key of UNKNOWNS
    noun: str  # what its cases are: node, leaf, uplink, spine or job
    cases: Sequence[Occurrence]
    meaning: str
    warning: str = ""  # a caution to read before the fix

    @property
    def fix(self) -> str:
        """The fix that most cases have."""
        return Counter(case.fix for case in self.cases).most_common(1)[0][0]

    @property
    def nodes(self) -> list[Node]:
        return list({node.member.name: node for case in self.cases for node in case.nodes}.values())

    @property
    def where(self) -> str:
        if self.noun == "node":
            return nodes[0].name if len(nodes := self.nodes) == 1 else counted(len(nodes), "node")
        if len(self.cases) > 1:
            return counted(len(self.cases), self.noun).replace("leafs", "leaves")
        return f"job {self.cases[0].subject}" if self.noun == "job" else self.cases[0].subject


def silence_of(node: Node, now: float) -> Silence | None:
    """Return the node's silence. It lasts while the node is switched off for its repair."""
    silence = node.report.silence if node.report else None
    return silence if silence and (node.current or silence.until > now) else None


def drain_of(node: Node) -> PlacedFinding | None:
    return next((each for each in findings_of(node) if each.finding.cause in DRAINS), None)


def findings_of(node: Node) -> Sequence[PlacedFinding]:
    return node.current.findings if node.current else ()


def own_causes(node: Node) -> list[str]:
    found = (each.finding for each in findings_of(node) if each.finding.severity is not Severity.INFO)
    return list(dict.fromkeys(each.cause for each in found if each.cause not in NOT_OF_A_NODE))


def problems_of(nodes: Sequence[Node], now: float) -> list[Problem]:
    """Return the problems, the worst first. A silenced node's own are left out."""
    in_service = [node for node in nodes if not silence_of(node, now)]
    return sorted([*_of_findings(nodes, now), *_unknowns(in_service)], key=_urgency)


def _urgency(problem: Problem) -> tuple[float, int, str]:
    # A silent node may be dead, which matters more than any warning.
    place = 0.5 if problem.title == SILENT else rank(problem.level)
    return place, -len(problem.nodes), problem.title


class _Kind(NamedTuple):
    severity: Severity
    cause: str
    noun: str
    is_shared: bool = False


def _of_findings(nodes: Sequence[Node], now: float) -> Iterator[Problem]:
    found = [(node, each) for node in nodes for each in findings_of(node)]
    bad_leaves = {each.switch for _, each in found if each.finding.cause == DOMAIN_FAULT.name} - {""}
    kinds: defaultdict[_Kind, defaultdict[object, list[tuple[Node, PlacedFinding]]]]
    kinds = defaultdict(lambda: defaultdict(list))
    for node, each in found:
        severity, cause = each.finding.severity, each.finding.cause
        if cause in NOT_OF_A_NODE:
            kinds[_Kind(severity, cause, NOT_OF_A_NODE[cause])][each.finding.device].append((node, each))
        elif each.switch in bad_leaves and (each.is_shared or cause == DOMAIN_FAULT.name):
            kinds[_Kind(DOMAIN_FAULT.severity, DOMAIN_FAULT.name, "leaf")][each.switch].append((node, each))
        elif cause != NODE_DRAINED.name and not silence_of(node, now):
            kind = _Kind(severity, cause, "node", each.is_shared and cause != DOMAIN_FAULT.name)
            kinds[kind][node.member.name, each.label].append((node, each))
    for kind, places in kinds.items():
        cases = [_case(kind, str(place), reports) for place, reports in places.items()]
        cases.sort(key=lambda case: natural_key(case.subject or case.nodes[0].name))
        known = CATALOGUE.get(kind.cause)
        meaning = known.meaning.partition(". ")[0].removesuffix(".") + "." if known else ""
        warning = SHARED if kind.is_shared else ""
        yield Problem(Level(kind.severity), kind.cause, kind.noun, cases, meaning, warning)


def _case(kind: _Kind, place: str, reports: Sequence[tuple[Node, PlacedFinding]]) -> Occurrence:
    node, first = next(each for each in reports if each[1].finding.cause == kind.cause)
    since = min((each.finding.since for _, each in reports if each.finding.since), default=None)
    evidence, fix = first.finding.evidence, first.finding.fix
    if kind.noun != "node":
        nodes = list({node.member.name: node for node, _ in reports}.values())
        return Occurrence(place, nodes, (), evidence, since, fix)
    facts = [
        first.label,
        f"serial {first.serial}" if first.serial not in first.label else "",
        f"to {first.switch} port {first.switch_port}".removesuffix(" port ") if first.switch else "",
        "drained" if drain_of(node) else "",
    ]
    return Occurrence("", [node], list(filter(None, facts)), evidence, since, fix)


def _unknowns(nodes: Iterable[Node]) -> Iterator[Problem]:
    cases = defaultdict(list)
    for node in nodes:
        if not node.current:
            title = UNLISTED if node.unlisted_at else REFUSED if node.is_refused else SILENT
            last = dict.fromkeys(each.finding.cause for each in node.report.findings) if node.report else {}
            facts = [f"last reported {', '.join(last)}"] if last else []
            cases[title].append(
                Occurrence("", [node], facts, node.why_silent, node.heard, UNKNOWNS[title][1])
            )
        elif node.current.is_blind and not own_causes(node):
            cases[BLIND].append(
                Occurrence("", [node], (), "; ".join(node.current.caveats), None, UNKNOWNS[BLIND][1])
            )
    return (Problem(Level.UNKNOWN, title, "node", each, UNKNOWNS[title][0]) for title, each in cases.items())
