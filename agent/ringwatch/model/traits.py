"""What should be equal on nodes of one kind. Peers exchange it in their profiles."""

from msgspec import Struct

from ringwatch.model.nics import Layouts


class RailTraits(Struct, frozen=True, omit_defaults=True, kw_only=True):
    up: bool | None = None
    mtu: int | None = None
    pci_address: str = ""
    model: str = ""
    firmware: str = ""
    position: str = ""  # which of the node's cards it is, whatever the rail is called
    subnet: str = ""
    by_subnet: bool = False  # the rail is named after that subnet
    fabric: str = ""  # nodes share a ring only if this is equal
    qos: str = ""  # PFC and trust
    extra: bool = False  # the node may well do without it, so it is not counted


class Traits(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """None and the empty string are "not known", and differ from nothing."""

    product: str = ""  # the server's model, or the cloud's instance type
    gpu_model: str = ""
    gpus: int | None = None
    driver: str = ""
    nccl: str = ""
    rails: dict[str, RailTraits] | None = None
    layouts: Layouts = {}
