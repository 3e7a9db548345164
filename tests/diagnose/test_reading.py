"""The answer does not depend on how a log was stored, passed on or cut into blocks."""

import bz2
import gzip
import json
import lzma
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringwatch.diagnose.job_logs import read_job
from ringwatch.diagnose.ranking import diagnose
from ringwatch.diagnose.search import FIRST, KEYWORDS, LAST, Search, find_plainly
from tests.diagnose.stories import COMPLETE, OUT_OF_MEMORY, STORIES, store_retry
from tests.diagnose.support import TRAINING, timeout
from tests.labs.support import third_party_data


def each_line(template):
    return lambda text: "".join(template.format(line) + "\n" for line in text.splitlines()).encode()


def as_docker_json(text):
    lines = (json.dumps({"log": line + "\n", "stream": "stderr"}) for line in text.splitlines())
    return "\n".join(lines).replace("<", r"\u003c").replace(">", r"\u003e").encode()


def in_chinese(encoding):
    return lambda text: ("训练失败了:\n" + text.replace("\n", " 错误\n信息 ") + "谢谢").encode(encoding)


FORMS = {
    "plain": str.encode,
    "CRLF": each_line("{}\r"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "coloured lines": each_line("\x1b[1;31m{}\x1b[0m"),
    "coloured words": lambda text: re.sub(r"\w+", "\x1b[33m\\g<0>\x1b[m\x1b[K", text).encode(),
    "timestamps": each_line("2025-03-02T10:00:00.123456789Z stderr F {}"),
    "kubectl": each_line("[pod/train-worker-0/pytorch] {}"),
    "srun": each_line(" 3: {}"),
    "torchrun": each_line("[rank3]: {}"),
    "Docker's JSON": as_docker_json,
    "one JSON string": lambda text: json.dumps({"output": text}).encode(),
    "UTF-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": in_chinese("utf-16"),
    "UTF-16 BE": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "GBK": in_chinese("gbk"),
    "Chinese": in_chinese("utf-8"),
    "blanks for line breaks": lambda text: text.replace("\n", " ").encode(),
    "no line breaks": lambda text: text.replace("\n", "").encode(),
    "a hole": lambda text: bytes(10_000) + text.encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
}


def first_causes(folder, form, logs):
    """The files are read in one go, since building the automaton takes most of the time."""
    for name, text in logs.items():
        (folder / name).write_bytes(form(text))
    job = read_job([str(folder)])
    assert not job.problems
    by_name = {name: [each for each in job.matches if each.file == str(folder / name)] for name in logs}
    return {
        name: next((each.cause for each in diagnose(seen).findings), None) for name, seen in by_name.items()
    }


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_answer(tmp_path, form):
    logs = {name: log for name, (_, log) in STORIES.items()}
    assert first_causes(tmp_path, form, logs) == {name: cause for name, (cause, _) in STORIES.items()}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_public_reports_get_their_cause_in_every_form(tmp_path, form):
    folder = third_party_data("logs")
    cases = [row.split("\t")[:2] for row in (folder / "cases.tsv").read_text().splitlines()[1:]]
    logs = {name: (folder / name).read_text() for name, _ in cases}
    expected = {name: None if cause == "healthy" else cause for name, cause in cases}
    assert first_causes(tmp_path, form, logs) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_chinese_is_quoted_as_written(tmp_path, encoding):
    (tmp_path / "log").write_bytes(f"显存不足 {OUT_OF_MEMORY}".encode(encoding))
    (finding,) = diagnose(read_job([str(tmp_path)]).matches).findings
    assert ": 显存不足 torch.OutOfMemoryError" in finding.evidence


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_an_encoding_that_is_not_read_is_named_as_the_problem(tmp_path, encoding):
    (tmp_path / "log").write_bytes(OUT_OF_MEMORY.encode(encoding))
    assert "saved as UTF-8" in read_job([str(tmp_path)]).problems[f"{tmp_path}/log"]


def found(*blocks):
    return [(each.line, each.offset, each.excerpt) for each in Search("log", find_plainly).run(blocks)]


@pytest.mark.parametrize("size", [1, 7, 600, 1500])
def test_blocks_may_end_anywhere(size):
    text = "".join(f"\x1b[31m{log}\x1b[0m" for _, log in list(STORIES.values())[:8]).encode()
    assert found(*(text[start : start + size] for start in range(0, len(text), size))) == found(text)


def test_both_finders_agree(tmp_path):
    text = "".join(log for _, log in STORIES.values()).encode()
    (tmp_path / "log").write_bytes(text)
    assert [(each.line, each.offset, each.excerpt) for each in read_job([str(tmp_path)]).matches] == found(
        text
    )


def test_a_flood_is_sampled_and_hides_nothing(tmp_path):
    retries = store_retry("10:00:00") * 30_000
    (tmp_path / "log").write_text(retries + timeout(1) + retries + COMPLETE + TRAINING * 30_000)
    matches = read_job([str(tmp_path)]).matches
    assert len(matches) <= 2 * (FIRST + LAST) + 5
    (finding,) = diagnose(matches).findings
    assert finding.evidence.startswith(f"{tmp_path}/log:30001, rank 1: ")


def test_near_misses_hide_nothing(tmp_path):
    noise = "loss scale is low; NVRM: Xid (PCI:0000:1a:00): 13, pid=70\n" * 20_000
    (tmp_path / "log").write_text(noise + "NVRM: Xid (PCI:0000:1a:00): 79, pid=70\n" + noise)
    assert [each.cause for each in diagnose(read_job([str(tmp_path)]).matches).findings] == [
        "gpu_hardware_fault"
    ]


def test_only_the_last_attempt_in_a_directory_counts(tmp_path):
    for attempt, log in ((9, OUT_OF_MEMORY), (10, timeout(0))):
        (tmp_path / f"attempt_{attempt}/0").mkdir(parents=True)
        (tmp_path / f"attempt_{attempt}/0/stderr.log").write_text(log)
    assert read_job([str(tmp_path)]).read == [f"{tmp_path}/attempt_10/0/stderr.log"]


FRAGMENTS = [b"\n", b" ", b"\\u", b"\\ud800", b"9" * 30, b"[rank1]", b"\x1b[", b"\xff", b"(", b"a:1:2 [0] "]


@given(st.lists(st.sampled_from(KEYWORDS) | st.sampled_from(FRAGMENTS) | st.binary(max_size=4)))
def test_any_jumble_of_messages_gives_printable_findings(pieces):
    for finding in diagnose(Search("log", find_plainly).run(pieces)).findings:
        assert finding.evidence.replace("\n", "").isprintable()
