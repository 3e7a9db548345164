import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringwatch.collectors.rdma_layout import Vpd, parse_vpd


def vpd(fields, name=b"card"):
    return b"\x82%b\0%b\x90%b\0%b\x78" % (bytes([len(name)]), name, bytes([len(fields)]), fields)


@pytest.mark.parametrize(
    ("data", "serial"),
    [
        (vpd(b"PN\x02abSN\x06MT12  RV\x01\0"), "MT12"),
        (vpd(b"PN\x05SN\x02xx", name=b"SN\x02yy"), ""),
        (vpd(b"SN\x06MT12  ")[:-4], ""),
        (vpd(b"SN\x03a\nb"), ""),
        (vpd(b"SN\x02\xff\xff"), ""),
        (b"\xff" * 4096, ""),
        (b"", ""),
    ],
    ids=["padded", "lookalikes", "torn", "control", "erased", "card off the bus", "empty"],
)
def test_the_serial(data, serial):
    assert parse_vpd(data) == Vpd(serial)


@given(st.binary())
def test_any_bytes_give_a_serial_that_is_safe_to_print(fields):
    assert parse_vpd(vpd(b"SN" + fields[:250])).serial.isprintable()
