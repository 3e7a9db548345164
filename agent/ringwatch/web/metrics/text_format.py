"""Writes gauges and counters as Prometheus text.

The client library's writer gives the same bytes. It checks and escapes each label again every time, which
made it a quarter of the agent's CPU, where a snapshot's labels are nearly always those of the last.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache

from prometheus_client.core import Metric
from prometheus_client.utils import floatToGoString

LABEL_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})
HELP_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n"})
MOST_LABEL_SETS = 4096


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


@lru_cache(MOST_LABEL_SETS)
def _labels(*pairs: tuple[str, str]) -> str:
    inner = ",".join(f'{name}="{value.translate(LABEL_ESCAPES)}"' for name, value in sorted(pairs))
    return f"{{{inner}}}" if inner else ""
