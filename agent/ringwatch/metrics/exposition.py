"""Renders a snapshot as Prometheus text."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache

from prometheus_client.core import Metric
from prometheus_client.utils import floatToGoString

from ringwatch.metrics.agent import agent_metrics
from ringwatch.metrics.dcgm import dcgm_metrics
from ringwatch.metrics.gpu import gpu_metrics, owner_metrics
from ringwatch.metrics.kmsg import kernel_metrics
from ringwatch.metrics.netdev import netdev_metrics
from ringwatch.metrics.pci import pci_metrics
from ringwatch.metrics.rdma import rdma_metrics
from ringwatch.metrics.rings import local_ring_metrics, ring_metrics
from ringwatch.model.snapshot import Snapshot

LABEL_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})
HELP_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n"})
MAX_LABEL_SETS = 4096


CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Section = Callable[..., Iterable[Metric]]


# MERGED: Writes gauges and counters as Prometheus text.
# MERGED:
# MERGED: The client library's writer gives the same bytes. It checks and escapes each label again every time, which
# MERGED: made it a quarter of the agent's CPU, where a snapshot's labels are nearly always those of the last.


def texts(metrics: Iterable[Metric]) -> Iterator[bytes]:
    """One for each metric that has a series."""
    return ("".join(_lines(metric)).encode(errors="replace") for metric in metrics if metric.samples)


def _lines(metric: Metric) -> Iterator[str]:
    name = f"{metric.name}_total" if metric.type == "counter" else metric.name
    kind = "untyped" if metric.type == "unknown" else metric.type
    yield f"# HELP {name} {metric.documentation.translate(HELP_ESCAPES)}\n# TYPE {name} {kind}\n"
    for sample in metric.samples:
        labels = _labels(*sample.labels.items())
        yield f"{name}{labels} {floatToGoString(sample.value)}\n"  # type: ignore[no-untyped-call]


@lru_cache(MAX_LABEL_SETS)
def _labels(*pairs: tuple[str, str]) -> str:
    inner = ",".join(f'{name}="{value.translate(LABEL_ESCAPES)}"' for name, value in sorted(pairs))
    return f"{{{inner}}}" if inner else ""


class Renderer:
    def __init__(self, detail: Collection[str] = (), *, dcgm: bool = False) -> None:
        self._detail = detail
        self._dcgm = dcgm
        self._sections: dict[Section, tuple[tuple[object, ...], list[bytes]]] = {}

    def render(self, snapshot: Snapshot) -> Iterator[bytes]:
        """In pieces, each of which is little work."""
        readings = snapshot.readings
        yield from texts(agent_metrics(snapshot))
        yield from self._section(ring_metrics, snapshot.lanes)
        if snapshot.local_ring:
            yield from texts(local_ring_metrics(snapshot.local_ring))
        if readings.gpu:
            yield from self._section(gpu_metrics, readings.gpu, self._detail)
        yield from texts(owner_metrics(snapshot))
        if self._dcgm:
            yield from texts(dcgm_metrics(snapshot))
        yield from texts(kernel_metrics(snapshot))
        yield from texts(pci_metrics(snapshot))
        if readings.rdma:
            rails = {(rail.device, rail.port): rail.name for rail in snapshot.rails if rail.port is not None}
            yield from self._section(rdma_metrics, readings.rdma, rails, self._detail)
        if readings.netdev:
            yield from self._section(netdev_metrics, readings.netdev, self._detail)

    def _section(self, metrics: Section, *inputs: object) -> Iterator[bytes]:
        """Rings and readings change at different times, so most of a snapshot is as in the last one."""
        last = self._sections.get(metrics)
        pieces = []
        for piece in last[1] if last and last[0] == inputs else texts(metrics(*inputs)):
            pieces.append(piece)
            yield piece
        self._sections[metrics] = inputs, pieces
