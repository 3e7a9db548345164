"""The text of a scrape, and the cache behind it."""

import msgspec
import pytest
from msgspec.structs import replace

from ringwatch.metrics import exposition
from ringwatch.metrics.exposition import Renderer
from ringwatch.model.snapshot import Readings, Snapshot
from tests.labs.snapshots import snapshot
from tests.labs.support import REPOSITORY


def recorded():
    return msgspec.json.decode((REPOSITORY / "tests/formats/status.json").read_bytes(), type=Snapshot)


def scrape(renderer, shown):
    return b"".join(renderer.render(shown)).decode()


@pytest.mark.parametrize(("label", "written"), [("a\udcff", "a?"), ('"\\\n', r"\"\\\n"), ("é", "é")])
def test_any_label_is_written_as_text(label, written):
    text = scrape(Renderer(), snapshot(version=label))
    assert f'ringwatch_build_info{{version="{written}"}} 1.0\n' in text


def test_only_a_metric_that_has_changed_is_written_again(monkeypatch):
    renderer, written = Renderer(dcgm=True), []
    scrape(renderer, recorded())
    monkeypatch.setattr(exposition, "_text", lambda metric: written.append(metric.name) or b"")
    scrape(renderer, replace(recorded(), time=0, members=99))
    assert written == ["ringwatch_cluster_members"]


@pytest.mark.parametrize(
    "change",
    [{"node": "other"}, {"parts": ()}, {"rails": ()}, {"lanes": ()}, {"readings": Readings()}],
    ids=lambda change: next(iter(change)),
)
def test_the_cache_does_not_change_the_text(change):
    renderer = Renderer(dcgm=True)
    for shown in (recorded(), replace(recorded(), **change), recorded()):
        assert scrape(renderer, shown) == scrape(Renderer(dcgm=True), shown)
