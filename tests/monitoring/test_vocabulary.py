"""Alerts and dashboards use the agent's own words, and leave none of its causes out."""

import re
import subprocess

import pytest

from dashboards.files import FOLDER
from ringwatch.model.catalogue import CATALOGUE
from ringwatch.model.faults import Kind, Scope
from ringwatch.model.findings import Component, Severity
from ringwatch.rings.blame.state import CAUSES_BY_KIND, CAUSES_BY_SCOPE
from ringwatch.views.templating import RUNBOOK as PAGE
from scripts.generate_docs import DOCS, metric_families, runbook
from tests.labs.prometheus import DEPLOYED
from tests.labs.support import require_programs
from tests.monitoring.story import ALERTS, GROUP, RULES

RUNBOOK = dict(
    re.findall(r"^### (\w+)\n(.*?)(?=^#|\Z)", (DOCS / "alerts.md").read_text(), re.MULTILINE | re.DOTALL)
)
# Each is the finding of a ring's fault. Alerts read the fault, which also has the backend and the scope.
LEFT_TO_THE_LINK_ALERTS = {cause.name for cause in [*CAUSES_BY_KIND.values(), *CAUSES_BY_SCOPE.values()]}
LEFT_TO_THE_LINK_ALERTS |= {"uplink_fault", "spine_fault"}


def alerts_for(**sign):
    """The alerts whose symptom selects a sign with these labels. What follows `unless` selects none."""

    def matches(label, operator, value):
        return bool(re.fullmatch(value, sign.get(label, ""))) != operator.startswith("!")

    return {
        rule["labels"]["alertname"]
        for rule in GROUP["rules"]
        if rule.get("record") == "ringwatch:symptom"
        for selector in re.findall(r"ringwatch:sign\{(.*?)\}", rule["expr"].partition("unless")[0])
        if all(matches(*matcher) for matcher in re.findall(r'(\w+)([=!~]+)"(.*?)"', selector))
    }


@pytest.mark.parametrize("cause", CATALOGUE.values(), ids=CATALOGUE)
def test_a_cause_has_one_alert_of_its_severity(cause):
    alerts = alerts_for(cause=cause.name, severity=cause.severity, component=cause.component)
    is_no_nodes = cause.component is Component.JOB  # commands give those, and JobStalled reads its own metric
    if cause.severity is Severity.INFO or is_no_nodes or cause.name in LEFT_TO_THE_LINK_ALERTS:
        assert not alerts
    else:
        assert [ALERTS[name]["labels"]["severity"] for name in alerts] == [cause.severity]


@pytest.mark.parametrize("backend", ["nccl", "rdma", "tcp"])
def test_every_fault_has_an_alert(backend):
    faults = [{"backend": backend, "kind": kind, "scope": scope} for kind in Kind for scope in Scope]
    assert [fault for fault in faults if not alerts_for(**fault)] == []


def test_every_alert_has_a_severity_a_summary_and_a_runbook_section():
    assert RUNBOOK.keys() == ALERTS.keys()
    for name, rule in ALERTS.items():
        assert f"`{rule['labels']['severity']}`" in RUNBOOK[name]
        assert (f"after {rule['for']}" if "for" in rule else "at once") in RUNBOOK[name], name
        assert "node" in rule["annotations"]["summary"]
        assert re.fullmatch(f"http://.+/runbook#{name.lower()}", rule["annotations"]["runbook_url"])
        assert f'id="{name.lower()}"' in PAGE.read_text()


def test_the_runbook_that_agents_serve_is_up_to_date():
    assert PAGE.read_text() == runbook(), "run `make docs`"


def test_rules_name_causes_that_exist():
    named = re.findall(r'cause=~?"(.*?)"', RULES.read_text())
    assert set("|".join(named).split("|")) <= CATALOGUE.keys()


@pytest.mark.parametrize("file", [RULES, *sorted(FOLDER.glob("*.json"))], ids=lambda file: file.name)
def test_queries_name_metrics_that_agents_export(file):
    exported = set(re.findall(r"^\| `(\w+)`", metric_families(), re.MULTILINE))
    assert set(re.findall(r"ringwatch_(\w+)", file.read_text())) <= exported


@pytest.mark.lab
@pytest.mark.parametrize(
    "command",
    [("promtool", "check", "config", "prometheus.yaml"), ("amtool", "check-config", "alertmanager.yaml")],
    ids=lambda command: command[-1],
)
def test_an_example_loads(command):
    require_programs(command[0])
    result = subprocess.run(command, cwd=DEPLOYED, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
