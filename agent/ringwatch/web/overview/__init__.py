"""A snapshot as people read it. The page, `ringwatch status` and the demo only lay these rows out.

Cells are finished text, which may quote drivers and peers: escape it for wherever it goes.
"""

from typing import NamedTuple

from ringwatch.model.snapshot import Snapshot
from ringwatch.web.overview.gpus import GpuRow, gpu_rows
from ringwatch.web.overview.lanes import LaneRow, lane_rows, local_ring_status
from ringwatch.web.overview.notices import Notice, failed_collectors, holds
from ringwatch.web.overview.ports import PortRow, port_rows
from ringwatch.web.overview.status import Status
from ringwatch.web.overview.verdict import Verdict, verdict


class Overview(NamedTuple):
    verdict: Verdict
    failed_collectors: list[Notice]
    holds: list[Notice]
    gpus: list[GpuRow]
    local_ring: Status | None
    ports: list[PortRow]
    lanes: list[LaneRow]


def overview(snapshot: Snapshot) -> Overview:
    return Overview(
        verdict=verdict(snapshot),
        failed_collectors=failed_collectors(snapshot),
        holds=holds(snapshot),
        gpus=gpu_rows(snapshot),
        local_ring=local_ring_status(snapshot),
        ports=port_rows(snapshot),
        lanes=lane_rows(snapshot),
    )
