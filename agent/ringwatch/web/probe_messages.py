"""The messages of `ringwatch probe`. The first request is an Order."""

from typing import Annotated

from msgspec import Meta, Struct

from ringwatch.model.preflight import NodeResult, Progress

PROBES_PATH = "/api/v1/probes"
POLL_PATH = f"{PROBES_PATH}/poll"
CANCEL_PATH = f"{PROBES_PATH}/cancel"


class ProbeId(Struct, frozen=True):
    id: Annotated[str, Meta(max_length=64)]


class ProbeReply(Struct, frozen=True, kw_only=True):
    id: str = ""
    progress: Progress = Progress()
    nodes: list[NodeResult] | None = None  # once it is done
    refusal: str = ""  # what is wrong with the order
