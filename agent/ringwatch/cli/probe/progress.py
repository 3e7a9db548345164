"""Progress on standard error: one line that is rewritten on a terminal, and a few plain ones in a log."""

import math
import os
import sys
import time

import click

from ringwatch.model.preflight import Progress

PLAIN_PAUSE = 2  # between lines that differ
PLAIN_REMINDER = 60
ERASE_LINE = "\r\x1b[K"


class ProgressLine:
    def __init__(self, soak_seconds: float) -> None:
        self._soak_seconds = soak_seconds
        self._on_terminal = sys.stderr.isatty()
        self._start = time.monotonic()
        self._shown, self._shown_at = Progress(), -math.inf

    def show(self, progress: Progress) -> None:
        if not progress.nodes:
            return
        elapsed = time.monotonic() - self._start
        verb = f"Soaking for {_clock(self._soak_seconds)}" if self._soak_seconds else "Probing"
        text = f"{verb}: {progress.done} of {progress.nodes} done after {_clock(elapsed)}"
        if self._on_terminal:
            _write(ERASE_LINE + text)
        elif elapsed - self._shown_at >= (PLAIN_REMINDER if progress == self._shown else PLAIN_PAUSE):
            self._shown, self._shown_at = progress, elapsed
            _write(text + "\n")

    def erase(self) -> None:
        if self._on_terminal:
            _write(ERASE_LINE)


def _clock(seconds: float) -> str:
    return f"{seconds // 60:.0f}:{int(seconds % 60):02}"


def _write(text: str) -> None:
    try:
        click.echo(text, err=True, nl=False)
    except OSError:  # a log that has gone must not end the probe, nor fail Python's last flush
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
