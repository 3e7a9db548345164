"""The file that survives a restart, and the ways in which it can be missing or wrong."""

import contextlib
import json
import os
from pathlib import Path

import msgspec
import pytest

from ringwatch import state
from ringwatch.health.engine import Engine
from ringwatch.health.rules import RULES
from ringwatch.model.faults import Kind, Scope
from ringwatch.model.network import RdmaPort, RdmaReading
from ringwatch.model.state import FORMAT, Hold, SavedState
from ringwatch.state import StateFile, StateInUseError, StateKeeper
from tests.health.support import Bench
from tests.labs.hostile import no_descriptors, no_threads
from tests.labs.support import until

# Agents in the field have written such files, so this one must never be edited to make a test pass.
FORMAT_1 = (Path(__file__).parent / "config/state-format-1.json").read_bytes()
BOOT = json.loads(FORMAT_1)["boot_id"]


@pytest.fixture(autouse=True)
def boot_id(tmp_path, monkeypatch):
    monkeypatch.setattr(state, "BOOT_ID", tmp_path / "boot_id")
    state.BOOT_ID.write_text(f"{BOOT}\n")
    return state.BOOT_ID


def load(folder, **identity):
    with contextlib.closing(StateFile(folder, **identity)) as file:
        return file.load()


def save(folder, content):
    with contextlib.closing(StateFile(folder)) as file:
        file.save(content)


def machine(folder, uuid, product="DGX H100"):
    dmi = folder / uuid / "class/dmi/id"
    dmi.mkdir(parents=True, exist_ok=True)
    (dmi / "product_uuid").write_text(uuid)
    (dmi / "product_name").write_text(product)
    return folder / uuid


def test_a_file_of_format_1_loads(tmp_path):
    (tmp_path / "state.json").write_bytes(FORMAT_1)
    memory = load(tmp_path)
    (card,), (lane,) = memory.nics, memory.lanes
    assert (card.device, card.port, card.pci_address, card.seen_up) == ("mlx5_0", 1, "0000:18:00.0", True)
    assert (lane.lane.backend, lane.lane.rail, lane.has_passed, lane.own.relapses) == ("rdma", "a", True, 1)
    assert (lane.own.fault.scope, lane.own.fault.kind) == (Scope.NODE, Kind.DOWN)
    assert lane.own.fault.witnesses == ("node2:19476", "node3:19476")
    assert memory.holds == {"job-42": Hold(until=1_800_003_600, keep_readings=True)}
    assert [part.serial for part in memory.parts] == ["MT2331"]
    assert (memory.place.domain("a"), memory.place.group) == ("leaf-7", "east")
    assert memory.local_ring.last_success == 1_799_990_000


def test_a_port_that_a_file_of_format_1_saw_up_is_still_expected_up():
    bench = Bench()
    bench.engine = Engine(RULES, msgspec.json.decode(FORMAT_1, type=SavedState).rules)
    port = RdmaPort(device="mlx5_0", port=1, pci_address="0000:18:00.0", link_layer="InfiniBand", up=False)
    assert [each.cause for each in bench.look(rdma=RdmaReading(ports=(port,)))] == ["ib_port_down"]


def test_what_is_saved_comes_back_after_a_restart(tmp_path):
    folder, memory = tmp_path / "not/there/yet", msgspec.json.decode(FORMAT_1, type=SavedState)
    save(folder, msgspec.json.encode(memory))
    assert load(folder) == memory
    assert {file.name for file in folder.iterdir()} == {"state.json", "state.lock"}


def test_a_first_start_is_silent(tmp_path, caplog):
    assert load(tmp_path) == SavedState()
    assert not caplog.text


def test_a_reboot_keeps_the_parts_and_the_rings_past_and_ends_the_rest(tmp_path, boot_id):
    save(tmp_path, FORMAT_1)
    before = load(tmp_path)
    boot_id.write_text("another\n")
    after = load(tmp_path)
    assert (after.lanes, after.place) == (before.lanes, before.place)
    assert [(nic.device, nic.seen_up, nic.awaited) for nic in after.nics] == [("mlx5_0", True, True)]
    assert [(item.kind, item.device, item.serial, item.from_earlier_boot) for item in after.equipment] == [
        ("card", "mlx5_0", "MT2331", True),
        ("port", "mlx5_0", "", True),
    ]
    assert (after.holds, after.rules, after.local_ring.last_run) == ({}, {}, None)


@pytest.mark.parametrize(
    ("node", "uuid", "product", "kept"),
    [
        ("gpu01", "a", "DGX H100", True),
        ("gpu01", "", "DGX H100", True),  # it cannot be read without root
        ("gpu02", "a", "DGX H100", False),
        ("gpu01", "b", "DGX H100", False),
        ("gpu01", "a", "a smaller instance", False),
    ],
)
def test_the_file_of_another_node_or_machine_is_set_aside(tmp_path, node, uuid, product, kept):
    first = StateFile(tmp_path, "gpu01", machine(tmp_path, "a"))
    save(tmp_path, content := first.encode(msgspec.json.decode(FORMAT_1, type=SavedState)))
    memory = load(tmp_path, node=node, sysfs=machine(tmp_path, uuid, product))
    assert bool(memory.holds) == bool(memory.lanes) == kept
    assert (tmp_path / ("state.json" if kept else "state.other")).read_bytes() == content


def test_two_agents_cannot_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(state, "LOCK_WAIT", 0)
    with contextlib.closing(StateFile(tmp_path)) as first:
        first.load()
        with pytest.raises(StateInUseError):
            load(tmp_path)
    assert load(tmp_path) == SavedState()


def test_a_field_that_a_later_release_added_is_ignored(tmp_path):
    save(tmp_path, json.dumps(json.loads(FORMAT_1) | {"novelty": 1}).encode())
    assert load(tmp_path) == msgspec.json.decode(FORMAT_1, type=SavedState)


UNREADABLE = {
    "empty": b"",
    "torn": FORMAT_1[: len(FORMAT_1) // 2],
    "zeroed": bytes(100),
    "not text": FORMAT_1.replace(b"ib0", b"\xff"),
    "another shape": FORMAT_1.replace(b'"port": 1', b'"port": []'),
    "newer": FORMAT_1.replace(b'"format": 1', b'"format": %d' % (FORMAT + 1)),
}


@pytest.mark.parametrize("content", UNREADABLE.values(), ids=UNREADABLE)
def test_an_unreadable_file_is_set_aside_with_a_warning(tmp_path, caplog, content):
    (tmp_path / "state.json").write_bytes(content)
    assert load(tmp_path) == SavedState()
    assert (tmp_path / "state.unreadable").read_bytes() == content
    assert f"starting without {tmp_path}/state.json" in caplog.text


async def test_an_unwritable_folder_is_a_finding_until_it_can_be_written(tmp_path):
    obstacle = tmp_path / "a file"  # which stops root too, unlike a mode
    obstacle.touch()
    keeper = StateKeeper(obstacle / "state")
    assert await keeper.load() == SavedState()
    await keeper.save(SavedState())
    assert [(each.cause, each.evidence) for each in keeper.findings()] == [
        ("state_not_saved", f"cannot write to {obstacle}/state: Not a directory")
    ]

    obstacle.unlink()
    await keeper.save(SavedState())
    assert keeper.findings() == []


def test_a_file_that_somebody_deleted_is_written_again(tmp_path):
    file = StateFile(tmp_path)
    file.save(FORMAT_1)
    (tmp_path / "state.json").unlink()
    file.save(FORMAT_1)
    assert file.load().holds


async def test_a_good_file_is_left_alone_by_a_start_without_descriptors(tmp_path, caplog):
    (tmp_path / "state.json").write_bytes(FORMAT_1)
    keeper = StateKeeper(tmp_path)
    with no_descriptors(os.getpid()):
        assert await keeper.load() == SavedState()
    await keeper.save(SavedState())
    assert (tmp_path / "state.json").read_bytes() == FORMAT_1
    assert "Too many open files; restart to read it" in caplog.text


async def test_a_save_without_a_thread_warns_and_the_next_makes_up_for_it(tmp_path):
    keeper, memory = StateKeeper(tmp_path), SavedState(holds={"job": Hold(until=1)})
    await keeper.load()
    with no_threads():
        await keeper.save(memory)
    assert "allows no more threads" in keeper.error
    await keeper.save(memory)
    await until((tmp_path / "state.json").exists, "the file")
    assert msgspec.json.decode((tmp_path / "state.json").read_bytes(), type=SavedState).holds == memory.holds
