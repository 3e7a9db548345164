"""The metrics of RDMA ports."""

from collections.abc import Callable, Collection, Iterable, Mapping

from prometheus_client.core import Metric

from ringwatch.metrics.family import Family
from ringwatch.model.network import (
    RdmaPort,
    RdmaReading,
    congestion,
    errors,
    receive_bytes,
    receive_packets,
    transmit_bytes,
    transmit_packets,
)

PORT = ("device", "port")
COUNTER = (*PORT, "counter")

INFO = Family(
    "rdma_port_info",
    "The port's interface, rail and link layer, and the class, service level and partition that probes use.",
    (*PORT, "netdev", "rail", "link_layer", "traffic_class", "service_level", "pkey"),
)
STATE = Family(
    "rdma_port_state_info",
    "The port's states, as the kernel names them. INIT with LinkUp means no subnet manager.",
    (*PORT, "state", "physical_state"),
)
UP = Family("rdma_port_up", "1 if the port is active.", PORT)
RATE = Family("rdma_port_rate_bytes_per_second", "The link's rate. It means nothing while down.", PORT)
RECEIVE_BYTES = Family("rdma_port_receive_bytes_total", "Bytes received.", PORT)
TRANSMIT_BYTES = Family("rdma_port_transmit_bytes_total", "Bytes sent.", PORT)
RECEIVE_PACKETS = Family("rdma_port_receive_packets_total", "Packets received.", PORT)
TRANSMIT_PACKETS = Family("rdma_port_transmit_packets_total", "Packets sent.", PORT)
ERRORS = Family(
    "rdma_port_errors_total",
    "Errors, drops and resends, by the name of the sysfs file. The detail `counters` adds the rarer ones.",
    COUNTER,
)
CONGESTION = Family(
    "rdma_port_congestion_total",
    "Flow control at work, which is normal under load. port_xmit_wait is in ticks, the others in events.",
    COUNTER,
)
SATURATED = Family(
    "rdma_port_saturated", "1 while a counter is stopped at its ceiling, so that its rate reads 0.", COUNTER
)
DEVICE_INFO = Family(
    "rdma_device_info",
    "The card behind the device.",
    ("device", "pci_address", "model", "driver", "firmware"),
)
STALLED = Family(
    "rdma_device_stalled",
    "1 if a read of the device has not returned, so that some or all of its values are absent.",
    ("device",),
)
READ_ERRORS = Family(
    "rdma_device_read_errors_total", "Reads of the device's sysfs files that gave no value.", ("device",)
)


def rdma_metrics(
    reading: RdmaReading, rails: Mapping[tuple[str, int], str], detail: Collection[str] = ()
) -> Iterable[Metric]:
    ports, every_counter = reading.ports, "counters" in detail

    def per_port(family: Family, value: Callable[[RdmaPort], float | None]) -> Metric:
        return family.of((_labels(port), value(port)) for port in ports)

    def per_counter(family: Family, values: Callable[[RdmaPort], Mapping[str, int]]) -> Metric:
        return family.of(
            (_labels(port, name), value) for port in ports for name, value in values(port).items()
        )

    def info(port: RdmaPort) -> tuple[str, ...]:
        traffic = str(port.traffic_class), str(port.service_level), port.pkey
        return _labels(port, port.netdev, rails.get((port.device, port.port), ""), port.link_layer, *traffic)

    yield INFO.of((info(port), 1) for port in ports)
    yield STATE.of((_labels(port, port.state, port.physical_state), 1) for port in ports if port.state)
    yield per_port(UP, lambda port: port.up)
    yield per_port(RATE, lambda port: port.rate_bytes_per_second)
    yield per_port(RECEIVE_BYTES, receive_bytes)
    yield per_port(TRANSMIT_BYTES, transmit_bytes)
    yield per_port(RECEIVE_PACKETS, receive_packets)
    yield per_port(TRANSMIT_PACKETS, transmit_packets)
    yield per_counter(ERRORS, lambda port: errors(port, every=every_counter))
    yield per_counter(CONGESTION, lambda port: congestion(port, every=every_counter))
    yield per_counter(SATURATED, lambda port: dict.fromkeys(port.saturated_counters, 1))
    yield from _device_metrics(reading)


def _device_metrics(reading: RdmaReading) -> Iterable[Metric]:
    one_port_each = {port.device: port for port in reading.ports}
    yield DEVICE_INFO.of(
        ((device, port.pci_address, port.model, port.driver, port.firmware), 1)
        for device, port in one_port_each.items()
    )
    stalled = [*reading.stalled, *reading.blocked]
    yield STALLED.of(((device,), device in stalled) for device in dict.fromkeys([*one_port_each, *stalled]))
    yield READ_ERRORS.of(((device,), errors) for device, errors in reading.read_errors.items())


def _labels(port: RdmaPort, *more: str) -> tuple[str, ...]:
    return (port.device, str(port.port), *more)
