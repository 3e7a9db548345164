"""What a card's firmware reports to devlink. What its driver logs is `nic_firmware_fault`."""

from ringwatch.health.rule import Facts, Key, Past, Undecided, Values, Verdicts
from ringwatch.health.rules.network.errors import rise_of
from ringwatch.model.catalogue import network as causes
from ringwatch.model.device_names import device_names
from ringwatch.model.findings import Severity
from ringwatch.model.rdma import HealthReporter

WINDOW = 3600


def counters(facts: Facts) -> Values:
    reporters = facts.readings.rdma.reporters if facts.readings.rdma else None
    return ((_key(facts, each), each.errors) for each in reporters or ())


def nic_health_error(facts: Facts, past: Past) -> Verdicts:
    rdma = facts.readings.rdma
    if rdma is None or rdma.reporters is None:
        yield Undecided()
        return
    yield from map(Undecided, rdma.stalled)
    for each in rdma.reporters:
        device, name = key = _key(facts, each)
        # The state alone proves nothing: `fw` never leaves it, and `fw_fatal` can keep it through a reload.
        works = any(port.up for port in rdma.ports if port.pci_address == each.pci_address)
        if each.name == "fw_fatal" and not each.healthy and not works:
            evidence = f"devlink's reporter {name} is in error"
            yield causes.NIC_HEALTH_ERROR.found(evidence, device, severity=Severity.CRITICAL)
        elif rise := rise_of(past, key):
            evidence = f"the error count of devlink's reporter {name} has risen by {rise:.0f} within an hour"
            yield causes.NIC_HEALTH_ERROR.found(evidence, device)


def _key(facts: Facts, reporter: HealthReporter) -> Key:
    address = reporter.pci_address
    return device_names(facts.parts).get(address, address), f"{reporter.name} of pci/{address}"
