"""The counts are those of what drivers printed, whatever else is in the log and however it is read."""

import asyncio
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringwatch.collectors.kmsg import EventCounters, KmsgCollector
from ringwatch.collectors.kmsg_messages import recognise
from tests.labs.kmsg import USER_PRIORITY, KernelLog, aer, mlx5, sxid, xid

addresses = st.sampled_from(["0000:18:00.0", "0000:9a:00.0", "0008:01:00.0"])
xids = st.tuples(addresses, st.integers(1, 200))
messages = (
    xids.map(lambda each: xid(*each))
    | st.integers(10_000, 25_000).map(lambda code: sxid(code, "Fatal, Link 3"))
    | addresses.map(lambda address: mlx5(address, "device's health compromised"))
    | addresses.map(lambda address: mlx5(address, "firmware version: 28.39.1002"))
    | addresses.map(lambda address: aer(address, "Uncorrected (Fatal)"))
)
one_line = st.text(st.characters(codec="utf-8", exclude_characters="\n"))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("kernel") / "kmsg"


def counts(reading):
    return {(each.source, each.pci_address, each.event): each.count for each in reading.xids + reading.events}


def tally_of(*texts):
    tally = EventCounters()
    for text in texts:
        tally.expect_replay()
        tally.add(text.encode(), logged_after=0)
    return tally.reading()


@given(st.lists(st.tuples(xids, st.booleans(), one_line), max_size=8))
def test_each_xid_of_the_kernel_counts_once_and_none_that_a_process_wrote(path, lines):
    log = KernelLog(path)
    text = "".join(
        log.record(xid(*event), priority=USER_PRIORITY if is_forged else 4) + log.record(f"audit: {noise}")
        for event, is_forged, noise in lines
    )
    counted = {(each.pci_address, each.code): each.count for each in tally_of(text).xids}
    assert counted == Counter(event for event, is_forged, _ in lines if not is_forged)


@given(xids, messages | one_line)
def test_a_process_name_cannot_add_an_event_or_reach_the_terminal(path, event, name):
    reading = tally_of(KernelLog(path).record(xid(*event, f"pid=7, name={name}, error")))
    assert [(each.pci_address, each.code) for each in reading.xids] == [event]
    assert (reading.events, reading.repairs) == ((), ())
    assert reading.xids[0].text.isprintable()


@given(messages, st.sampled_from(["python[71]: ", "Out of memory: Killed process 7 (", " "]))
def test_a_message_that_another_quotes_says_nothing(message, before):
    assert list(recognise(message))
    assert not list(recognise(before + message))


@given(st.lists(messages), st.data())
def test_a_log_that_starts_over_counts_nothing_twice(path, texts, data):
    records = list(map(KernelLog(path).record, texts))
    seen = data.draw(st.integers(0, len(records)))
    oldest = data.draw(st.integers(0, seen))
    replayed = tally_of("".join(records[:seen]), "".join(records[oldest:]))
    assert counts(replayed) == counts(tally_of("".join(records)))


@given(st.lists(messages, min_size=1), st.data())
def test_it_does_not_matter_where_a_read_cuts_a_record(path, texts, data):
    path.write_text("")
    log = KernelLog(path)
    text = "".join(map(log.record, texts))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=5)))

    async def read_in_pieces():
        collector = KmsgCollector(path)
        for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
            log.append(text[start:end])
            reading = await collector.read()
        await collector.close()
        return reading

    assert counts(asyncio.run(read_in_pieces())) == counts(tally_of(text))
