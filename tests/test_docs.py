import re

import pytest

from ringwatch.cli import COMMANDS, ringwatch
from ringwatch.config import sources
from ringwatch.diagnose.signatures import SIGNATURES
from ringwatch.model.findings import Cause
from ringwatch.model.rings import SkipReason
from ringwatch.topology.cabling import read_cabling
from scripts.generate_docs import DOCS, regenerated
from tests.labs.support import REPOSITORY

PAGES = [*sorted(DOCS.glob("*.md")), REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_is_up_to_date_and_its_links_lead_somewhere(page):
    text = page.read_text()
    assert text == regenerated(text), "run `make docs`"
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists()


def test_every_reason_for_a_skip_is_explained():
    explained = set(re.findall(r"`(\w+)`", (DOCS / "rings.md").read_text()))
    assert set(SkipReason) <= explained


def test_every_cause_that_a_log_can_name_has_its_tier_in_the_manual():
    tiers = (
        (DOCS / "diagnose.md").read_text().partition("## Which cause comes first")[2].partition("\n## ")[0]
    )
    causes = {each.meaning.name for each in SIGNATURES if isinstance(each.meaning, Cause)}
    assert causes <= set(re.findall(r"`(\w+)`", tiers))


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


NOT_SETTINGS = ("image:", "- job_name:", "scrape_configs:")  # Helm's values, and Prometheus's
SETTINGS = [
    each for page in DOCS.glob("*.md") for each in examples(page, "yaml") if not each.startswith(NOT_SETTINGS)
]


@pytest.mark.parametrize("example", sorted(SETTINGS), ids=lambda example: example.partition(":")[0])
def test_the_example_settings_load(tmp_path, example):
    (tmp_path / "example.yaml").write_text(example)
    node = {"RINGWATCH_NODE_NAME": "gpu01"}
    assert sources.load(tmp_path / "example.yaml", node, {}) != sources.load(None, node, {})


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_is_in_the_manual_and_its_help_has_examples_that_it_takes(name):
    assert f"`ringwatch {name}" in (DOCS / "api.md").read_text()
    command = ringwatch.get_command(None, name)
    calls = re.findall(rf"ringwatch {name}\b([^#;&|>\n]*)", command.epilog or "")
    assert calls
    flags = {flag for parameter in command.params for flag in parameter.opts}
    assert {flag for call in calls for flag in re.findall(r" (--[\w-]+)", call)} <= flags


def test_the_example_cabling_file_loads(tmp_path):
    (tmp_path / "cabling.csv").write_text(*examples("health.md", "csv"))
    assert [cable.switch for cable in read_cabling(tmp_path / "cabling.csv", "gpu01")] == ["leaf-7", "leaf-8"]
