import json
import re

import pytest
from click.testing import CliRunner

from ringwatch.api.messages import AcceptReply
from ringwatch.cli import accept
from ringwatch.config.settings import SettingsError
from tests.acceptance.results import node


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def invoke(nodes, *arguments):
        def answer(*_, **__):
            assert nodes is not None, "the agent was asked"
            return AcceptReply(nodes=nodes)

        monkeypatch.setattr(accept, "run_on_agent", answer)
        return CliRunner().invoke(accept.accept, arguments)

    return invoke


@pytest.mark.parametrize(("numbers", "status"), [((1, 2), 0), ((1, 9), 3), ((1, 7, 9), 1), ((), 3)])
def test_only_a_node_that_was_tested_in_full_passes(run, tmp_path, numbers, status):
    assert run(list(map(node, numbers))).exit_code == status
    assert len(list(tmp_path.glob("ringwatch-accept-*.html"))) == 1


def test_the_worst_node_comes_first_everywhere(run, tmp_path):
    nodes, order = list(map(node, (1, 9, 7))), ["gpu0007", "gpu0009", "gpu0001"]
    text = run(nodes, "--report", "report.html").stdout
    assert [line.split()[0] for line in text.splitlines()[1:4]] == order
    assert "rings, bandwidth, gpu_load, dcgm on gpu0009: Slurm job 7" in text
    assert "1 of 3 nodes passed, 1 failed, 1 not fully tested." in text
    assert re.findall(r"<summary.*?(gpu\d+)", (tmp_path / "report.html").read_text()) == order
    document = json.loads(run(nodes, "--json").stdout)
    assert [(each["node"], each["cause"]) for each in document["findings"]] == [("gpu0007", "bandwidth_low")]
    assert [each["outcome"] for each in document["nodes"]] == ["failed", "not_tested", "passed"]


def test_a_node_that_was_not_fully_tested_is_told_what_it_has_passed(run, tmp_path):
    said = "failed nothing, and passed inventory, cabling, health. "
    said += "Still to test: rings, bandwidth, gpu_load, dcgm."
    text = run([node(1), node(7), node(9)], "--report", "report.html").stdout
    assert f"gpu0009 {said}" in " ".join(text.split())
    assert f"gpu0009 {said}" in (tmp_path / "report.html").read_text()
    assert f"Those 2 {said}" in " ".join(run([node(9), node(9, "other")]).stdout.split())
    assert "Still to test" not in run([node(1), node(7)]).stdout


def test_outside_text_stays_text_and_the_report_loads_nothing(run, tmp_path):
    hostile = '"><script>alert(1)</script>\x1b[2J'
    result = run([node(7, hostile, hostile), node(1)], "--report", "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "\x1b" not in result.stdout
    assert "&lt;script&gt;" in page
    assert not re.search(r'<script|src=|url\(|@import|href="(?!#|data:)', page)


@pytest.mark.parametrize("path", ["missing/report.html", "."])
def test_a_report_that_cannot_be_written_is_refused_before_the_test(run, path):
    error = run(None, "--report", path).exception
    assert isinstance(error, SettingsError)
    assert "cannot write the report" in str(error)


def test_a_run_that_fails_leaves_an_earlier_report_and_no_empty_one(run, tmp_path):
    (tmp_path / "old.html").write_text("earlier")
    for name in ("old.html", "new.html"):
        assert run(None, "--report", name).exit_code
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"old.html": "earlier"}


def test_a_full_disk_at_the_end_loses_only_the_report(run):
    result = run([node(1)], "--report", "/dev/full")
    assert (result.exit_code, "1 of 1 node passed" in result.stdout) == (3, True)


@pytest.mark.parametrize("duration", ["0", "5h", "soon"])
def test_a_bad_duration_is_refused(run, duration):
    assert run(None, "--duration", duration).exit_code == 2
