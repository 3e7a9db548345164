"""Builds folders that stand for /sys, laid out and spelled as a real kernel does it."""

import contextlib
import ipaddress
import os
import shutil
import zlib
from pathlib import Path

COUNTERS = (
    "VL15_dropped", "excessive_buffer_overrun_errors", "link_downed", "link_error_recovery",
    "local_link_integrity_errors", "multicast_rcv_packets", "multicast_xmit_packets",
    "port_rcv_constraint_errors", "port_rcv_data", "port_rcv_errors", "port_rcv_packets",
    "port_rcv_remote_physical_errors", "port_rcv_switch_relay_errors", "port_xmit_constraint_errors",
    "port_xmit_data", "port_xmit_discards", "port_xmit_packets", "port_xmit_wait", "symbol_error",
    "unicast_rcv_packets", "unicast_xmit_packets",
)  # fmt: skip
HW_COUNTERS = (
    "duplicate_request", "implied_nak_seq_err", "local_ack_timeout_err", "out_of_buffer", "out_of_sequence",
    "packet_seq_err", "req_cqe_error", "req_cqe_flush_error", "req_remote_access_errors",
    "req_remote_invalid_request", "req_rnr_retries_exceeded", "req_transport_retries_exceeded",
    "resp_cqe_error", "resp_cqe_flush_error", "resp_local_length_error", "resp_remote_access_errors",
    "rnr_nak_retry_err", "roce_adp_retrans", "roce_adp_retrans_to", "roce_slow_restart",
    "roce_slow_restart_cnps", "roce_slow_restart_trans", "rx_atomic_requests", "rx_dct_connect",
    "rx_icrc_encapsulated", "rx_read_requests", "rx_write_requests",
)  # fmt: skip
ROCE_HW_COUNTERS = ("np_cnp_sent", "np_ecn_marked_roce_packets", "rp_cnp_handled", "rp_cnp_ignored")
GID_SLOTS = {"Ethernet": 255, "InfiniBand": 8}
ROCE_V1, ROCE_V2 = "IB/RoCE v1", "RoCE v2"
H100_INFINIBAND = ("mlx5_0", "mlx5_1", "mlx5_4", "mlx5_5", "mlx5_6", "mlx5_7", "mlx5_8", "mlx5_9")


class SysfsTree:
    """An agent may read the tree meanwhile: files are replaced whole, and a device is listed last.

    A `pci_address` may follow the bridges above it, as in `0000:15:01.0/0000:16:00.0/0000:18:00.0`.
    """

    def __init__(self, root):
        self.root = Path(root)
        (self.root / "bus/pci/devices").mkdir(parents=True, exist_ok=True)

    def add_pci_function(self, pci_address, *, vendor, device, pci_class, driver=None, numa_node=0):
        *bridges, address = pci_address.split("/")
        folder = self.root / "devices" / f"pci{pci_address[:7]}"
        for bridge in bridges:
            folder /= bridge
            if not folder.exists():
                self._describe_function(folder, "0x1000", "0xc030", "0x060400", "pcieport", numa_node)
        self._describe_function(folder / address, vendor, device, pci_class, driver, numa_node)
        return folder / address

    def add_gpu(self, pci_address, *, numa_node=0):
        return self.add_pci_function(
            pci_address,
            vendor="0x10de",
            device="0x2330",
            pci_class="0x030200",
            driver="nvidia",
            numa_node=numa_node,
        )

    def add_rdma_device(
        self,
        name,
        *,
        pci_address,
        link_layer="InfiniBand",
        netdev=None,
        ipv4=None,
        up=True,
        ports=1,
        rate="400 Gb/sec (4X NDR)",
        board_id="MT_0000000838",
        driver="mlx5_core",
        subnet_prefix="fe80:0000:0000:0000",
        numa_node=0,
        physical_function=None,
        management=False,
        pci_id=None,
        pkeys=("0xffff",),
    ):
        """Add a ConnectX-7 with its counters at zero, and return its folder.

        With `pci_address` None it is a software device. `physical_function`, the address of another
        function, makes it a host's VF. `management` marks its VPD as an NVSwitch management port's.
        """
        if pci_address is None:
            folder = self.root / "devices/virtual/infiniband" / name
        else:
            function = self.add_pci_function(
                pci_address,
                vendor="0x15b3",
                device=pci_id or ("0x101e" if physical_function else "0x1021"),
                pci_class="0x020700" if link_layer == "InfiniBand" else "0x020000",
                driver=driver,
                numa_node=numa_node,
            )
            folder = function / "infiniband" / name
            _link(folder / "device", function)
            _replace(function / "vpd", _vital_product_data(serial_of(function.name), management))
            if physical_function:
                _link(function / "physfn", function.with_name(physical_function))
            if netdev:
                self.add_netdev(netdev, function)
        _write(folder, node_type="1: CA", fw_ver="28.41.1000", hca_type="MT4129", board_id=board_id)
        for number in range(1, ports + 1):
            port = folder / "ports" / str(number)
            _fill_port(port, link_layer, rate, up)
            _write(port / "pkeys", **{str(slot): pkey for slot, pkey in enumerate([*pkeys, "0x0000"])})
            guid = f"a288:c2ff:fe{number:02x}:{zlib.crc32(bytes(folder)) & 0xFFFF:04x}"
            _fill_gid_table(port, link_layer, f"{subnet_prefix}:{guid}", netdev or "eth0", ipv4)
        if link_layer == "Ethernet":
            self.add_virtual_netdev(netdev or "eth0")
        _link(self.device(name), folder)
        return folder

    def add_verbs(self, name):
        """Do what ib_uverbs does for a device on a card."""
        function = (self.device(name) / "device").resolve()
        _write(
            function / f"infiniband_verbs/uverbs{len(list(self.device(name).parent.iterdir())) - 1}",
            ibdev=name,
        )

    def add_connectx8(self, name, smi, *, pci_address, planes=4, verbs=True, **options):
        """Add an XDR port, and its SMI device `smi`, which has a port for each plane and no verbs."""
        card = {"pci_address": pci_address, "pci_id": "0x1023", "board_id": "MT_0000001167"}
        folder = self.add_rdma_device(name, **card | {"rate": "800 Gb/sec (4X XDR)"} | options)
        if verbs:
            self.add_verbs(name)
        self.add_rdma_device(smi, **card, ports=planes, rate="200 Gb/sec (1X XDR)")
        return folder

    def add_switchdev_device(self, name, *, pci_address, uplinks, vfs=1, bond=False):
        """Add a ConnectX-8 in switchdev mode, and return its uplinks' port numbers.

        `uplinks` names an interface for each plane, and each plane is a function from `pci_address` up.
        A plane has a port for its function, for each VF, and last for its uplink. In a `bond` only the
        first has one for its uplink. The representors are named UPLINK_0, UPLINK_1 and so on.
        """
        each_plane = vfs + 2
        total = each_plane * len(uplinks) - (len(uplinks) - 1 if bond else 0)
        card = {"link_layer": "Ethernet", "pci_id": "0x1023", "board_id": "MT_0000001167"}
        self.add_rdma_device(
            name, pci_address=pci_address, netdev=uplinks[0], ports=total, rate="200 Gb/sec (2X NDR)", **card
        )
        for plane, uplink in enumerate(uplinks):
            function = self.add_pci_function(
                f"{pci_address[:-1]}{plane}",
                vendor="0x15b3",
                device="0x1023",
                pci_class="0x020000",
                driver="mlx5_core",
            )
            (function / f"mlx5_core.eth.{plane}").mkdir(exist_ok=True)
            self.add_netdev(uplink, function, phys_port_name=f"p{plane}")
            if bond:
                (function / "net" / uplink / "bonding_slave").mkdir()
            for vf in range(vfs):
                self.add_netdev(f"{uplink}_{vf}", function, phys_port_name=f"pf{plane}vf{vf}")
        for number in range(1, total + 1):
            shutil.rmtree(self.port(name, number) / "gids")
            shutil.rmtree(self.port(name, number) / "gid_attrs")
            if number % each_plane == 1 and (
                number == 1 or not bond
            ):  # A host's own function has no representor.
                _write(self.port(name, number), state="1: DOWN", phys_state="3: Disabled")
        return [each_plane] if bond else list(range(each_plane, total + 1, each_plane))

    def add_virtual_function(self, name, of, number=0, **options):
        """Add a VF of the device `of`, as its host sees it."""
        function = (self.device(of) / "device").resolve()
        bridges = [each.name for each in reversed(function.parents) if each.name.count(":") == 2]
        address = f"{function.name[:-4]}{1 + number // 8:02x}.{number % 8}"
        link_layer = (self.port(of) / "link_layer").read_text().strip()
        return self.add_rdma_device(
            name,
            pci_address="/".join([*bridges, address]),
            physical_function=function.name,
            link_layer=link_layer,
            **options,
        )

    def add_netdev(self, name, parent, *, port=1, **files):
        """Add an interface under the folder of the device that it belongs to."""
        folder = parent / "net" / name
        _write(folder, dev_port=port - 1, **files)
        _link(folder / "device", parent)
        (self.root / "class/net" / name).unlink(missing_ok=True)
        _link(self.root / "class/net" / name, folder)

    def add_virtual_netdev(self, name):
        """Add a VLAN, a bond or the like, unless the host has an interface of that name."""
        folder = self.root / "devices/virtual/net" / name
        folder.mkdir(parents=True, exist_ok=True)
        _link(self.root / "class/net" / name, folder)

    def mirror_netdev(self, name, pid):
        """Give an interface the attributes, and the live statistics, of its namesake in a process's /sys."""
        folder, real = (
            (self.root / "class/net" / name).resolve(),
            Path(f"/proc/{pid}/root/sys/class/net", name),
        )
        for attribute in real.iterdir():
            with contextlib.suppress(OSError):  # folders, and what the driver does not support
                _replace(folder / attribute.name, attribute.read_bytes())
        (folder / "statistics").symlink_to(f"/sys/class/net/{name}/statistics")

    def h100_node(self):
        """Add eight InfiniBand ports, each on a PCIe switch with a GPU, and one RoCE bond.

        Traffic differs on every port, so that mixed-up devices show. Error counters stay at zero.
        """
        for position, name in enumerate(H100_INFINIBAND):
            bus, numa_node = 0x10 + 0x18 * position, position // 4
            switch = f"0000:{bus:02x}:01.0/0000:{bus + 1:02x}:00.0/0000:{bus + 2:02x}"
            self.add_gpu(f"{switch}:00.0/0000:{bus + 3:02x}:00.0", numa_node=numa_node)
            card = f"{switch}:01.0/0000:{bus + 4:02x}:00.0"
            self.add_rdma_device(name, pci_address=card, netdev=f"ib{position}", numa_node=numa_node)
        self.add_rdma_device(
            "mlx5_bond_0",
            pci_address="0000:e0:01.0/0000:e1:00.0",
            link_layer="Ethernet",
            netdev="bond0",
            ipv4="10.152.0.12",
            rate="200 Gb/sec (4X HDR)",
            board_id="MT_0000000834",
        )
        traffic = [counter for counter in COUNTERS if counter.endswith(("_data", "_packets", "_wait"))]
        for position, name in enumerate([*H100_INFINIBAND, "mlx5_bond_0"], start=1):
            for offset, counter in enumerate(traffic):
                self.set_counter(name, counter, position * 1_000_000 + offset)
        return self

    def device(self, name):
        return self.root / "class/infiniband" / name

    def port(self, name, port=1):
        return self.device(name) / "ports" / str(port)

    def set_port_state(self, name, up, port=1):
        _write_state(self.port(name, port), up)

    def set_counter(self, name, counter, value, port=1):
        """Write to counters/ if the kernel has that name there, else to hw_counters/."""
        folder = "counters" if counter in COUNTERS else "hw_counters"
        self.set_port_file(name, f"{folder}/{counter}", value, port)

    def set_port_file(self, name, file, value, port=1):
        _write(self.port(name, port), **{file: value})

    def set_gid(self, name, slot, address, *, netdev="eth0", kind=ROCE_V2, port=1):
        """Put an IP address into a slot of a RoCE port's table. None empties the slot."""
        if address:
            self.add_virtual_netdev(netdev)
        _write_gid(self.port(name, port), slot, address, netdev, kind)

    def add_pod_gids(self, name, address, *, netdev="net1", port=1):
        """List a pod's macvlan in the lowest free slots: its link-local address, then `address`."""
        folder = self.port(name, port)
        free = (slot for slot in range(255) if not (folder / f"gid_attrs/types/{slot}").exists())
        for each in (f"fe80::b8:ff:fe00:{zlib.crc32(address.encode()) & 0xFFFF:x}", address):
            for kind in (ROCE_V1, ROCE_V2):
                _write_gid(folder, next(free), each, netdev, kind)

    def remove_device(self, name):
        folder = self.device(name).resolve()
        self.device(name).unlink()
        shutil.rmtree(folder)

    def _describe_function(self, folder, vendor, device, pci_class, driver, numa_node):
        _write(folder, vendor=vendor, device=device, numa_node=numa_node, **{"class": pci_class})
        _write(folder, current_link_speed="32.0 GT/s PCIe", max_link_speed="32.0 GT/s PCIe")
        _write(folder, current_link_width=16, max_link_width=16)
        if driver:
            _link(self.root / "bus/pci/drivers" / driver / folder.name, folder)
            _link(folder / "driver", self.root / "bus/pci/drivers" / driver)
        _link(self.root / "bus/pci/devices" / folder.name, folder)


def serial_of(pci_address):
    """The functions of one card share it."""
    return f"MT2330X{pci_address[5:7].upper()}{pci_address[8:10].upper()}"


@contextlib.contextmanager
def blocked(path):
    """Turn a file into a FIFO, on which a read blocks. Yields a function that puts the file back early."""
    original, fifo, draft = (path.parent.parent / f".{path.name}.{role}" for role in ("file", "fifo", "new"))
    os.link(path, original)
    os.mkfifo(fifo)
    os.link(fifo, draft)
    draft.replace(path)

    def release():
        if original.exists():
            original.replace(path)
            os.close(os.open(fifo, os.O_RDWR))
            fifo.unlink()

    try:
        yield release
    finally:
        release()


def _fill_port(port, link_layer, rate, up):
    roce = link_layer == "Ethernet"
    _write(port, link_layer=link_layer, rate=rate)
    _write(port, lid="0x0" if roce else "0x2a", sm_lid="0x0" if roce else "0x1")
    _write_state(port, up)
    _write(port / "counters", **dict.fromkeys(COUNTERS, 0))
    hw_counters = HW_COUNTERS + ROCE_HW_COUNTERS if roce else HW_COUNTERS
    _write(port / "hw_counters", lifespan=12, **dict.fromkeys(hw_counters, 0))


def _write_state(port, up):
    _write(port, phys_state="5: LinkUp" if up else "2: Polling", state="4: ACTIVE" if up else "1: DOWN")


def _fill_gid_table(port, link_layer, default_gid, netdev, ipv4):
    empty = ipaddress.IPv6Address(0).exploded
    _write(port / "gids", **{str(slot): empty for slot in range(GID_SLOTS.get(link_layer, 1))})
    if link_layer != "Ethernet":
        _write(port / "gids", **{"0": default_gid})
        return
    for pair, address in enumerate([default_gid, ipv4] if ipv4 else [default_gid]):
        _write_gid(port, 2 * pair, address, netdev, ROCE_V1)
        _write_gid(port, 2 * pair + 1, address, netdev, ROCE_V2)


def _write_gid(port, slot, address, netdev, kind):
    attributes = {f"gid_attrs/types/{slot}": kind, f"gid_attrs/ndevs/{slot}": netdev}
    if address:
        _write(port, **attributes)
    parsed = ipaddress.ip_interface(address or "::").ip
    packed = parsed.packed if parsed.version == 6 else bytes(10) + b"\xff\xff" + parsed.packed
    _write(port / "gids", **{str(slot): packed.hex(":", 2)})
    if not address:
        # The kernel has these files and fails their reads with EINVAL, which a plain file cannot do.
        for file in attributes:
            (port / file).unlink(missing_ok=True)


def _vital_product_data(serial, management):
    """An identifier, a read-only section with fields that are padded with spaces, and the end tag."""
    name = b"NVIDIA ConnectX-7"
    text = b"MLX:MN=MLNX:CSKU=V2:UUID=V3:PCI=V0:" + (b"SMDL=SW_MNG" if management else b"MODL=CX755106A")
    fields = {b"PN": b"MCX75310AAS-NEAT ", b"SN": serial.encode().ljust(24), b"VA": text}
    section = b"".join(keyword + bytes([len(value)]) + value for keyword, value in fields.items())
    return b"\x82%b%b\x90%b%b\x78" % (
        len(name).to_bytes(2, "little"),
        name,
        len(section).to_bytes(2, "little"),
        section,
    )


def _write(folder, /, **files):
    for name, value in files.items():
        _replace(folder / name, f"{value}\n".encode())


def _replace(path, content):
    # The draft lies one folder up, where no reader takes it for a counter or a slot.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.parent.parent / ".draft"
    draft.write_bytes(content)
    draft.replace(path)


def _link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.is_symlink():
        # The kernel names the target even when it is a parent: `../../../0000:18:00.0`, never `../..`.
        path.symlink_to(Path(os.path.relpath(target.parent, path.parent), target.name))
