"""Each message alone, as programs print it and as collectors and people pass it on."""

import json
import re
from pathlib import Path

import pytest

from ringwatch.diagnose.match import Marker
from ringwatch.diagnose.signatures import BY_KEYWORD, SIGNATURES
from tests.diagnose.support import INFO, WARN, causes, matches


def read_messages():
    for line in Path(__file__).with_name("messages.txt").read_text().splitlines()[1:]:
        if heading := re.fullmatch(r"\[(\w+)\]", line):
            expected = [] if heading[1] == "none" else [heading[1]]
        elif line:
            yield re.sub("^INFO ", INFO, re.sub("^WARN ", WARN, line)), expected


MESSAGES = list(read_messages())


@pytest.mark.parametrize(("line", "expected"), MESSAGES, ids=[line[-60:] for line, _ in MESSAGES])
def test_a_message_names_its_cause(line, expected):
    assert causes(line)[:1] == expected
    assert causes(f"[pod/job-0/main] [rank3]: \x1b[31m{line}\x1b[0m\r\n")[:1] == expected
    assert (
        causes(json.dumps({"log": line + "\n"}).replace("<", r"\u003c").replace("/", r"\/"))[:1] == expected
    )
    assert causes(line.replace(" ", "\N{NO-BREAK SPACE}"))[:1] == expected
    assert causes(f"step 1 done {line} step 2 begins")[:1] == expected


def test_every_signature_of_a_cause_has_a_message():
    matched = {each.signature for line, _ in MESSAGES for each in matches(line)}
    unmatched = [each for each in SIGNATURES if each not in matched and not isinstance(each.meaning, Marker)]
    assert [each.keywords for each in unmatched] == []


def test_no_two_signatures_share_a_keyword():
    assert len(BY_KEYWORD) == sum(len(each.keywords) for each in SIGNATURES)
