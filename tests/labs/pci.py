"""Adds to a sysfs tree what the PCI collector reads, and breaks it as hardware does."""

import shutil
import struct

CHILDREN = ("infiniband", "net")
AER, ACS = 0x0001, 0x000D
ACS_AS_LINUX_SETS_IT = 0x001D


class PciLab:
    def __init__(self, tree):
        self.tree = tree

    def address(self, rdma_device):
        return (self.tree.device(rdma_device) / "device").resolve().name

    def function(self, address):
        return (self.tree.root / "bus/pci/devices" / address).resolve()

    def write(self, path, content):
        path = self.tree.root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.tree.root / ".pci-draft"
        draft.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())
        draft.replace(path)

    def set(self, address, **files):
        for name, content in files.items():
            self.write(self.function(address) / name, content)

    def set_acs(self, address, control=ACS_AS_LINUX_SETS_IT):
        """ACS is the second of the bridge's extended capabilities. With None it has only the first."""
        config = bytearray(4096)
        struct.pack_into("<HH", config, 0, 0x1000, 0xC030)
        struct.pack_into("<I", config, 0x100, AER | 1 << 16 | (0 if control is None else 0x170) << 20)
        struct.pack_into("<IHH", config, 0x170, ACS | 1 << 16, 0x005F, control or 0)
        self.set(address, config=bytes(config))

    def set_answering(self, address, answers):
        self.set(address, config=b"\xb3\x15\x21\x10".ljust(64, b"\0") if answers else b"\xff" * 64)

    def load_gpu_driver(self, *, proprietary):
        self.write("module/nvidia/taint", "POE" if proprietary else "OE")

    def hide_devices(self, address):
        """What is left of a card whose devices are in a pod's namespace."""
        for kind in CHILDREN:
            for child in list(self.function(address).glob(f"{kind}/*")):
                (self.tree.root / "class" / kind / child.name).unlink()
                shutil.rmtree(child)

    def remove_devices(self, address):
        self.hide_devices(address)
        for kind in CHILDREN:
            shutil.rmtree(self.function(address) / kind, ignore_errors=True)

    def bind(self, address, driver):
        self.remove_devices(address)
        link = self.function(address) / "driver"
        link.unlink()
        if driver:
            link.symlink_to(self.tree.root / "bus/pci/drivers" / driver)

    def unplug(self, address):
        self.remove_devices(address)
        folder = self.function(address)
        (self.tree.root / "bus/pci/devices" / address).unlink()
        shutil.rmtree(folder)
