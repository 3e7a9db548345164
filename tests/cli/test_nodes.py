"""`ringwatch nodes`, on summaries that the test makes up."""

import importlib
import itertools
import os
import subprocess

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from ringwatch.api.messages import Summary
from ringwatch.cli.members import Silent
from ringwatch.config.host_lists import compress, expand
from ringwatch.model.catalogue.node import NODE_DRAINED
from ringwatch.model.findings import Level
from ringwatch.model.history import Silence
from tests.labs.support import require_programs

command = importlib.import_module("ringwatch.cli.nodes")

AWKWARD = ["gpu9", "gpu10", "gpu09", "gpu099", "gpu100", "gpu0", "r1-n1", "r1-n2", "n1.ib", "n2.ib", "login"]


def summary(node, fit=True, findings=(), **more):
    return Summary(findings=findings, node=node, version="1", level=Level.OK, verdict="", fit=fit, **more)


@pytest.fixture
def nodes(monkeypatch):
    def run(answers, *flags, silent=()):
        monkeypatch.setattr(command, "ask_all", lambda *_: (answers, list(silent)))
        result = CliRunner().invoke(command.nodes, flags, catch_exceptions=False)
        return result.exit_code, result.stdout, result.stderr

    return run


def test_each_node_is_in_one_list_or_on_standard_error(nodes):
    answers = [
        summary("gpu01"),
        summary("host7.example.com", slurm_name="gpu02"),
        summary("gpu03", False, slurm_name="shared"),
        summary("gpu04", slurm_name="shared", silence=Silence(reason="", since=0, until=1)),
        summary("gpu05", None, doubts=("the node is on hold",)),
        summary("a; reboot"),
        summary("gpu07", findings=(NODE_DRAINED.found("it waits for its soak"),)),
    ]
    silent = [Silent("gpu06", "gpu06:19476", "no answer")]
    for flag, hosts in (("--fit", "gpu[01-02]\n"), ("--unfit", "gpu[03-04,07]\n")):
        status, output, errors = nodes(answers, flag, silent=silent)
        assert (status, output) == (0, hosts)
        assert [line.split()[1] for line in errors.splitlines()] == ["gpu06", "a;", "gpu05"]
    assert nodes(answers, "--fit", "--count=3")[:2] == (1, "")
    assert nodes(answers[:1], "--unfit") == (0, "", "")


@pytest.mark.parametrize("flags", ["", "--fit --unfit", "--unfit --count=1", "--fit --count=0"])
def test_bad_usage(nodes, flags):
    assert nodes([], *flags.split())[:2] == (2, "")


def test_a_job_stays_within_one_group_and_prefers_known_leaves(nodes):
    answers = [summary(f"a{n}", group="a") for n in (1, 2)]
    answers += [summary(f"b{n}", group="b", leaves=(f"leaf{n}",)) for n in (1, 2)]
    assert nodes(answers, "--fit", "--count=2")[:2] == (0, "b[1-2]\n")
    assert nodes(answers, "--fit", "--count=3")[:2] == (1, "")


@given(st.lists(st.integers(1, 8), min_size=1, max_size=7), st.integers(1, 40))
def test_no_choice_has_fewer_leaves_where_each_rail_has_its_own(sizes, count):
    leaves = {
        f"{block}-{node}": frozenset(f"leaf{block}-{rail}" for rail in range(8))
        for block, size in enumerate(sizes)
        for node in range(size)
    }
    count = min(count, len(leaves))
    chosen = command.on_few_leaves(leaves, count)
    fewest = 1 + sum(total < count for total in itertools.accumulate(sorted(sizes, reverse=True)))
    assert (len(set(chosen)), len({leaves[name] for name in chosen})) == (count, fewest)


def test_a_small_job_leaves_a_large_leaf_whole():
    leaves = {name: frozenset(name[0]) for name in ("a1", "a2", "a3", "b1", "b2", "c1")}
    assert command.on_few_leaves(leaves, 2) == ["b1", "b2"]


@given(st.sets(st.sampled_from(AWKWARD) | st.from_regex(r"n[019]{0,3}", fullmatch=True), min_size=1))
def test_a_host_list_has_exactly_its_names(names):
    assert set(expand(compress(names))) == names


@pytest.mark.lab
def test_slurm_reads_the_same_names(tmp_path):
    require_programs("scontrol")
    (tmp_path / "slurm.conf").write_text("ClusterName=lab\nSlurmctldHost=localhost\n")
    names = [*AWKWARD, *(f"n{number}" for number in range(7, 120) if number % 10)]
    environment = os.environ | {"SLURM_CONF": str(tmp_path / "slurm.conf")}
    read = subprocess.check_output(
        ["scontrol", "show", "hostnames", compress(names)], env=environment, text=True
    )
    assert sorted(read.split()) == sorted(names)
