"""The cluster's page: its verdict, its search, and its sections, from one round of the poller."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import urlencode

from ringwatch.fleet.poll import Fleet, Node
from ringwatch.model.findings import Level, Severity
from ringwatch.model.jobs import JobState
from ringwatch.model.snapshot import Snapshot
from ringwatch.model.text import counted, first_few, natural_key
from ringwatch.views import leaf_map, page, timeline
from ringwatch.views.leaf_map import worst_few
from ringwatch.views.problems import (
    NOT_OF_A_NODE,
    Problem,
    drain_of,
    findings_of,
    own_causes,
    problems_of,
    silence_of,
)
from ringwatch.views.rows import JOB_LEVELS, SILENT, RowStatus, peer_status, rank, worst
from ringwatch.views.summary import Headline
from ringwatch.views.templating import Pages

PAGES = Pages(["templates", "templates/cluster"], ["page.css", "cluster.css"], in_cluster_page=True)
MAX_QUERY, MAX_WORDS = 200, 8
MAX_NODES, MAX_FOUND_NODES, MAX_JOBS, MAX_OUT, MAX_MOMENTS = 128, 1024, 24, 24, 16
CAVEATS_SHOWN = 3
PAGES_KEPT = 16

# A node is in one of these states. The search takes the words too.
CRITICAL, WARNING = RowStatus(Level.CRITICAL, "critical"), RowStatus(Level.WARNING, "warning")
BLIND = RowStatus(Level.UNKNOWN, "unknown")
AFFECTED, OUT = RowStatus(Level.WARNING, "affected"), RowStatus(Level.INFO, "out")
HEALTHY = RowStatus(Level.OK, "ok")
STATES = {
    CRITICAL: "critical",
    AFFECTED: "hit by a shared fault",
    WARNING: "with a warning",
    SILENT: "silent",
    BLIND: "cannot tell",
    OUT: "out of service",
    HEALTHY: "with no fault found",
}


class Job(NamedTuple):
    name: str
    status: RowStatus
    size: int
    nodes: Sequence[Node]
    faults: Sequence[str]  # what is wrong on its nodes


def _state(node: Node, now: float) -> RowStatus:
    """Return the node's own state. A switch's fault or a job's stall does not count against it."""
    if silence_of(node, now) or drain_of(node):
        return OUT
    if not (report := node.current):
        return SILENT
    found = [each for each in report.findings if each.finding.cause not in NOT_OF_A_NODE]
    critical = [each for each in found if each.finding.severity is Severity.CRITICAL]
    if critical:
        return AFFECTED if all(each.is_shared for each in critical) else CRITICAL
    if any(each.finding.severity is Severity.WARNING for each in found):
        return WARNING
    return BLIND if report.is_blind else HEALTHY


class ClusterView:
    """One round, arranged for people. The server makes one for each round, and renders pages from it."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet, self.time = fleet, fleet.time
        nodes = sorted(fleet.nodes, key=lambda node: natural_key(node.name))
        names = Counter(node.name for node in nodes)
        self._keys = {
            each.member.name: each.name if names[each.name] == 1 else each.member.name for each in nodes
        }
        self.nodes = {self.key(node): node for node in nodes}
        self.states = {key: _state(node, self.time) for key, node in self.nodes.items()}
        self._problems = problems_of(nodes, self.time)
        self._tiles = leaf_map.tiles_by_rail(self.nodes.items())
        self._jobs = sorted(self._joined_jobs(), key=_most_troubled_first)
        self._events = timeline.recent_events(nodes, self.time)
        self.render = functools.lru_cache(PAGES_KEPT)(self._render)

    def key(self, node: Node) -> str:
        """Return the node's name, or its member's if another has the same."""
        return self._keys[node.member.name]

    def find(self, name: str) -> Node | None:
        return self.nodes.get(name) or self.nodes.get(self._keys.get(name, ""))

    def verdict(self) -> Headline:
        levels = Counter(each.level for each in self._problems)
        states = Counter(self.states.values())
        parts = [
            (levels[Level.CRITICAL], counted(levels[Level.CRITICAL], "critical problem")),
            (states[SILENT], counted(states[SILENT], "silent node")),
            (levels[Level.WARNING], counted(levels[Level.WARNING], "warning")),
        ]
        caveats = tuple(self._caveats())
        if said := [words for count, words in parts if count]:
            return Headline(worst(levels), ", ".join(said), caveats)
        if states[BLIND]:
            return Headline(Level.UNKNOWN, f"Cannot tell for {counted(states[BLIND], 'node')}", caveats)
        if out := states[OUT]:
            return Headline(Level.INFO, f"No new fault, {counted(out, 'node')} out of service", caveats)
        return Headline(Level.OK, "No fault found", caveats)

    def _caveats(self) -> Iterator[str]:
        """Yield what goes untested on nodes that count as healthy."""
        reports = (self.nodes[key].current for key, state in self.states.items() if state == HEALTHY)
        gaps = Counter(gap for report in reports if report for gap in report.caveats)
        yield from (f"{gap} on {counted(count, 'node')}" for gap, count in gaps.most_common(CAVEATS_SHOWN))
        untested = {tile.switch for each in self._tiles.values() for tile in each if tile.is_untested}
        if named := len(untested - {""}):
            yield f"the uplinks of {named:,} {'leaf' if named == 1 else 'leaves'} are not tested one by one"
        if "" in untested:
            yield "uplinks are not tested where the leaf is not known"

    def _joined_jobs(self) -> Iterator[Job]:
        reports = defaultdict(list)
        for key, node in self.nodes.items():
            for job in node.activity.jobs if node.activity else ():
                # Jobs on single nodes can have the same name, such as a launcher's loopback address.
                reports[job.name, key if job.nodes == 1 else ""].append((node, job))
        for (name, _), found in reports.items():
            current = [job for node, job in found if node.current and not node.why_no_activity]
            status = RowStatus(Level.UNKNOWN, JobState.UNKNOWN, "none of its nodes answers")
            if current:
                job = min(current, key=lambda each: rank(JOB_LEVELS[each.state]))
                status = RowStatus(JOB_LEVELS[job.state], job.state, job.detail)
            nodes = [node for node, _ in found]
            size = max(len(nodes), *(job.nodes for _, job in found))
            yield Job(name, status, size, nodes, list(_faults_on(nodes)))

    @functools.cached_property
    def _terms(self) -> dict[str, str]:
        """Each node's search terms, between line breaks."""
        terms = {}
        for key, node in self.nodes.items():
            words = [node.name, node.member.name, self.states[key].text]
            words += [each.finding.cause for each in findings_of(node)]
            words += [job.name for job in node.activity.jobs] if node.activity else []
            words += ["silenced"] * bool(silence_of(node, self.time)) + ["drained"] * bool(drain_of(node))
            if report := node.report:
                words += [report.slurm_name, report.group, *report.serials]
                words += [port.switch for port in report.ports]
                words += [each.finding.device for each in findings_of(node)]
            terms[key] = "\n".join(["", *words, ""]).casefold()
        return terms

    def search(self, query: str) -> set[str]:
        """Return the nodes that match every word. A whole term wins, so `leaf1` does not find `leaf10`."""
        found = set(self.nodes)
        for word in self._words(query):
            whole = {key for key, terms in self._terms.items() if f"\n{word}\n" in terms}
            found &= whole or {key for key, terms in self._terms.items() if word in terms}
        return found

    def _words(self, query: str) -> list[str]:
        """Split the query, unless it is one term with spaces in it, as a switch's name can be."""
        whole = query.casefold()
        is_term = " " in whole and any(f"\n{whole}\n" in terms for terms in self._terms.values())
        return [whole] if is_term else whole.split()[:MAX_WORDS]

    def _problems_on(self, found: set[str], words: Sequence[str]) -> list[Problem]:
        """Narrow the problems to those nodes, and to the causes that the words name, if any."""
        named = [each for each in self._problems if any(word in each.title.casefold() for word in words)]
        narrowed = []
        for problem in named or self._problems:
            cases = [case for case in problem.cases if any(self.key(node) in found for node in case.nodes)]
            narrowed += [problem._replace(cases=cases)] if cases else []
        return narrowed

    def _render(self, query: str) -> bytes:
        found, words = self.search(query), self._words(query)
        keys = [key for key in self.nodes if key in found]
        nodes = [self.nodes[key] for key in keys]
        events = self._events
        if query:  # a cause that has ended, or a part that has been removed, is only in the history
            events = [
                (node, event)
                for node, event in events
                if self.key(node) in found
                or all(word in f"{event.cause} {event.serial}".casefold() for word in words)
            ]
        leaves = {tile.switch.casefold() for each in self._tiles.values() for tile in each}
        leaf = query.casefold() if query.casefold() in leaves else ""
        rails = leaf_map.rails_of(self._tiles, found if query else None, leaf)
        counts = Counter(self.states.values())
        out = [node for node in nodes if silence_of(node, self.time) or drain_of(node)]
        some_jobs = [job for job in self._jobs if any(self.key(node) in found for node in job.nodes)]
        return PAGES.render(
            "cluster.html",
            view=self,
            query=query,
            verdict=self.verdict(),
            counts=[(state, title, counts[state]) for state, title in STATES.items() if counts[state]],
            problems=self._problems_on(found, words) if query else self._problems,
            out=[
                (node, silence_of(node, self.time), drain_of(node), own_causes(node))
                for node in out[:MAX_OUT]
            ],
            out_count=len(out),
            rails=leaf_map.shown_rails(rails),
            rail_count=len(rails),
            jobs=some_jobs[:MAX_JOBS],
            job_count=len(some_jobs),
            left_out=Counter(node.why_no_activity for node in nodes if node.current and node.why_no_activity),
            moments=timeline.moments(events, MAX_MOMENTS),
            bars=timeline.bars(events, self.time),
            keys=worst_few(keys, MAX_FOUND_NODES if query else MAX_NODES, lambda key: self.states[key].level),
            found=len(keys),
            leaf_map=leaf_map,
            jobs_on=_jobs_on,
            node_url=node_url,
            search_url=search_url,
            BARS=timeline.BARS,
        )

    def node_page(self, node: Node, snapshot: Snapshot) -> bytes:
        """Render a node's own page, with links that stay on this server."""
        peers = {each.member.name: each for each in self.nodes.values() if each is not node}
        links = []
        for member in page.recent_partners(snapshot, [each.member for each in peers.values()]):
            peer = peers[member.name]
            found = (each.finding for each in findings_of(peer))
            status = peer_status([each.cause for each in found if each.severity is Severity.CRITICAL])
            url = node_url(self.key(peer))
            links.append(page.PeerLink(member.name, peer.name, url, status if peer.current else SILENT))
        return page.status_page(PAGES, snapshot, links, len(peers))


def node_url(key: str) -> str:
    return "node?" + urlencode({"name": key}, errors="replace")


def search_url(query: str) -> str:
    return "?" + urlencode({"q": query}, errors="replace")


def _most_troubled_first(job: Job) -> tuple[int, bool, int, list[str]]:
    level = job.status.level if job.status.level in (Level.WARNING, Level.UNKNOWN) else Level.OK
    return rank(level), not job.faults, -job.size, natural_key(job.name)


def _faults_on(nodes: Iterable[Node]) -> Iterator[str]:
    names = defaultdict(list)
    for node in nodes:
        for cause in own_causes(node) if node.current else ["no answer"]:
            names[cause].append(node.name)
    for cause, each in names.items():
        yield f"{cause} on {each[0] if len(each) == 1 else counted(len(each), 'node')}"


def _jobs_on(nodes: Iterable[Node]) -> str:
    names = {job.name for node in nodes if node.activity for job in node.activity.jobs}
    return first_few(sorted(names, key=natural_key), CAVEATS_SHOWN)
