"""The causes of findings about the PCI bus."""

from ringwatch.model.findings import Cause, Component, Severity

NIC_DEAD = Cause(
    "nic_dead",
    Severity.CRITICAL,
    Component.RDMA,
    meaning="An RDMA card has left the PCI bus, does not answer on it, has lost its RDMA device, or could "
    "not be started by its driver. This includes a card that was there before the last reboot. It is a "
    "`warning` if the card only has no driver, while other cards of its model have one. A card that is "
    "assigned to a pod or a virtual machine does not count.",
    fix="Read `dmesg | grep mlx5` and the BMC's log. Drain the node and power it off and on; reseat or "
    "replace the card if it stays dead. For a card that is unused on purpose, put its PCI address in "
    "`exclude_devices`.",
    clears="When the card works again. For one that was removed on purpose, by `ringwatch clear`.",
    grace_period=30,  # a driver reload or a firmware reset looks the same for a moment
)
PCIE_DEGRADED = Cause(
    "pcie_degraded",
    Severity.WARNING,
    Component.RDMA,
    meaning="The PCIe link of an RDMA card, or of a switch above a card or a GPU, is narrower or slower than "
    "both of its ends allow, or than it was earlier in this boot. In a virtual machine only a drop during "
    "this boot counts. It is `info` if all cards of the model have the same link, since the slots may be "
    "wired that way.",
    fix="Compare LnkSta with LnkCap in `lspci -vv -s ADDRESS`. Drain the node, power it off, and reseat the "
    "card, its riser and its cables. Check the slot's settings in the BIOS.",
    clears="When the link has its full width and speed again. `ringwatch clear` accepts it as it is, until "
    "the next boot.",
    grace_period=60,
)
GPUDIRECT_MISSING = Cause(
    "gpudirect_missing",
    Severity.WARNING,
    Component.NODE,
    meaning="The node has data-centre GPUs and an active RDMA port, but neither a peer memory module nor "
    "DMA-BUF. NCCL then copies through host memory, which is slower.",
    fix="Run `modprobe nvidia-peermem` and have it loaded at boot, or use NVIDIA's open kernel modules "
    "on Linux 5.12 or later.",
    clears="When the module is loaded or DMA-BUF is available.",
    grace_period=120,  # at boot the module is loaded after the driver
)
ACS_ENABLED = Cause(
    "acs_enabled",
    Severity.WARNING,
    Component.NODE,
    meaning="Access Control Services on a PCIe switch send the traffic between a GPU and a card through the "
    "CPU, so GPUDirect is slow or hangs. It is not reported in virtual machines or on their hosts, which "
    "need ACS.",
    fix="Turn ACS or the IOMMU off in the BIOS, or run `setpci -s ADDRESS ECAP_ACS+6.w=0` for each bridge at "
    "every boot. If the server's maker prescribes ACS, put this cause in `disable_rules`.",
    clears="When those bridges no longer redirect.",
    grace_period=120,  # many sites turn it off from a boot script
)
