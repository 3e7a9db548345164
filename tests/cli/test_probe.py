"""What `ringwatch probe` prints."""

import json

import pytest
from click.testing import CliRunner

from ringwatch.cli import probe
from ringwatch.model.catalogue.ring import LINK_DOWN, UNRESOLVED_FAULT
from ringwatch.model.findings import Severity
from ringwatch.model.protocol import Grade, LaneResult, NodeResult
from ringwatch.model.rings import Obstacle, SkipReason
from tests.labs.agent import Agent, ringwatch


def lane(rail, grade=Grade.PASSED, backend="rdma", **more):
    speed = 48.4e9 if grade is Grade.PASSED else None
    return LaneResult(
        backend=backend,
        rail=rail,
        device=f"nic-{rail}",
        grade=grade,
        bandwidth_bytes_per_second=speed,
        **more,
    )


def printed(capsys, nodes):
    probe.print_for_people(nodes, soak=False)
    return capsys.readouterr().out


def test_each_kind_of_outcome_has_its_mark_and_its_reason(capsys):
    job = Obstacle(SkipReason.GPU_OWNED, "Slurm job 7 has it")
    fault = LINK_DOWN.found("it failed with all", "nic-b", fix="Change the cable.")
    doubt = UNRESOLVED_FAULT.found("so did they", "nic-a", severity=Severity.INFO, fix="Check the switch.")
    nodes = [
        NodeResult(node="gpu1", lanes=(lane("a"),)),
        NodeResult(
            node="gpu2", lanes=(lane("a", Grade.FAILED), lane("b", Grade.FAULTY)), findings=(doubt, fault)
        ),
        NodeResult(node="gpu3", lanes=tuple(lane(rail, Grade.NOT_PROBED, obstacle=job) for rail in "ab")),
        NodeResult(node="gpu4", obstacles=(Obstacle(SkipReason.SILENT, "it did not answer"),)),
        NodeResult(node="gpu5", lanes=(lane("a"), lane("b", Grade.FAILED, failed_hop="gpu5 -> gpu1 failed"))),
    ]
    assert printed(capsys, nodes).splitlines() == [
        "rdma rings, in Gb/s",
        "          a      b",
        "gpu1    387      -",
        "gpu2 failed  FAULT",
        "gpu3      ?      ?",
        "gpu4      ?      ?",
        "gpu5    387 failed",
        "",
        "Not probed",
        "  - gpu3, rdma on a, b: gpu_owned: Slurm job 7 has it",
        "  - gpu4: it did not answer",
        "",
        "Failed hops",
        "  - gpu5, rdma on b: gpu5 -> gpu1 failed. The checks that followed did not show",
        "    that this node is the cause.",
        "",
        "CRITICAL link_down on gpu2 nic-b",
        "  it failed with all",
        "  Fix: Change the cable.",
        "",
        "INFO unresolved_fault on gpu2 nic-a",
        "  This does not show that the node is at fault: so did they",
        "  Fix: Check the switch.",
        "",
        "1 of 5 nodes passed, 1 faulty, 3 unknown.",
    ]
    assert [probe.status_of([node]) for node in nodes] == [0, 1, 3, 3, 3]
    assert probe.status_of(nodes) == 1
    probe.print_as_json(nodes)
    findings = json.loads(capsys.readouterr().out)["findings"]
    assert [(each["node"], each["severity"]) for each in findings] == [("gpu2", "critical"), ("gpu2", "info")]


def test_a_failed_hop_of_a_node_that_passed_is_told_unless_a_named_node_caused_it(capsys):
    acquitted = NodeResult(node="gpu1", lanes=(lane("a", failed_hop="gpu1 -> gpu2 failed"),))
    assert "gpu1 -> gpu2 failed. It then passed with other nodes." in printed(capsys, [acquitted])
    culprit = NodeResult(node="gpu2", lanes=(lane("a", Grade.FAULTY),))
    assert "Failed hops" not in printed(capsys, [acquitted, culprit])


@pytest.mark.parametrize("rail_count", [1, 8, 9, 32])
@pytest.mark.parametrize("rail", ["r", "ib-MT_0000000838-", "x" * 100], ids=len)
@pytest.mark.parametrize("name", ["n", "ip-10-0-141-208.us-west-2.compute.internal-", "y" * 253], ids=len)
def test_it_fits_80_columns_and_loses_no_cell_and_no_name(capsys, rail_count, rail, name):
    lanes = tuple(lane(f"{rail}{number}") for number in range(rail_count))
    fault = LINK_DOWN.found("z" * 300 + "\x1b[2J", "d" * 90)
    text = printed(capsys, [NodeResult(node=f"{name}{n}", lanes=lanes, findings=(fault,)) for n in range(3)])
    assert max(map(len, text.splitlines())) <= 80
    assert (text.count(" 387"), "\x1b" in text) == (3 * rail_count, False)
    table = "".join(text.partition("CRITICAL")[0].split())
    assert all(each in table for each in [f"{name}2", *(each.rail for each in lanes)])


@pytest.mark.lab
def test_an_agent_without_peers_passes_nothing(tmp_path):
    with Agent(tmp_path) as agent:
        result = ringwatch("probe", "--agent", agent.address)
    assert result.returncode == 3
    assert "node: it runs no rings" in result.stdout


@pytest.mark.parametrize("option", ["--nodes=", "--nodes=gpu[1", "--backend=udp", "--soak=0", "--soak=25h"])
def test_a_bad_option_is_named(option):
    result = CliRunner().invoke(probe.probe, ["--agent=127.0.0.1:1", option])
    assert result.exit_code == 2
    assert f"Invalid value for '{option.partition('=')[0]}'" in result.stderr
