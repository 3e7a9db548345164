"""The unit and the example settings, for clusters without Kubernetes."""

import re

import pytest

from ringwatch.config import sources
from tests.labs.agent import RINGWATCH, Agent
from tests.labs.kubernetes.programs import run
from tests.labs.support import REPOSITORY, require_programs

FOLDER = REPOSITORY / "deploy" / "systemd"
EXAMPLE = FOLDER / "ringwatch.yaml"


@pytest.mark.lab
def test_systemd_has_no_complaint_about_the_unit(tmp_path):
    require_programs("systemd-analyze")
    unit = tmp_path / "ringwatch.service"
    unit.write_text((FOLDER / unit.name).read_text().replace("/opt/ringwatch/bin/ringwatch", str(RINGWATCH)))
    # A misspelt key is only a warning, and leaves the exit status 0.
    complaints = run("sh", "-c", 'systemd-analyze verify "$0" 2>&1', unit)
    assert unit.name not in complaints


def test_the_unit_yields_the_cpu_to_jobs_and_outlives_a_killed_probe():
    keys = dict(re.findall(r"(?m)^(\w+)=(.*)$", (FOLDER / "ringwatch.service").read_text()))
    assert int(keys["CPUWeight"]) < 100
    assert keys["OOMPolicy"] == "continue"


@pytest.mark.lab
def test_an_agent_runs_with_the_example(tmp_path):
    token = tmp_path / "token"
    token.write_text("a token")
    local = {"peers": "127.0.0.1", "token_file": token, "probe_token_file": token}
    with Agent(tmp_path, config=EXAMPLE, **local) as agent:
        assert agent.status()["backends"] == []


def test_the_settings_that_the_example_suggests_are_valid(tmp_path):
    uncommented = tmp_path / "ringwatch.yaml"
    text = re.sub(r"(?m)^# ( *\w+:( |$))", r"\1", EXAMPLE.read_text())
    uncommented.write_text(text.replace("/opt/conda/bin/python", "sh"))

    settings = sources.load(uncommented, {}, {})
    assert (len(settings.peers), settings.expect.gpus, len(settings.nccl_env)) == (4, 8, 2)
