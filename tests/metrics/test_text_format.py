from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import generate_latest
from prometheus_client.core import Metric

from ringwatch.metrics.exposition import texts
from ringwatch.metrics.family import Family

TEXT = st.text(st.sampled_from('\\"\n{},= ') | st.characters(codec="utf-8"))


@settings(derandomize=True, deadline=None, database=None)
@given(TEXT, TEXT, st.floats() | st.integers(0, 2**64) | st.booleans())
def test_the_bytes_are_those_of_the_client_library(text, label, value):
    untyped = Metric("DCGM_FI_DEV_X", text, "unknown")
    untyped.add_sample(untyped.name, {"gpu": "0", "UUID": label}, value)
    metrics = [
        Family("bare", text).of([((), value)]),
        Family("errors_total", text, ("port", "device")).of([(("1", label), value), (("2", ""), 0)]),
        untyped,
    ]
    assert b"".join(texts(metrics)) == generate_latest(SimpleNamespace(collect=lambda: metrics))
