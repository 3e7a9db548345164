"""Renders a snapshot as Prometheus text."""

from collections.abc import Callable, Collection, Iterable, Iterator

from prometheus_client.core import Metric

from ringwatch.model.snapshot import Snapshot
from ringwatch.web.metrics.agent import agent_metrics
from ringwatch.web.metrics.dcgm import dcgm_metrics
from ringwatch.web.metrics.gpu import gpu_metrics
from ringwatch.web.metrics.kernel import kernel_metrics
from ringwatch.web.metrics.local_ring import local_ring_metrics
from ringwatch.web.metrics.netdev import netdev_metrics
from ringwatch.web.metrics.owners import owner_metrics
from ringwatch.web.metrics.pci import pci_metrics
from ringwatch.web.metrics.rdma import rdma_metrics
from ringwatch.web.metrics.rings import ring_metrics
from ringwatch.web.metrics.text_format import texts

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Section = Callable[..., Iterable[Metric]]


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
