"""Builds what an agent gives the cluster's page: a public report, and its activity, which needs a token."""

import heapq
from collections.abc import Sequence

from msgspec.structs import replace

from ringwatch.api.messages import JobBrief, NodeActivity, NodeReport, PlacedFinding
from ringwatch.history.parts import serial_of
from ringwatch.model.findings import Finding, Level
from ringwatch.model.history import Event
from ringwatch.model.snapshot import Snapshot
from ringwatch.views.fabric import fabric_reply
from ringwatch.views.history import happened
from ringwatch.views.summary import verdict

MAX_EVENTS, EVENTS_SEARCHED = 16, 256
MAX_TEXT = 200


def node_report(snapshot: Snapshot, activity: int) -> NodeReport:
    judged, fabric = verdict(snapshot), fabric_reply(snapshot)
    ports = {port.rail: port for port in fabric.ports}
    serials = {name: serial_of(part) for part in snapshot.parts for name in (part.pci_address, part.device)}
    serials |= {port.netdev: port.serial for port in snapshot.readings.ports if port.netdev and port.serial}
    gpus = {name: gpu.index for gpu in snapshot.known_gpus.every for name in (gpu.uuid, gpu.pci_address)}

    def placed(finding: Finding) -> PlacedFinding:
        device = finding.device
        port = next((ports[rail] for rail in snapshot.rails_of(finding)), None)
        return PlacedFinding(
            finding=finding,
            label=f"GPU {gpus[device]}" if device and device in gpus else finding.place,
            serial=serials.get(device, "") if device else "",
            switch=port.switch if port else "",
            switch_port=port.switch_port if port else "",
            # The history may have changed the fix since the fitness was judged.
            is_shared=any(
                (each.cause, each.place) == (finding.cause, finding.place) for each in snapshot.fitness.shared
            ),
        )

    return NodeReport(
        findings=tuple(map(placed, snapshot.findings)),
        node=snapshot.node,
        slurm_name=snapshot.slurm_name,
        group=snapshot.group,
        level=judged.level,
        is_blind=verdict(replace(snapshot, findings=())).level is Level.UNKNOWN,
        caveats=judged.caveats,
        silence=snapshot.silence,
        ports=fabric.ports,
        leaves=tuple(replace(leaf, known=None) for leaf in fabric.leaves),
        serials=tuple(sorted(set(serials.values()) - {""})),
        activity=activity,
    )


def node_activity(snapshot: Snapshot, events: Sequence[Event]) -> NodeActivity:
    """Return the node's jobs and latest events, in a size that does not grow with the jobs."""
    latest = heapq.nlargest(MAX_EVENTS, events[-EVENTS_SEARCHED:], key=happened)
    return NodeActivity(
        jobs=tuple(
            JobBrief(name=job.name, nodes=len(job.nodes), state=job.state, detail=job.detail)
            for job in snapshot.jobs
            if not job.ended
        ),
        events=tuple(replace(each, text=each.text[:MAX_TEXT], boot="", kernel_lines=()) for each in latest),
    )
