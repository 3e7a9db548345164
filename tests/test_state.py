"""The file that survives a restart, and the ways in which it can be missing or wrong."""

import json
import os
from pathlib import Path

import msgspec
import pytest

from ringwatch import state
from ringwatch.health.engine import Engine
from ringwatch.health.rules import RULES
from ringwatch.model.faults import Kind, Scope
from ringwatch.model.memory import FORMAT, Hold, Memory
from ringwatch.model.rdma import RdmaPort, RdmaReading
from ringwatch.state import StateFile, StateKeeper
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


def test_a_file_of_format_1_loads(tmp_path):
    (tmp_path / "state.json").write_bytes(FORMAT_1)
    memory = StateFile(tmp_path).load()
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
    bench.engine = Engine(RULES, msgspec.json.decode(FORMAT_1, type=Memory).rules)
    port = RdmaPort(device="mlx5_0", port=1, pci_address="0000:18:00.0", link_layer="InfiniBand", up=False)
    assert [each.cause for each in bench.look(rdma=RdmaReading(ports=(port,)))] == ["ib_port_down"]


def test_what_is_saved_comes_back_after_a_restart(tmp_path):
    folder, memory = tmp_path / "not/there/yet", msgspec.json.decode(FORMAT_1, type=Memory)
    StateFile(folder).save(msgspec.json.encode(memory))
    assert StateFile(folder).load() == memory
    assert [file.name for file in folder.iterdir()] == ["state.json"]


def test_a_first_start_is_silent(tmp_path, caplog):
    assert StateFile(tmp_path).load() == Memory()
    assert not caplog.text


def test_a_reboot_forgets(tmp_path, boot_id):
    StateFile(tmp_path).save(FORMAT_1)
    boot_id.write_text("another\n")
    assert StateFile(tmp_path).load() == Memory()


def test_a_field_that_a_later_release_added_is_ignored(tmp_path):
    StateFile(tmp_path).save(json.dumps(json.loads(FORMAT_1) | {"novelty": 1}).encode())
    assert StateFile(tmp_path).load() == msgspec.json.decode(FORMAT_1, type=Memory)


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
    assert StateFile(tmp_path).load() == Memory()
    assert (tmp_path / "state.unreadable").read_bytes() == content
    assert f"starting without {tmp_path}/state.json" in caplog.text


def test_an_unwritable_folder_warns_once_and_is_tried_again(tmp_path, caplog):
    obstacle = tmp_path / "a file"  # which stops root too, unlike a mode
    obstacle.touch()
    file = StateFile(obstacle / "state")
    assert file.load() == Memory()
    file.save(FORMAT_1)
    file.save(FORMAT_1)
    assert caplog.text.count("a restart would forget faults") == 1

    obstacle.unlink()
    file.save(FORMAT_1)
    assert file.load().holds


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
        assert await keeper.load() == Memory()
    await keeper.save(Memory())
    assert (tmp_path / "state.json").read_bytes() == FORMAT_1
    assert "Too many open files; restart to read it" in caplog.text


async def test_a_save_without_a_thread_warns_and_the_next_makes_up_for_it(tmp_path, caplog):
    keeper, memory = StateKeeper(tmp_path), Memory(holds={"job": Hold(until=1)})
    await keeper.load()
    with no_threads():
        await keeper.save(memory)
    assert "allows no more threads" in caplog.text
    await keeper.save(memory)
    await until((tmp_path / "state.json").exists, "the file")
    assert StateFile(tmp_path).load().holds == memory.holds
