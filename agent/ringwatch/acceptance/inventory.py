"""The parts that need no load: a node's inventory against its peers', and its cables."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.health.rule import Facts, Rule, RuleHistory
from ringwatch.health.rules import drift
from ringwatch.health.rules.cabling import MIN_CARDS
from ringwatch.model.acceptance import Measurement, Part, PartName, Quantity, Spread, graded
from ringwatch.model.catalogue import drift as causes
from ringwatch.model.findings import Finding, Severity
from ringwatch.model.network import BYTES_PER_GIGABIT
from ringwatch.model.node import NodeConfig, RailConfig
from ringwatch.model.text import counted, first_few

DEVICES_SHOWN = 4
RULES = (drift.gpu_count_differs, drift.rail_differs, drift.mtu_differs, drift.qos_differs)
# The agent reports these as `info`, since they are normal in an upgrade. A delivery must not have them.
STRICTER_RULES = (drift.version_differs, drift.gpu_links_differ)


def _of_rails(value: Callable[[RailConfig], object], unit: str = "") -> Callable[[NodeConfig], str]:
    def describe(config: NodeConfig) -> str:
        counts = Counter(filter(None, (value(each) for each in _counted_rails(config))))
        words = {f"{each:g}" if isinstance(each, float) else str(each): n for each, n in counts.items()}
        return ", ".join(f"{count} x {each}{unit}" for each, count in sorted(words.items()))

    return describe


def _counted_rails(config: NodeConfig) -> list[RailConfig]:
    return [each for each in (config.rails or {}).values() if each.up and not each.extra]


class _Attribute(NamedTuple):
    label: str
    expect: str  # the key of `expect` that can take the place of peers
    describe: Callable[[NodeConfig], object]  # gives something false if it is not known


ATTRIBUTES = (
    _Attribute("GPUs", "gpus", lambda each: each.gpus),
    _Attribute("VBIOS", "vbios", lambda each: each.vbios),
    _Attribute(
        "power limit", "power_limit", lambda each: each.power_limit_watts and f"{each.power_limit_watts} W"
    ),
    _Attribute(
        "PCIe",
        "pcie_width",
        lambda each: each.pcie_width and f"gen {each.pcie_generation} x{each.pcie_width}",
    ),
    _Attribute("NVLinks", "nvlinks", lambda each: each.nvlinks),
    _Attribute("driver", "driver", lambda each: each.driver),
    _Attribute("NCCL", "nccl", lambda each: each.nccl),
    _Attribute("rails", "rails", lambda each: len(_counted_rails(each))),
    _Attribute("link rates", "link_rate", _of_rails(lambda each: each.gigabits, " Gb/s")),
    _Attribute("firmware", "firmware", _of_rails(lambda each: each.firmware)),
    _Attribute("MTU", "mtu", _of_rails(lambda each: each.mtu)),
)


def kind_of(config: NodeConfig) -> str:
    return " with ".join(filter(None, [config.product, config.gpu_model]))


def described(config: NodeConfig) -> dict[str, str]:
    return {each.label: str(value) for each in ATTRIBUTES if (value := each.describe(config))}


def compare(facts: Facts, *, has_gpus: bool) -> Part:
    """Run the drift rules with the peers in `facts`, and hold the parts to their rated figures too."""
    peers = drift.same_kind(facts)
    found = _run(RULES, facts)
    found += [replace(each, severity=Severity.WARNING) for each in _run(STRICTER_RULES, facts)]
    found += [*drift.low_power_limits(facts, rated=True), *drift.low_link_rates(facts, rated=True)]
    gaps = ["its GPUs cannot be read"] if has_gpus and not facts.config.gpus else []
    gaps += ["its ports cannot be read"] if facts.config.rails is None else []
    summary = f"compared with {counted(len(peers), 'peer')} of its kind" if peers else ""
    gaps += _undecided(facts, peers)
    return graded(PartName.INVENTORY, summary, found, gaps, _measurements(facts.config, peers, found))


def _run(rules: Iterable[Rule], facts: Facts) -> list[Finding]:
    return [each for rule in rules for each in rule.check(facts, RuleHistory()) if isinstance(each, Finding)]


def _undecided(facts: Facts, peers: Sequence[NodeConfig]) -> Iterator[str]:
    """Yield what neither `expect` nor a majority settles. If two nodes disagree, neither is blamed."""
    mine, theirs, alone = described(facts.config), list(map(described, peers)), []
    for label, key, _ in ATTRIBUTES:
        own, votes = mine.get(label), Counter(each[label] for each in theirs if label in each)
        is_expected = getattr(facts.expect, key) is not None
        if own is None:
            if key in ("vbios", "power_limit", "link_rate", "firmware") and (is_expected or votes):
                yield f"its {label} cannot be read"
        elif not votes and not is_expected:
            alone.append(key)
        elif not is_expected:
            votes[own] += 1
            if max(votes.values()) < drift.MAJORITY * votes.total():
                other = next(each for each, _ in votes.most_common() if each != own)
                yield f"no majority settles the {label}: {own} here, and {other} on a peer"
    if alone:
        yield f"no peer of its kind, and nothing in `expect`, to compare with: {', '.join(alone)}"


def _measurements(
    config: NodeConfig, peers: Sequence[NodeConfig], found: Sequence[Finding]
) -> Iterator[Measurement]:
    def link_rates(node: NodeConfig) -> float:
        return sum(each.gigabits or 0 for each in _counted_rails(node)) * BYTES_PER_GIGABIT

    def power_limit(node: NodeConfig) -> float:
        return node.power_limit_watts or 0

    for quantity, value, cause in (
        (Quantity.LINK_RATES, link_rates, causes.LINK_RATE_DIFFERS),
        (Quantity.POWER_LIMIT, power_limit, causes.POWER_LIMIT_DIFFERS),
    ):
        if own := value(config):
            spread = Spread.of(filter(None, map(value, peers)))
            is_low = any(each.cause == cause.name for each in found)
            least = spread.median if spread and is_low and own < spread.median else None
            yield Measurement(quantity=quantity, values={"": own}, peers=spread, least=least)


def check_cabling(facts: Facts, symptoms: Iterable[Finding]) -> Part:
    """Report the agent's findings about the cables, and list the cables that it cannot check."""
    symptoms = list(symptoms)
    listed = {name for each in facts.cables for name in (each.nic.device, each.nic.netdev)}
    gaps = [each.evidence for each in symptoms if each.cause == causes.CABLING_FILE_DIFFERS.name]
    unseen, unsure = [], []
    for rail in facts.rails:
        if (facts.config.rails or {}).get(rail.name, RailConfig()).switch is None:
            unseen.append(rail.device)
        elif rail.device not in listed and facts.leaf_mates.get(rail.name, 0) < MIN_CARDS:
            unsure.append(rail.device)
    miscabled = [each for each in symptoms if each.cause == causes.MISCABLED.name]
    if unseen:
        gaps.append(
            f"no switch has named itself to {first_few(unseen, DEVICES_SHOWN)}, by LLDP or InfiniBand"
        )
    if unsure:
        gaps.append(
            f"no cabling file lists {first_few(unsure, DEVICES_SHOWN)}, and fewer than {MIN_CARDS} "
            "other nodes of the rail share the leaf"
        )
    checked = len(facts.rails) - len(unseen) - len(unsure)
    summary = f"checked {counted(checked, 'cable')}" if checked else ""
    return graded(PartName.CABLING, summary, miscabled, gaps if facts.rails else ["it has no rail"])
