"""The node's one verdict, and how it tells its own findings from those that others share."""

import pytest

from ringwatch.health.fitness import LEAF_FIX, FitnessKeeper, with_leaf_fixes
from ringwatch.model.catalogue import CATALOGUE
from ringwatch.model.faults import LeafState
from ringwatch.model.node import NodeConfig, RailConfig
from ringwatch.model.rings import Profile
from ringwatch.model.snapshot import CollectorStatus, RailStatus
from ringwatch.model.state import Hold
from tests.labs.snapshots import lane, snapshot

XID = CATALOGUE["xid_fatal"].found("Xid 79", "GPU-1")
PORT_DOWN = CATALOGUE["ib_port_down"].found("it is down", "mlx5_0", port=1)
RAILS = tuple(RailStatus(name=f"r{port}", matched_by="", device="mlx5_0", port=port) for port in (1, 2))


def peer(*critical, failing=(), gpus=8):
    rails = {rail.name: rail.name in failing for rail in RAILS}
    return Profile(node="", version="", critical=critical, failing=rails, config=NodeConfig(gpus=gpus))


FINE, HOT, DARK = peer(), peer("xid_fatal"), peer("ib_port_down", failing=["r1"])


def node(*findings, **changes):
    return snapshot(**{"findings": findings, "rails": RAILS, "lanes": (lane(has_passed=True),)} | changes)


def keeper_among(sample=(), neighbours=()):
    async def ask_sample():
        return sample

    async def ask_neighbours(_rail):
        return neighbours

    return FitnessKeeper(ask_sample, ask_neighbours, 60, lambda: None)


async def verdict(seen, peers_met=(), **others):
    keeper = keeper_among(**others)
    keeper.judge(seen, peers_met)
    return await keeper.ask_now()


@pytest.mark.parametrize(
    ("finding", "sample", "neighbours", "fit"),
    [
        (XID, [], [], False),
        (XID, [None, None], [], False),
        (XID, [HOT, FINE], [], False),
        (XID, [HOT, HOT, FINE, None], [], None),
        (XID, [HOT, peer(gpus=0), peer(gpus=0)], [], None),
        (PORT_DOWN, [FINE] * 9, [DARK, FINE, FINE, FINE], False),
        (PORT_DOWN, [FINE] * 9, [DARK, DARK, FINE, FINE], None),
        (PORT_DOWN, [FINE] * 9, [DARK], None),
        (PORT_DOWN, [DARK] * 9, [FINE] * 4, None),
        (PORT_DOWN, [peer("ib_port_down", failing=["r2"])] * 9, [peer(failing=["r2"])] * 4, False),
        (CATALOGUE["domain_fault"].found("", "mlx5_0"), [FINE] * 9, [FINE] * 4, None),
    ],
    ids=[
        "no peers",
        "silent peers",
        "half of the peers",
        "most peers",
        "all peers that have GPUs",
        "one neighbour",
        "half of the neighbours",
        "the leaf's only other node",
        "the whole rail",
        "the same cause on another rail",
        "a leaf's fault",
    ],
)
async def test_a_critical_finding_makes_it_unfit_unless_others_share_it(finding, sample, neighbours, fit):
    found = await verdict(node(finding), sample=sample, neighbours=neighbours)
    assert (found.fit, found.own, found.shared) == (fit, *[((), (finding,)), ((finding,), ())][fit is False])


@pytest.mark.parametrize(
    ("leaf", "neighbours", "fit"),
    [
        (LeafState.FAILED, [FINE] * 4, None),
        (LeafState.DOUBTED, [None] * 4, None),
        (LeafState.CHECKING, [FINE] * 4, None),
        (LeafState.WORKS, [DARK, DARK, FINE], False),
    ],
)
async def test_the_rings_word_on_the_leaf_decides_whose_a_port_that_is_down_is(leaf, neighbours, fit):
    keeper = keeper_among([FINE] * 9, neighbours)
    keeper.judge(node(PORT_DOWN), (), {"r1": leaf})
    assert (await keeper.ask_now()).fit is fit


@pytest.mark.parametrize(
    ("leaves", "fix"),
    [({"r1": LeafState.FAILED}, LEAF_FIX), ({"r1": LeafState.WORKS, "r2": LeafState.FAILED}, PORT_DOWN.fix)],
    ids=["its own leaf", "another leaf"],
)
def test_a_port_on_a_failed_leaf_does_not_ask_for_a_drain(leaves, fix):
    advised = with_leaf_fixes(node(XID, PORT_DOWN), leaves)
    assert [each.fix for each in advised.findings] == [XID.fix, fix]


async def test_a_node_stops_being_unfit_as_soon_as_its_leaf_follows():
    keeper = keeper_among([FINE] * 9, [FINE] * 4)
    keeper.judge(node(PORT_DOWN), (), {"r1": LeafState.WORKS})
    assert (await keeper.ask_now()).fit is False
    assert keeper.judge(node(PORT_DOWN), (), {"r1": LeafState.FAILED}).shared == (PORT_DOWN,)


async def test_a_shared_finding_does_not_excuse_one_of_its_own():
    assert (await verdict(node(XID, PORT_DOWN), sample=[HOT] * 3, neighbours=[FINE])).own == (PORT_DOWN,)


@pytest.mark.parametrize("cause", ["port_errors", "path_fault", "version_differs", "state_not_saved"])
async def test_a_warning_leaves_it_fit(cause):
    assert (await verdict(node(CATALOGUE[cause].found("")))).fit is True


@pytest.mark.parametrize(
    "seen",
    [
        node(collectors=(CollectorStatus(name="gpu", success=False),)),
        node(holds={"upgrade": Hold(until=1)}),
        node(awaited=("mlx5_0",)),
        node(lanes=(lane(has_passed=False),)),
        *(
            node(CATALOGUE[cause].found(""))
            for cause in ("rail_never_passed", "rail_split", "token_mismatch")
        ),
    ],
)
async def test_what_could_hide_a_fault_leaves_it_unknown(seen):
    found = await verdict(seen)
    assert (found.fit, len(found.doubts)) == (None, 1)


@pytest.mark.parametrize(("theirs", "fit"), [("0", None), ("another", True)])
async def test_a_rail_that_has_never_passed_counts_only_if_peers_have_it(theirs, fit):
    peers = [NodeConfig(rails={theirs: RailConfig()})]
    assert (await verdict(node(lanes=(lane(has_passed=False),)), peers)).fit is fit


async def test_a_new_finding_is_neither_its_own_nor_shared_until_the_peers_have_answered():
    keeper = keeper_among([FINE])
    assert keeper.judge(node(XID), ()).fit is None
    await keeper.ask_now()
    assert keeper.judge(node(XID), ()).fit is False
    assert keeper.judge(node(), ()).fit is True
