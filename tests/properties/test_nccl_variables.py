"""`doctor` must read NCCL's variables as NCCL does, which is with C's functions."""

import ctypes
import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from ringwatch.config.nccl import NEWEST, Entry, NameList, is_garbled, tidied
from ringwatch.doctor.nccl.variables import Variables

LIBC = ctypes.CDLL(None, use_errno=True)
LIBC.strtoll.restype = ctypes.c_longlong
MOST = 32

devices = st.from_regex(r"(mlx5_|eth|ib)[01]{0,2}", fullmatch=True)
ports = st.none() | st.integers(1, 3)
entry_lists = st.lists(st.builds(Entry, devices, ports), min_size=1, max_size=5)
numbers = st.lists(st.sampled_from([*"0178xXf-+ \tt", "0x", "9" * 10, "9" * 4400]), max_size=4).map("".join)


def written(entries, signs=""):
    return signs + ",".join(map(str, entries))


@given(entry_lists, st.sampled_from(["", "^", "=", "^="]), st.integers(1, 6))
def test_a_list_comes_back_as_written_up_to_the_most_that_nccl_reads(entries, signs, most):
    text = written(entries, signs)
    assert NameList.parse(text, most) == (tuple(entries[:most]), "^" in signs, "=" in signs)
    assert not is_garbled(text)


@given(entry_lists, devices, ports)
def test_a_caret_selects_the_rest_and_an_equals_sign_only_whole_names(entries, device, port):
    def selects(signs):
        return NameList.parse(written(entries, signs), MOST).selects(device, port)

    on_port = [each.name for each in entries if None in (port, each.port) or port == each.port]
    assert selects("=") == (device in on_port) != selects("^=")
    assert selects("") == device.startswith(tuple(on_port)) != selects("^")


@given(entry_lists, st.sampled_from([" ", ", ", ";", ",^", ",="]), st.sampled_from(["{}", '"{}"', "{} # x"]))
def test_tidying_gives_the_list_that_was_meant(entries, separator, around):
    assert tidied(around.format("^" + separator.join(map(str, entries)))) == written(entries, "^")


@settings(max_examples=300)
@given(numbers.filter(bool))
def test_a_port_is_what_atoi_makes_of_it(text):
    (entry,) = NameList.parse(f"mlx5_0:{text}", MOST).entries
    port, wide = -1 if entry.port is None else entry.port, LIBC.strtoll(text.encode(), None, 10)
    # What atoi gives beyond an int is undefined, so such a port must only match none.
    assert port == LIBC.atoi(text.encode()) if abs(wide) < 2**31 else abs(port) >= 2**31


@settings(max_examples=300)
@given(numbers.filter(bool))
def test_a_number_is_what_strtoll_makes_of_it_or_the_default_if_that_overflows(text):
    ctypes.set_errno(0)
    number = LIBC.strtoll(text.encode(), None, 0)
    expected = 77 if ctypes.get_errno() else number
    assert Variables({"NCCL_IB_TC": text}, NEWEST).number("NCCL_IB_TC", default=77) == expected


@given(st.text("a=^,:; '\"$`\\*~#!(", max_size=6))
def test_a_shell_sets_exactly_the_value_of_a_fix(value):
    command = Variables({}, NEWEST).fix("Set it.", "NCCL_IB_HCA", value).splitlines()[-1]
    script = f'{command}\nprintf %s "$NCCL_IB_HCA"'
    assert subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout == value
