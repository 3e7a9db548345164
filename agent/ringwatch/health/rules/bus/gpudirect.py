"""What keeps a card from reading a GPU's memory directly."""

from ringwatch.health.rule import Facts, Past, Undecided, Verdicts
from ringwatch.model.catalogue import bus as causes
from ringwatch.model.findings import Component
from ringwatch.model.incidental_rdma import incidental_cards

CONSUMER_BRANDS = ("GeForce", "TITAN")  # which have no GPUDirect RDMA


def gpudirect_missing(facts: Facts, _past: Past) -> Verdicts:
    pci = facts.readings.pci
    if pci is None or facts.readings.rdma is None:
        yield Undecided()
    elif pci.gpudirect is False and _could_use_gpudirect(facts):
        yield causes.GPUDIRECT_MISSING.found(
            "nvidia_peermem is not loaded, and the proprietary GPU driver has no DMA-BUF"
        )


def acs_enabled(facts: Facts, _past: Past) -> Verdicts:
    pci = facts.readings.pci
    if pci is None or facts.readings.rdma is None:
        yield Undecided()
        return
    if pci.virtual_machine or any(device.passed_through for device in pci.devices):
        return
    active = _active_cards(facts) if _could_use_gpudirect(facts) else set()
    answers = [card.redirecting_bridges for card in pci.cards if card.address in active]
    if bridges := sorted({bridge for answer in answers for bridge in answer or ()}):
        yield causes.ACS_ENABLED.found(f"ACS redirects peer traffic at {', '.join(bridges)}")
    elif None in answers:
        yield Undecided()


def _could_use_gpudirect(facts: Facts) -> bool:
    models = (part.model for part in facts.parts_of(Component.GPU))
    has_gpus = any(not any(brand in model for brand in CONSUMER_BRANDS) for model in models)
    return has_gpus and bool(_active_cards(facts))


def _active_cards(facts: Facts) -> set[str]:
    pci, rdma = facts.readings.pci, facts.readings.rdma
    ports = rdma.ports if rdma else ()
    active = {port.pci_address for port in ports if port.up}
    return (active - {""} - incidental_cards(facts.readings)) | (pci.cards_in_pods if pci else set())
