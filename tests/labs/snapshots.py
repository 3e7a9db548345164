"""Small snapshots, for what real agents cannot be brought to say on demand."""

from ringwatch.model.gpu import GpuReading
from ringwatch.model.network import NetdevReading, RdmaReading
from ringwatch.model.rings import Hop, Result, Ring
from ringwatch.model.snapshot import LaneStatus, ProbeRecord, Readings, Snapshot, State

NOW = 1_800_000_000.0
ME = "me:1"


def snapshot(*, gpus=(), ports=(), interfaces=(), **changes):
    gpu = GpuReading(gpus=tuple(gpus))
    readings = Readings(
        gpu=gpu, rdma=RdmaReading(ports=tuple(ports)), netdev=NetdevReading(interfaces=tuple(interfaces))
    )
    usual = {
        "findings": (), "node": "gpu01", "member": ME, "version": "1", "time": NOW, "members": 4, "holds": {},
        "backends": (), "rails": (), "lanes": (lane(),), "collectors": (), "readings": readings,
        "known_gpus": gpu,
    }  # fmt: skip
    return Snapshot(**usual | changes)


def lane(state=State.OK, **changes):
    usual = {
        "backend": "rdma", "rail": "0", "device": "mlx5_0", "state": state, "why_unknown": None, "faults": (),
        "results": {}, "skips": {}, "bandwidth_bytes_per_second": None, "latency_seconds": None,
        "last_success": None, "transport": "", "gpudirect": None, "history": (),
    }  # fmt: skip
    return LaneStatus(**usual | changes)


def probe(partners, result=Result.OK, *, age=5, error=""):
    """A ring of this node and `partners`, which is {member: node}, in the order of sending."""
    nodes = {ME: "gpu01", **partners}
    members = list(nodes)
    hops = tuple(
        Hop(sender=sender, receiver=receiver, result=result, phase="hop", error=error)
        for sender, receiver in zip(members, [*members[1:], ME], strict=True)
    )
    return ProbeRecord(time=NOW - age, result=result, ring=Ring(hops=hops, nodes=nodes))
