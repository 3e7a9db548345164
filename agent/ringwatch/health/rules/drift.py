"""The rules that compare the node with its peers. A value from `expect` takes the place of the peers'."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from ringwatch.health.rule import Facts, Findings, RuleHistory, Undecided, rule
from ringwatch.model.catalogue import drift as causes
from ringwatch.model.findings import Cause, Component, Finding, Severity, place_of
from ringwatch.model.gpu import Gpu
from ringwatch.model.network import BYTES_PER_GIGABIT
from ringwatch.model.node import NodeConfig, RailConfig
from ringwatch.model.text import first_few, rail_and_device, rail_name

T = TypeVar("T")

# This node has a vote too, so two against two blames nobody. The margin allows for chance in the sample.
MAJORITY = 0.6


class _Baseline(NamedTuple, Generic[T]):
    value: T
    source: str  # as in "but 3 of 4 like peers have"


def _baseline(values: Iterable[T | None], expected: T | None = None) -> _Baseline[T] | None:
    """Return the expected value, or else that of most peers. A peer without a value has no vote."""
    if expected is not None:
        return _Baseline(expected, "`expect` says")
    votes = Counter(value for value in values if value is not None and value != "")
    for value, count in votes.most_common(1):
        if count >= MAJORITY * (votes.total() + 1):
            return _Baseline(value, f"{count} of {votes.total()} like peers have")
    return None


def _same_model(facts: Facts) -> list[NodeConfig]:
    mine = facts.config
    return [
        peer
        for peer in facts.peers.values()
        if (peer.product, peer.gpu_model) == (mine.product, mine.gpu_model)
    ]


def same_kind(facts: Facts) -> list[NodeConfig]:
    """Select peers of the same model and size: some clouds give one product name to every size."""
    mine = facts.config.gpus or 0
    return [peer for peer in _same_model(facts) if not _is_smaller_machine(*sorted((mine, peer.gpus or 0)))]


def _is_smaller_machine(gpus: int, usual: int) -> bool:
    return 0 < gpus <= usual / 2


def _on_rail(peers: Iterable[NodeConfig], rail: str) -> list[RailConfig]:
    return [peer.rails[rail] for peer in peers if peer.rails and rail in peer.rails]


def _place_of(facts: Facts, rail: str) -> tuple[str, int | None]:
    """Return the device and the port that this node has on the rail."""
    return next(((each.device, each.port) for each in facts.rails if each.name == rail), ("", None))


@rule(causes.GPU_COUNT_DIFFERS)
def gpu_count_differs(facts: Facts, _history: RuleHistory) -> Findings:
    """Report fewer GPUs than the peers have, which finds a GPU that was never there in this boot."""
    if facts.expect.gpus is not None:
        return  # fewer than that is `gpu_lost`
    gpus = facts.config.gpus
    elsewhere = len(facts.readings.gpu.passed_through) if facts.readings.gpu else 0
    if gpus is None or not facts.peers:
        yield Undecided()
        return
    usual = _baseline(peer.gpus for peer in _same_model(facts))
    if usual and 0 < gpus < usual.value - elsewhere:
        yield causes.GPU_COUNT_DIFFERS.found(
            f"this node has {gpus} {facts.config.gpu_model}, but {usual.source} {usual.value}",
            severity=Severity.INFO if _is_smaller_machine(gpus, usual.value) else None,
        )


def _gpus(facts: Facts) -> list[Gpu]:
    """Return the GPUs of the node's commonest model, which leaves out a GPU for a display."""
    return [gpu for gpu in facts.readings.gpus if gpu.model == facts.config.gpu_model]


def _of_gpus(cause: Cause, gpus: Sequence[Gpu], evidence: str) -> Finding:
    """Make one finding for GPUs that differ in the same way, so that a whole board gives one alert."""
    if len(gpus) == 1:
        return cause.found(f"on GPU {gpus[0].index}, {evidence}", gpus[0].uuid, component=Component.GPU)
    numbers = ", ".join(str(gpu.index) for gpu in gpus)
    return cause.found(f"on GPUs {numbers}, {evidence}", component=Component.GPU)


def _grouped(gpus: Iterable[Gpu], key: Callable[[Gpu], T]) -> ItemsView[T, list[Gpu]]:
    groups = defaultdict(list)
    for gpu in gpus:
        groups[key(gpu)].append(gpu)
    return groups.items()


POWER_TOLERANCE = 0.98  # a BMC may round the limit


@rule(causes.POWER_LIMIT_DIFFERS)
def power_limit_differs(facts: Facts, _history: RuleHistory) -> Findings:
    if facts.readings.gpu is None or not (facts.peers or facts.expect.power_limit):
        yield Undecided()
    else:
        yield from low_power_limits(facts, rated=False)


def low_power_limits(facts: Facts, *, rated: bool) -> Iterator[Finding]:
    """Report power limits that are lower than `expect` says, or else than the peers' limits.

    With `rated`, also compare with the GPU's default. Only `accept` does: some sites cap all GPUs on purpose.
    """
    usual = _baseline((peer.power_limit_watts for peer in same_kind(facts)), facts.expect.power_limit)
    limits = _grouped(_gpus(facts), lambda gpu: (gpu.power_limit_watts, gpu.default_power_limit_watts))
    for (limit, default), gpus in limits:
        by_design = default if rated and not facts.expect.power_limit else None
        if limit and (missed := _missed(limit / POWER_TOLERANCE, usual, by_design, "the default is")):
            evidence = f"the power limit is {limit:.0f} W, but {missed} W"
            yield _of_gpus(causes.POWER_LIMIT_DIFFERS, gpus, evidence)


def _missed(own: float, usual: _Baseline[Any] | None, rated: float | None, rated_source: str) -> str:
    """Describe the baseline, or else the rated figure, that `own` is below. It is "" if there is none."""
    if usual and own < usual.value:
        return f"{usual.source} {usual.value:g}"
    return f"{rated_source} {rated:g}" if rated and own < rated else ""


@rule(causes.GPU_LINKS_DIFFER)
def gpu_links_differ(facts: Facts, _history: RuleHistory) -> Findings:
    if facts.config.gpus is None or not facts.peers:
        yield Undecided()
        return
    peers, expect = same_kind(facts), facts.expect
    # Where `expect` has a value, `gpu_pcie_degraded` and `nvlink_down` hold each GPU to it.
    for field, what, expected in (
        ("pcie_generation", "PCIe generation", None),
        ("pcie_width", "PCIe width", expect.pcie_width),
        ("nvlinks", "number of NVLinks", expect.nvlinks),
    ):
        own, usual = getattr(facts.config, field), _baseline(getattr(peer, field) for peer in peers)
        if own and usual and own < usual.value and expected is None:
            yield causes.GPU_LINKS_DIFFER.found(
                f"the GPUs' {what} is {own}, but {usual.source} {usual.value}"
            )


@rule(causes.LINK_RATE_DIFFERS)
def link_rate_differs(facts: Facts, _history: RuleHistory) -> Findings:
    if facts.config.rails is None or not (facts.peers or facts.expect.link_rate):
        yield Undecided()
    else:
        yield from low_link_rates(facts, rated=False)


def low_link_rates(facts: Facts, *, rated: bool) -> Iterator[Finding]:
    """Report links that are slower than `expect` says, or else than the peers' links.

    With `rated`, also compare with the card's rating. Only `accept` does: some sites cap links on purpose.
    """
    peers, expected = same_kind(facts), expected_link_rates(facts)
    ratings = {place_of(each.device, each.port): each.rated_bytes_per_second for each in facts.readings.ports}
    for rail, own in (facts.config.rails or {}).items():
        device, port = _place_of(facts, rail)
        alike = (each.gigabits for each in _on_rail(peers, rail) if each.model == own.model)
        by_design = (ratings.get(place_of(device, port)) or 0) if rated and rail not in expected else 0
        usual, rating = _baseline(alike, expected.get(rail)), by_design / BYTES_PER_GIGABIT
        if own.gigabits and (missed := _missed(own.gigabits, usual, rating, "its card is rated for")):
            evidence = f"{rail_and_device(rail, device)} runs at {own.gigabits:g} Gb/s, but {missed} Gb/s"
            component = None if port else Component.NETDEV
            yield causes.LINK_RATE_DIFFERS.found(evidence, device, port=port, component=component)


def expected_link_rates(facts: Facts) -> dict[str, float]:
    """Apply `expect` to the rails with the commonest model of card. Storage cards are slower by design."""
    rails, expected = facts.config.rails, facts.expect.link_rate
    if not rails or not expected:
        return {}
    counts = Counter(each.model for each in rails.values())
    model = max(rails.values(), key=lambda each: (counts[each.model], each.gigabits or 0)).model
    return {rail: expected for rail, each in rails.items() if each.model == model}


@rule(causes.RAIL_DIFFERS)
def rail_differs(facts: Facts, _history: RuleHistory) -> Findings:
    mine, expected = facts.config.rails, facts.expect.rails
    if mine is None or (expected is None and not facts.peers) or _is_a_rail_training(facts):
        yield Undecided()
        return
    peers = [peer for peer in same_kind(facts) if peer.rails is not None]
    usual = _baseline((len(_working(peer.rails or {})) for peer in peers), expected)
    # Compare counts first: rails that are named after a leaf's subnets differ between healthy nodes.
    up = _count_working(facts, mine)
    if usual and up < usual.value:
        summary = f"{up} of this node's rails are up, but {usual.source} {usual.value}"
        named = list(_missing(facts, mine, peers))
        yield from named if len(named) == usual.value - up else [causes.RAIL_DIFFERS.found(summary)]


SPLIT, SPLIT_CLEARS = 0.5, 0.25  # shares of the nodes, this one included, that raise and clear the finding
RAILS_SHOWN = 2


@rule(causes.RAIL_SPLIT)
def rail_split(facts: Facts, history: RuleHistory) -> Findings:
    mine = facts.config.rails
    if mine is None or not facts.peers:
        yield Undecided()
        return
    peers = [peer.rails for peer in same_kind(facts) if peer.rails]
    # The lower threshold keeps chance in the sample from making the finding come and go.
    threshold = (len(peers) + 1) * (SPLIT_CLEARS if history.previous else SPLIT)
    evidence = []
    for rail, own in mine.items():
        apart = list(filter(None, (_difference(rail, mine, theirs) for theirs in peers)))
        if own.up and not own.extra and len(apart) >= threshold:
            device, _ = _place_of(facts, rail)
            where = rail_and_device(rail, device)
            evidence.append(f"on {where}, {len(apart)} of {len(peers)} like peers {statistics.mode(apart)}")
    if evidence:
        yield causes.RAIL_SPLIT.found(first_few(evidence, RAILS_SHOWN, sentences=True))


@rule(causes.QOS_DIFFERS)
def qos_differs(facts: Facts, _history: RuleHistory) -> Findings:
    if facts.config.rails is None or not facts.peers:
        yield Undecided()
        return
    peers = same_kind(facts)
    for rail, own in facts.config.rails.items():
        usual = _baseline(each.qos for each in _on_rail(peers, rail))
        if usual and own.qos not in ("", usual.value):
            evidence = f"{rail_name(rail)} has {own.qos}, but {usual.source} {usual.value}"
            device, port = _place_of(facts, rail)
            yield causes.QOS_DIFFERS.found(evidence, device, port=port)


@rule(causes.MTU_DIFFERS)
def mtu_differs(facts: Facts, _history: RuleHistory) -> Findings:
    mine, expected = facts.config.rails, facts.expect.mtu
    if mine is None or (expected is None and not facts.peers):
        yield Undecided()
        return
    peers = same_kind(facts)
    management = {rail.name for rail in facts.rails if rail.matched_by == "management" and len(mine) > 1}
    for rail, own in mine.items():
        usual = _baseline(
            (each.mtu for each in _on_rail(peers, rail)), None if rail in management else expected
        )
        if usual and own.mtu not in (None, usual.value):
            evidence = f"the MTU on {rail_name(rail)} is {own.mtu}, but {usual.source} {usual.value}"
            device, port = _place_of(facts, rail)
            yield causes.MTU_DIFFERS.found(evidence, device, port=port)


def _difference(rail: str, mine: Mapping[str, RailConfig], theirs: Mapping[str, RailConfig]) -> str:
    """Say why a peer cannot share a ring on the rail. Return "" if it can, or if it only lacks a card."""
    own = mine[rail]
    if same := theirs.get(rail):
        there, here = (each.fabric or "the default network" for each in (same, own))
        return f"have ({there}) where this node has ({here})" if same.up and there != here else ""
    is_routed = own.subnet and not own.by_subnet
    if is_routed and any(each.by_subnet and each.position == own.position for each in theirs.values()):
        return ""  # the peer takes this node's name for the rail once the two have met
    others = sorted(_working(theirs) - mine.keys())
    return f"have {first_few(others, RAILS_SHOWN)} instead" if others else ""


def _is_a_rail_training(facts: Facts) -> bool:
    training = {(port.device, port.port) for port in facts.readings.ports if port.training}
    return any((rail.device, rail.port) in training for rail in facts.rails)


def _working(rails: Mapping[str, RailConfig]) -> set[str]:
    """Return the rails that are not known to be down. A card that a pod has taken counts as working."""
    return {name for name, rail in rails.items() if rail.up is not False and not rail.extra}


def _count_working(facts: Facts, mine: Mapping[str, RailConfig]) -> int:
    """Count the working rails, and the cards that pods took before this agent could see them."""
    railed = {rail.pci_address for rail in mine.values()}
    elsewhere = facts.readings.pci.cards_in_pods if facts.readings.pci else frozenset()
    return len(_working(mine)) + len(elsewhere - railed)


def _missing(facts: Facts, mine: Mapping[str, RailConfig], peers: Sequence[NodeConfig]) -> Iterator[Finding]:
    """Name the rails that most peers have up and this node has not."""
    usual = {
        rail: found.source
        for rail in sorted({rail for peer in peers for rail in peer.rails or ()})
        if (found := _baseline(rail in _working(peer.rails or {}) for peer in peers)) and found.value
    }
    addresses = {
        rail: place.value
        for rail in usual
        if (place := _baseline(each.pci_address for each in _on_rail(peers, rail)))
    }
    by_name = usual.keys() - _working(mine)
    # Rails that are named by rank shift when a card is missing. The PCI address then shows which it was.
    here = {mine[rail].pci_address for rail in _working(mine)}
    by_address = {rail for rail, address in addresses.items() if address not in here}
    for rail in sorted(by_address if len(by_address) == len(by_name) else by_name):
        address = addresses.get(rail, "")
        at_address = (nic.device for nic in facts.nics if address and nic.pci_address == address and nic.port)
        rails_device, rails_port = _place_of(facts, rail)
        device = next(at_address, "") or (rails_device if rail in by_name else "")
        ports = [nic.port for nic in facts.nics if nic.device == device]
        port = rails_port or (ports[0] if len(ports) == 1 else None)
        state = f"{device} is not up here" if device else "it is missing here"
        is_rdma = any(each.model for each in _on_rail(peers, rail))
        yield causes.RAIL_DIFFERS.found(
            f"{usual[rail]} {rail_name(rail)} up{f', at PCI {address}' if address else ''}, but {state}",
            device,
            port=port,
            component=None if is_rdma else Component.NETDEV,
        )


@rule(causes.VERSION_DIFFERS)
def version_differs(facts: Facts, _history: RuleHistory) -> Findings:
    mine, expect, peers = facts.config, facts.expect, same_kind(facts)
    yield from _compare("the GPU driver", mine.driver, (peer.driver for peer in peers), expect.driver)
    yield from _compare("NCCL", mine.nccl, (peer.nccl for peer in peers), expect.nccl)
    usual = _baseline((peer.vbios.upper() for peer in peers), expect.vbios and expect.vbios.upper())
    for vbios, gpus in _grouped(_gpus(facts), lambda gpu: gpu.vbios_version.upper()):
        if vbios and usual and not _is_version(vbios, usual.value):
            evidence = f"the VBIOS is {vbios}, but {usual.source} {usual.value}"
            yield _of_gpus(causes.VERSION_DIFFERS, gpus, evidence)
    for rail, own in (mine.rails or {}).items():
        theirs = (each.firmware for each in _on_rail(peers, rail) if each.model == own.model)
        device, _ = _place_of(facts, rail)
        yield from _compare("the firmware", own.firmware, theirs, expect.firmware, device)
    if mine.gpus is None:
        yield from map(Undecided, ("", *(part.device for part in facts.parts_of(Component.GPU))))
    if mine.rails is None or not any(
        (facts.peers, expect.driver, expect.nccl, expect.firmware, expect.vbios)
    ):
        yield Undecided()


def _is_version(own: str, wanted: str) -> bool:
    """Whether `own` is the wanted version, or a release of it: 580.65.06 matches 580."""
    return f"{own}.".startswith(f"{wanted}.")


def _compare(
    what: str, own: str, theirs: Iterable[str], expected: str | None, device: str = ""
) -> Iterator[Finding]:
    usual = _baseline(theirs, expected)
    if own and usual and not _is_version(own, usual.value):
        yield causes.VERSION_DIFFERS.found(
            f"{what} is {own}, but {usual.source} {usual.value}",
            device,
            component=Component.RDMA if device else None,
        )
