"""The causes of findings about RDMA ports and interfaces."""

from ringwatch.model.findings import Cause, Component, Severity

CHECK_CABLE = "Check the cable, both transceivers and the switch port."
UP_OR_CLEARED = "When it is up again. If it was retired on purpose, `ringwatch clear` accepts that."
SETTLING_TIME = 10  # seconds; a link that is coming up passes through such a state

IB_PORT_DOWN = Cause(
    "ib_port_down",
    Severity.CRITICAL,
    Component.RDMA,
    meaning="An InfiniBand or RoCE port that has been active since boot is down. Ports that were never "
    "active, cards that are in a pod, and virtual functions that `rails` does not name are not judged. A "
    "port that is back from a pod or a driver reload has 5 minutes to come up.",
    fix=f"Drain the node. {CHECK_CABLE} If many nodes show it at once, look at their switch.",
    clears=UP_OR_CLEARED,
)
NETDEV_DOWN = Cause(
    "netdev_down",
    Severity.CRITICAL,
    Component.NETDEV,
    meaning="An interface that this node uses, and that has been up since boot, is down. An RDMA port's "
    "interface is reported as `ib_port_down` instead, and a bond's member as `bond_degraded`.",
    fix=f"Drain the node. {CHECK_CABLE} If it is switched off, run `ip link set DEVICE up`.",
    clears=UP_OR_CLEARED,
)
NO_SUBNET_MANAGER = Cause(
    "no_subnet_manager",
    Severity.WARNING,
    Component.RDMA,
    meaning="An InfiniBand port has a link, but no subnet manager has set it up, so it carries no traffic. "
    "It is `critical` if the port has been active since boot.",
    fix="The cable works. Run `sminfo` on a working node, start the subnet manager (OpenSM or UFM) if there "
    "is none, and look for this port in its log. If many nodes show it, do not drain them.",
    clears="When the port is active.",
    grace_period=SETTLING_TIME,
)
PORT_FLAPPING = Cause(
    "port_flapping",
    Severity.WARNING,
    Component.RDMA,
    meaning="A link has dropped three times or more within an hour. Each drop can end a job.",
    fix="Drain the node. Clean and reseat both ends of the cable; if it goes on, replace the cable or the "
    "transceivers. Check in the switch's log whether the switch restarted.",
    clears="When the last hour has fewer than three drops. After a repair, by `ringwatch probe --soak` or "
    "`ringwatch clear`.",
)
PORT_SLOW = Cause(
    "port_slow",
    Severity.WARNING,
    Component.RDMA,
    meaning="A port runs at a lower rate than earlier in this boot, or than most ports of the same model on "
    "this node. It is `info` if several ports have always had the same lower rate, since they may be on a "
    "separate network.",
    fix="Reseat the cable so that the link trains again, and compare its type and the switch port's speed "
    "with a good port's. `mlxlink -d DEVICE` shows the lanes.",
    clears="When the rate is back. If the port is meant to be slower, `ringwatch clear` accepts that.",
    grace_period=SETTLING_TIME,
)
PORT_ERRORS = Cause(
    "port_errors",
    Severity.WARNING,
    Component.RDMA,
    meaning="A link has damaged data in the last 15 minutes, without going down. Old totals and bits that "
    "FEC repaired do not count. Nor do timeouts and resends, which a dead peer also causes.",
    fix="Clean and reseat both ends of the cable; if it goes on, replace the cable or the transceivers. "
    "`mlxlink -d DEVICE -c -m` shows the bit error rate and the optical power.",
    clears="After 15 minutes without errors, when the link has trained again, or with `ringwatch clear`. If "
    "a counter has stopped at its maximum, those 15 minutes start only once it is reset.",
    grace_period=60,
)
PFC_STORM = Cause(
    "pfc_storm",
    Severity.WARNING,
    Component.RDMA,
    meaning="A port has been paused for over half of the last two minutes with almost no traffic, or the "
    "card has reported a pause storm of its own. Pauses with traffic are normal flow control.",
    fix="This card is pausing its switch, which can stall other nodes. Drain the node, look for PCIe and "
    "firmware errors in the kernel log, and reset the card.",
    clears="Within two minutes of the storm's end.",
)
BOND_DEGRADED = Cause(
    "bond_degraded",
    Severity.WARNING,
    Component.NETDEV,
    meaning="A bond works, but a member is down, is outside the LACP aggregate, or has gone. The bond has "
    "less bandwidth, or no spare.",
    fix=f"{CHECK_CABLE} If the member has a link, check the switch's LACP settings. "
    "`/proc/net/bonding/` has the details.",
    clears="When the member is back. If it was removed on purpose, `ringwatch clear` accepts that.",
    grace_period=30,
)
PORT_UNRESPONSIVE = Cause(
    "port_unresponsive",
    Severity.WARNING,
    Component.RDMA,
    meaning="A read of a card's state or counters does not return. Its firmware may hang, even though the "
    "port last read as active.",
    fix="Look for command timeouts in the kernel log. Drain the node, and reset the card or reboot.",
    clears="When the card answers.",
    grace_period=30,
)
PFC_MISMATCH = Cause(
    "pfc_mismatch",
    Severity.WARNING,
    Component.RDMA,
    meaning="A rail's card has PFC on, but not for the priority in which probes travel. Either the jobs' "
    "traffic is not lossless, or the agent does not know the jobs' traffic class and tests another queue.",
    fix="If jobs set their own NCCL_IB_TC or NCCL_IB_SL, put the same in /etc/nccl.conf, or in the settings "
    "`traffic_class` and `service_level`, and restart the agent. Otherwise correct the card: "
    "`dcb pfc show dev INTERFACE` and `dcb app show dev INTERFACE` show its settings.",
    clears="When PFC is on for that priority, or off for all. A change on the card shows within 5 minutes.",
    grace_period=360,  # a node's network is often set up after the agent has first read it
)
LOSSLESS_DISCARDS = Cause(
    "lossless_discards",
    Severity.WARNING,
    Component.RDMA,
    meaning="A card has dropped received packets in a priority that has PFC on, in the last 15 minutes. "
    "Its pauses did not stop the switch in time, so jobs resend and slow down.",
    fix="Check that the switch port has PFC on for the same priority, and that the card's buffer and cable "
    "length are set as on other nodes. `mlnx_qos -i INTERFACE` shows them.",
    clears="After 15 minutes without drops, or with `ringwatch clear`.",
    grace_period=60,
)
ROCE_ICRC_ERRORS = Cause(
    "roce_icrc_errors",
    Severity.WARNING,
    Component.RDMA,
    meaning="RoCE packets have arrived with a wrong end-to-end checksum in the last 15 minutes, although "
    "this port's own link had no errors. A switch or a sender damaged them, so this node may be healthy.",
    fix="Do not drain the node for this. See which other nodes show it, and look at the switch or the "
    "sender that they share.",
    clears="After 15 minutes without such errors, or with `ringwatch clear`.",
    grace_period=60,
)
NIC_HEALTH_ERROR = Cause(
    "nic_health_error",
    Severity.WARNING,
    Component.RDMA,
    meaning="A card's firmware has reported an error to devlink within the last hour. It is `critical` "
    "while a fatal one keeps the card's ports from being active.",
    fix="Run `devlink health diagnose pci/ADDRESS reporter fw`, which names the syndrome, and save "
    "`devlink health dump show` for the vendor. If it is fatal or returns, drain the node and reset the card "
    "with `mlxfwreset`, or reboot.",
    clears="An hour after the last error, or with `ringwatch clear`. A fatal error clears when the card "
    "works again.",
    grace_period=120,  # the driver's own recovery can take over a minute
)
