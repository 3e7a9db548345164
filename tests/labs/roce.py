"""Soft-RoCE devices on one switch, in a guest that runs Debian's kernel. Only the card is not real.

    rxe0 - eth0 (10.77.0.1) - sw0 -+
    rxe1 - eth1 (10.77.0.2) - sw1 -+- switch

Devices go by their numbers. The CPU is emulated, so boot once for many cases and lengthen the deadlines.
"""

import contextlib
import ipaddress
import itertools
import json
from pathlib import Path

from tests.labs.roce_guest.machine import Machine
from tests.labs.support import require, require_programs, wait_for

CAPTURE = Path(__file__).with_name("roce_guest") / "capture.py"
PORTS = CAPTURE.with_name("ports.py")
MTU = 1500

# All addresses belong to one kernel, which must nonetheless send from one to another through the switch.
START_SWITCH = """
modprobe --all crc32_generic ib_uverbs rdma_rxe veth bridge sch_netem
cd /proc/sys/net
echo 1 > ipv4/conf/all/accept_local
echo 1 > ipv4/conf/all/arp_ignore
echo 0 > ipv6/conf/default/accept_dad
ip link set lo up
ip link add switch up type bridge
"""


def address(device):
    return f"10.77.0.{device + 1}"


@contextlib.contextmanager
def boot(folder, devices, *, cpus=2, memory_mib=1024):
    """Run a guest for the length of a `with` block. `folder` is an empty one on the host."""
    require_programs("ip", "tc", "rdma")
    require(Path("/etc/libibverbs.d/rxe.driver").exists(), "ibverbs-providers; `make test` installs it")
    with Guest(folder, cpus=cpus, memory_mib=memory_mib) as guest:
        guest.run(START_SWITCH)
        for _ in range(devices):
            guest.add_device()
        yield guest


class Guest(Machine):
    """Every fault lasts until `repair`."""

    def __init__(self, folder, **size):
        super().__init__(folder, **size)
        self.interfaces = []  # each device's own, which holds its address
        self._repairs = []

    def add_device(self):
        device = len(self.interfaces)
        return self._start_device(f"eth{device}", _cable(device))

    def add_bonded_device(self):
        """Add device N on bondN, over the cables Na and Nb. Those are what the switch's faults take."""
        device = len(self.interfaces)
        script = f"ip link add bond{device} type bond mode active-backup miimon 100\n"
        for cable in (f"{device}a", f"{device}b"):
            script += f"{_cable(cable)}\nip link set eth{cable} master bond{device}\n"
        return self._start_device(f"bond{device}", f"modprobe bonding max_bonds=0\n{script}")

    def blackhole(self, cable):
        """The switch forwards nothing to or from the port, which stays ACTIVE."""
        self.inject(f"ip link set sw{cable} nomaster", repair=f"ip link set sw{cable} master switch")

    def pull_cable(self, cable):
        self.inject(f"ip link set sw{cable} down", repair=f"ip link set sw{cable} up")

    def set_switch_mtu(self, cable, mtu):
        # Without a queue between them, a veth tells the sender of each drop, as no real switch does.
        queue = f"tc qdisc replace dev eth{cable} root pfifo"
        self.inject(
            f"{queue}; ip link set sw{cable} mtu {mtu}",
            repair=f"{queue}; tc qdisc del dev eth{cable} root; ip link set sw{cable} mtu {MTU}",
        )

    def set_device_mtu(self, device, mtu):
        change = f"ip link set {self.interfaces[device]} mtu"
        self.inject(f"{change} {mtu}", repair=f"{change} {MTU}")

    def lose_packets(self, cable, percent):
        """Drop some of what the switch sends to a device. It replaces shaping on that port."""
        self._disturb(cable, f"loss {percent}%")

    def shape(self, cable, megabits_per_second):
        """Slow down what the switch sends to a device. It replaces loss on that port."""
        self._disturb(cable, f"rate {megabits_per_second}mbit")

    def remove_address(self, device):
        """Leave the device with only its link-local GID."""
        own = f"{address(device)}/24 dev {self.interfaces[device]}"
        self.inject(f"ip address del {own}", repair=f"ip address replace {own}")
        wait_for(lambda: self.gid_index(device) is None, "the GID to go")

    def add_pod(self, device, ipv4, *, netdev="net1"):
        """Put a macvlan of the device's interface into a namespace, as a network plugin does."""
        script = f"""
            ip netns add pod
            ip link add lent link {self.interfaces[device]} type macvlan
            ip link set lent netns pod name {netdev}
            ip -n pod link set {netdev} up
            ip -n pod address add {ipv4}/24 dev {netdev}
        """
        self.inject(script, repair=f"ip -n pod link del {netdev}; ip netns del pod")
        wait_for(lambda: self.gid_index(device, ipv4), "the pod's GID")

    def move_gid(self, device):
        """Move the device's IPv4 GID to a higher index, and leave its old slot empty."""
        interface, before = self.interfaces[device], self.gid_index(device)
        own, placeholder = f"{address(device)}/24 dev {interface}", "169.254.0.1"
        self.remove_address(device)
        # A new GID takes the lowest free slot, so the old one is kept filled meanwhile.
        self.run(f"ip address add {placeholder}/32 dev {interface}; ip address add {own}")
        wait_for(lambda: self.gid_index(device), "the GID to return")
        self.run(f"ip address del {placeholder}/32 dev {interface}")
        self._repairs.append(f"ip address del {own}")
        wait_for(lambda: self.gid_index(device, placeholder) is None, "the old slot to be empty")
        assert self.gid_index(device) != before

    def pin_neighbours(self, *devices):
        """Fix the ARP entries among devices, so that a fault meets queue pairs and not ibv_modify_qp."""
        script = [
            f"ip neighbour replace {address(other)} dev {self.interfaces[own]}"
            f" lladdr $(cat /sys/class/net/{self.interfaces[other]}/address)"
            for own, other in itertools.permutations(devices, 2)
        ]
        self.inject("\n".join(script), repair="ip neighbour flush nud permanent")

    def inject(self, script, *, repair):
        """Run a script that breaks something, and note the one that undoes it."""
        self.run(script)
        self._repairs.append(repair)

    def repair(self):
        """Undo every fault, and wait until all devices are usable."""
        if not self._repairs:
            return
        repairs, self._repairs = self._repairs, []
        self.run("\n".join([*reversed(repairs), "ip neighbour flush all"]))
        wait_for(lambda: all(map(self._is_usable, range(len(self.interfaces)))), "the devices to recover")

    def is_active(self, device):
        return "ACTIVE" in self.run(f"cat {_port(device)}/state")

    def gid_index(self, device, ipv4=None):
        """Where the device's own address, or another, is among the first GIDs. None if it is not."""
        gid = (bytes(10) + b"\xff\xff" + ipaddress.IPv4Address(ipv4 or address(device)).packed).hex(":", 2)
        table = self.run(f"cat {_port(device)}/gids/?").split()
        return table.index(gid) if gid in table else None

    def bytes_switched_to(self, cable):
        return int(self.run(f"cat /sys/class/net/sw{cable}/statistics/tx_bytes"))

    def capture(self, cable):
        """Watch what a device sends. Return a function that lists the kinds of packet seen so far."""
        process = self.spawn(f"exec python -S -P {CAPTURE} sw{cable}")
        process.read_line()
        return lambda: [json.loads(line) for line in process.stdout.splitlines()[1:]]

    def _start_device(self, interface, create_interface):
        device = len(self.interfaces)
        self.interfaces.append(interface)
        self.run(f"""
            {create_interface}
            ip link set {interface} up
            ip address add {address(device)}/24 dev {interface}
            rdma link add rxe{device} type rxe netdev {interface}
        """)
        wait_for(lambda: self._is_usable(device), f"rxe{device} to come up")
        return device

    def _is_usable(self, device):
        return self.is_active(device) and self.gid_index(device) is not None

    def _disturb(self, cable, how):
        change = f"tc qdisc replace dev sw{cable} root netem"
        # Replacing first makes the repair safe to run once for each fault on the port.
        self.inject(f"{change} {how}", repair=f"{change}; tc qdisc del dev sw{cable} root")


def _cable(name):
    return f"ip link add eth{name} type veth peer name sw{name}; ip link set sw{name} master switch up"


def _port(device):
    return f"/sys/class/infiniband/rxe{device}/ports/1"
