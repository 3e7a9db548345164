"""A log that cannot be written costs lines, which are counted, and never the caller's time."""

import logging
import os
import re

import pytest

from ringwatch.daemon.logging import MAX_WAITING_LINES, LogWriter
from tests.labs.hostile import full_pipe
from tests.labs.support import wait_for


def logger_on(descriptor):
    logger = logging.Logger("test")  # noqa: LOG001 - apart from the loggers that pytest captures
    logger.addHandler(LogWriter(descriptor))
    return logger


@pytest.mark.timeout(60)
def test_behind_a_stalled_reader_each_line_is_either_kept_in_order_or_counted(tmp_path):
    received = bytearray()

    def has_come(text):
        received.extend(pipe.read() or b"")
        return text.encode() in received

    with full_pipe(tmp_path / "pipe") as pipe, (tmp_path / "pipe").open("wb") as stderr:
        log = logger_on(stderr.fileno())
        for number in range(MAX_WAITING_LINES + 25):
            log.warning("line %d.", number)
        wait_for(lambda: has_come(f"line {MAX_WAITING_LINES - 1}."), "the lines that waited")
        log.warning("later")
        wait_for(lambda: has_come("later"), "a later line")
    assert re.findall(r"line (\d+)\.", received.decode()) == list(map(str, range(MAX_WAITING_LINES)))
    assert re.findall(r"(\d+) log lines were lost", received.decode()) == ["25"]


def test_a_reader_that_went_away_and_came_back_is_told_what_it_missed(tmp_path, capsys):
    os.mkfifo(path := tmp_path / "pipe")
    first_reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    with path.open("wb") as stderr:
        os.close(first_reader)
        log = logger_on(stderr.fileno())
        log.warning("unheard")
        wait_for(lambda: log.handlers[0]._lost, "the write to fail")
        with path.open() as reader:
            log.warning("heard \udcff")
            assert reader.readline().startswith("1 log lines were lost")
            assert reader.readline() == "heard \\udcff\n"
    assert capsys.readouterr().err == ""
