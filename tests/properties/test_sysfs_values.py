"""A file gives the value that the kernel printed, or none. It never gives another."""

import asyncio
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec.structs import replace

from ringwatch.collectors.rdma import RdmaCollector
from ringwatch.collectors.sysfs import FileReader
from tests.labs.sysfs import SysfsTree

FRAGMENTS = [*"0123456789-+_ .:xe\n\0\u0663\xb2", "N/A (no PMA)", "ACTIVE", " Gb/sec", "9" * 20]
garbage = st.lists(st.sampled_from(FRAGMENTS), max_size=5).map(lambda parts: "".join(parts).encode())
contents = garbage | st.binary(max_size=8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@given(st.integers(-(2**65), 2**65).map(b"%d\n".__mod__) | contents)
@example(b"1_0")
@example(b"+1")
def test_a_counter_is_its_decimal_digits_or_an_error(folder, content):
    (folder / "counter").write_bytes(content)
    files = FileReader()
    value = files.counter(f"{folder}/counter")
    digits = content.decode(errors="replace").strip()
    is_valid = re.fullmatch("[0-9]+", digits) and int(digits) < 2**64
    assert (value, files.errors) == ((int(digits), 0) if is_valid else (None, 1))


@given(st.sets(st.text("019a\u0663-", min_size=1, max_size=3), max_size=6))
def test_numbered_entries_are_those_that_can_be_opened_by_number(tmp_path_factory, names):
    ports = tmp_path_factory.mktemp("ports")
    for name in names:
        (ports / name).touch()
    assert FileReader().numbered(str(ports)) == [n for n in range(1000) if str(n) in names]


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    """Gives the reading of a port with one file changed."""
    tree = SysfsTree(tmp_path_factory.mktemp("sys"))
    tree.add_rdma_device("mlx5_0", pci_address="0000:18:00.0")

    def read_with(name, content=None):
        file = tree.root / "class/infiniband/mlx5_0/ports/1" / name
        usual = file.read_bytes()
        file.write_bytes(usual if content is None else content)
        try:
            (port,) = asyncio.run(RdmaCollector(tree.root, timeout=60).read()).ports
        finally:
            file.write_bytes(usual)
        return port

    return read_with


@given(st.integers(1, 3200), st.sampled_from(["1X SDR", "4X NDR", "12X XDR"]))
def test_a_rate_is_read_in_bytes(card, half_gigabits, lanes):
    port = card("rate", f"{half_gigabits / 2:g} Gb/sec ({lanes})\n".encode())
    assert port.rate_bytes_per_second == half_gigabits * 1e9 / 16


@given(contents.filter(lambda content: b"ACTIVE" not in content))
def test_a_state_that_makes_no_sense_is_neither_up_nor_down_and_costs_nothing_else(card, content):
    assert card("state", content) == replace(card("state"), up=None, state="")
