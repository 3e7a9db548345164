"""The tables of GPUs and ports."""

from collections import Counter

from ringwatch.model.snapshot import Snapshot
from ringwatch.web.overview import Overview
from ringwatch.web.overview.gpus import GpuRow
from ringwatch.web.overview.ports import PortRow
from ringwatch.web.overview.units import ABSENT
from ringwatch.web.page.markup import Content, Html, tag
from ringwatch.web.page.parts import Column, badge, nothing, section, table

GPU_COLUMNS: list[Column[GpuRow]] = [
    Column("GPU", lambda gpu: tag("span", str(gpu.number), title=gpu.uuid or None)),
    Column("State", lambda gpu: badge(gpu.status), "state"),
    Column("Temp", lambda gpu: gpu.temperature.replace(" C", " °C"), "number"),
    Column("Power", lambda gpu: gpu.power, "number"),
    Column("Memory", lambda gpu: gpu.memory, "number"),
    Column("Busy", lambda gpu: gpu.utilization, "number"),
    Column("Owner", lambda gpu: _lines(gpu.owners), "prose"),
]
PORT_COLUMNS: list[Column[PortRow]] = [
    Column("Port", lambda port: port.name),
    Column("State", lambda port: badge(port.status), "state"),
    Column("Link", lambda port: port.link),
    Column("Rate", lambda port: port.rate, "number"),
    Column("Rail", lambda port: port.rail),
    Column("Kind", lambda port: port.kind),
    Column("Cable", lambda port: port.cable),
    Column("Errors so far", lambda port: _lines(port.errors), "prose"),
]


def gpus_section(snapshot: Snapshot, view: Overview) -> Html:
    if not view.gpus:
        why = "This node has no GPU." if snapshot.readings.gpu else "The GPUs, if any, are not being read."
        return section("gpus", "GPUs", nothing(why))
    models = Counter(gpu.model for gpu in view.gpus if gpu.model != ABSENT)
    facts = [f"{count} \N{MULTIPLICATION SIGN} {model}" for model, count in models.items()]
    if driver := snapshot.known_gpus.driver_version:
        facts.append(f"driver {driver}")
    ring = tag("p", "Ring among them: ", badge(view.local_ring), class_="foot") if view.local_ring else None
    rows = table(GPU_COLUMNS, view.gpus, lambda gpu: str(gpu.number))
    return section("gpus", "GPUs", rows, ring, note=", ".join(facts))


def ports_section(snapshot: Snapshot, view: Overview) -> Html:
    if not view.ports:
        is_read = snapshot.readings.rdma and snapshot.readings.netdev
        why = "This node has no port to watch." if is_read else "The ports, if any, are not being read."
        return section("ports", "Ports", nothing(why))
    return section("ports", "Ports", table(PORT_COLUMNS, view.ports, lambda port: port.name))


def _lines(texts: tuple[str, ...]) -> Content:
    return [tag("div", text) for text in texts] or ABSENT
