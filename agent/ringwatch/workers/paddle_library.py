"""Loads Paddle, and puts its errors into words. Run as a script, it reports which build this is."""

from __future__ import annotations

import importlib
import re

import channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# What follows Paddle's message: hints, suggestions and its place in the C++ source.
TRAILER = re.compile(r"\s*(\[Hint:|Suggestions:|\(at /).*")


def load() -> Any:
    paddle = importlib.import_module("paddle")
    # Its handlers would print a stack for the agent's SIGTERM, and bury the last message before a crash.
    paddle.disable_signal_handler()
    return paddle


def in_words(error: BaseException) -> str:
    return f"{type(error).__name__}: {TRAILER.sub('', ' '.join(str(error).split()))}"


def report_build(line: channel.Channel) -> None:
    found: dict[str, Any] = {}
    try:
        paddle = load()
        found = {"paddle": paddle.__version__, "cuda": paddle.is_compiled_with_cuda()}
        if found["cuda"]:
            found["version"] = paddle.base.core.nccl_version()  # through Paddle's own loader; needs no GPU
    except Exception as error:  # noqa: BLE001 - a broken installation can raise anything
        found["error"] = in_words(error)
    line.send(found)


if __name__ == "__main__":
    channel.run(report_build)
