"""Renders a node's page from the templates in templates/, for the agent and for `ringwatch ui`."""

import heapq
import shlex
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ringwatch.model.catalogue.gpu import GPU_LOST
from ringwatch.model.findings import Level
from ringwatch.model.rings import Member
from ringwatch.model.snapshot import Snapshot
from ringwatch.model.text import counted, natural_key
from ringwatch.views.rows import GpuRow, RowStatus, rank
from ringwatch.views.summary import fitness_in_words, overview, silence_in_words
from ringwatch.views.templating import Pages
from ringwatch.views.units import ABSENT

MAX_LINKS = 48
PAGES = Pages(["templates"], ["page.css"])


class PeerLink(NamedTuple):
    member: str
    label: str
    url: str
    status: RowStatus | None


def status_page(pages: Pages, snapshot: Snapshot, links: Sequence[PeerLink], peer_count: int) -> bytes:
    view = overview(snapshot)
    return pages.render(
        "status.html",
        snapshot=snapshot,
        view=view,
        fitness=fitness_in_words(snapshot),
        silence=silence_in_words(snapshot.silence),
        gpu_names={gpu.uuid: f"GPU {gpu.number}" for gpu in view.gpus if gpu.uuid and gpu.number != ABSENT},
        gpu_summary=_gpu_summary(view.gpus, snapshot),
        bundle_command=f"ringwatch bundle --agent {shlex.quote(snapshot.member)}",
        links=sorted(links, key=_trouble_first),
        peer_count=peer_count,
    )


def _trouble_first(link: PeerLink) -> tuple[int, bool, list[str]]:
    level = link.status.level if link.status else Level.OK
    return rank(level), link.label == link.member, natural_key(link.label)


def _gpu_summary(gpus: Sequence[GpuRow], snapshot: Snapshot) -> str:
    models = Counter(gpu.model for gpu in gpus)
    facts = [f"{count} \N{MULTIPLICATION SIGN} {model}" for model, count in models.items() if model != ABSENT]
    if models[ABSENT]:
        facts = [counted(len(gpus), "GPU") + (f" ({', '.join(facts)})" if facts else "")]
    named = {each.device for each in snapshot.findings if each.cause == GPU_LOST.name}
    if lost := sum(gpu.is_lost or bool(gpu.uuid and gpu.uuid in named) for gpu in gpus):
        facts.append(f"{lost} of them lost")
    driver = snapshot.known_gpus.driver_version
    return ", ".join([*facts, f"driver {driver}"] if driver else facts)


def recent_partners(snapshot: Snapshot, peers: Collection[Member]) -> list[Member]:
    """Choose the peers to link to: the members of the latest rings, including those that were left out."""
    probes = sorted((probe for lane in snapshot.lanes for probe in lane.history), key=lambda each: each.time)
    last_ring = {member: each.time for each in probes for member in (*each.ring.nodes, *each.ring.left_out)}
    return heapq.nsmallest(MAX_LINKS, peers, key=lambda peer: (-last_ring.get(peer.name, 0), peer.name))
