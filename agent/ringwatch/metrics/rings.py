"""The metrics of the rings between nodes, by lane, and of the NCCL ring among the node's own GPUs."""

from collections.abc import Iterable, Sequence

from prometheus_client.core import Metric

from ringwatch.metrics.family import Family
from ringwatch.model.rings import Result
from ringwatch.model.snapshot import LaneStatus, LocalRingStatus, State

LANE = ("backend", "rail", "device")

STATE = Family("ring_state", "1 for the lane's state, 0 for the others.", (*LANE, "state"))
FAULT = Family(
    "ring_fault", "1 while the fault holds, on the node that it concerns.", (*LANE, "kind", "scope", "peer")
)
UNKNOWN = Family(
    "ring_unknown_info", "1 while the lane's state is unknown, with the reason.", (*LANE, "reason")
)
PROBES = Family(
    "ring_probes_total",
    f"Probes, by the worse of this node's two hops: {', '.join(Result)}.",
    (*LANE, "result"),
)
SKIPS = Family("ring_skips_total", "Probes that did not run or did not count, by reason.", (*LANE, "reason"))
BANDWIDTH = Family(
    "ring_bandwidth_bytes_per_second",
    "What the slower of this node's two hops reached in the last small probe; not the link's capacity.",
    LANE,
)
LATENCY = Family("ring_latency_seconds", "A small message's round trip in the last probe.", LANE)
LAST_SUCCESS = Family("ring_last_success_timestamp_seconds", "When a probe last passed.", LANE)
TRANSPORT = Family(
    "ring_transport_info", "Always 1, with the network that NCCL's log names.", (*LANE, "transport")
)
GPUDIRECT = Family("ring_gpudirect", "1 if NCCL's log shows GPUDirect RDMA on every channel.", LANE)

LOCAL_STATES = State.OK, State.FAULTY, State.UNKNOWN

LOCAL_STATE = Family(
    "local_ring_state", "1 for the state of the ring among the node's GPUs, 0 for the others.", ("state",)
)
LOCAL_UNKNOWN = Family(
    "local_ring_unknown_info", "1 while that state is unknown, with the reason.", ("reason",)
)
LOCAL_RUNS = Family("local_ring_runs_total", "Runs of that ring. A whole search counts as one.", ("result",))
LOCAL_LAST_SUCCESS = Family("local_ring_last_success_timestamp_seconds", "When that ring last passed.")


def ring_metrics(statuses: Sequence[LaneStatus]) -> Iterable[Metric]:
    lanes = [((lane.backend, lane.rail, lane.device), lane) for lane in statuses]
    faults = ((*labels, f.kind, f.scope, f.peer) for labels, lane in lanes for f in lane.faults)
    return [
        STATE.of(((*labels, state), lane.state is state) for labels, lane in lanes for state in State),
        FAULT.of((labels, 1) for labels in dict.fromkeys(faults)),
        UNKNOWN.of(((*labels, lane.why_unknown.reason), 1) for labels, lane in lanes if lane.why_unknown),
        PROBES.of(((*labels, result), n) for labels, lane in lanes for result, n in lane.results.items()),
        SKIPS.of(((*labels, reason), n) for labels, lane in lanes for reason, n in lane.skips.items()),
        BANDWIDTH.of((labels, lane.bandwidth_bytes_per_second) for labels, lane in lanes),
        LATENCY.of((labels, lane.latency_seconds) for labels, lane in lanes),
        LAST_SUCCESS.of((labels, lane.last_success) for labels, lane in lanes),
        TRANSPORT.of(((*labels, lane.transport), 1) for labels, lane in lanes if lane.transport),
        GPUDIRECT.of((labels, lane.gpudirect) for labels, lane in lanes),
    ]


def local_ring_metrics(status: LocalRingStatus) -> Iterable[Metric]:
    return [
        LOCAL_STATE.of(((state,), status.state is state) for state in LOCAL_STATES),
        LOCAL_UNKNOWN.of([((status.why_unknown.reason,), 1)] if status.why_unknown else []),
        LOCAL_RUNS.of(((result,), count) for result, count in status.results.items()),
        LOCAL_LAST_SUCCESS.of([((), status.last_success)]),
    ]
