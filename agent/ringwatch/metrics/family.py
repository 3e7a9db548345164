"""The declaration of a metric: its name, help and labels. docs/metrics.md is generated from these."""

from collections.abc import Iterable
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

Sample = tuple[tuple[str, ...], float | None]


@dataclass(frozen=True)
class Family:
    """One metric. A name that ends in `_total` is a counter; any other is a gauge."""

    name: str
    help: str
    labels: tuple[str, ...] = ()

    def of(self, samples: Iterable[Sample]) -> Metric:
        """Build the metric from (label values, value) pairs. None leaves the series out."""
        kind = CounterMetricFamily if self.name.endswith("_total") else GaugeMetricFamily
        metric = kind(f"ringwatch_{self.name}", self.help, labels=self.labels)
        for labels, value in samples:
            if value is not None:
                metric.add_metric(labels, value)
        return metric
