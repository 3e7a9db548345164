"""The causes of findings from the kernel log."""

from ringwatch.model.findings import Cause, Component, Severity

WARNING_SECONDS = 3600
AFTER_AN_HOUR = "An hour after the last such line, or by `ringwatch clear`."

XID_FATAL = Cause(
    "xid_fatal",
    Severity.CRITICAL,
    Component.GPU,
    meaning="The NVIDIA driver logged an error after which the GPU cannot be trusted until it is reset, "
    "such as Xid 48, 74, 79, 95 or 119. An application's own faults, such as 13, 31, 43 and 45, are only "
    "counted. The exception is an Xid 45 that names a fatal Xid whose own line is missing from the log.",
    fix="Drain the node. Run `ringwatch hold` and `nvidia-smi --gpu-reset`, or reboot; a GPU that fell off "
    "the bus needs the reboot. If the Xid returns, send `nvidia-bug-report.sh`'s output to the vendor.",
    clears="When the GPU is reset, when the driver is loaded again, at a "
    "reboot, or by `ringwatch clear`. A restart of the agent does not clear it.",
)
XID_WARNING = Cause(
    "xid_warning",
    Severity.WARNING,
    Component.GPU,
    meaning="The NVIDIA driver logged an error that leaves the GPU usable but may be a hardware fault, such "
    "as Xid 63, 92, 94 or 109, an NVLink error that NVIDIA says needs no reset, or an Xid that ringwatch "
    "does not know.",
    fix="Restart the job if it failed. If the Xid returns on this GPU under other jobs, drain the node and "
    "reset the GPU. https://docs.nvidia.com/deploy/xid-errors/ explains each code.",
    clears="An hour after the last such line, when the GPU is reset, or by `ringwatch clear`.",
)
SXID_FATAL = Cause(
    "sxid_fatal",
    Severity.CRITICAL,
    Component.GPU,
    meaning="An NVSwitch logged a fatal error. Jobs that use NVLink on this node fail or hang.",
    fix="Drain the node. Stop the fabric manager, reset all GPUs and switches with `nvidia-smi --gpu-reset` "
    "and start it again, or reboot. If the SXid returns, have the GPU board inspected.",
    clears="When every GPU is reset, when the driver is loaded again, at a "
    "reboot, or by `ringwatch clear`. A restart of the agent does not clear it.",
)
SXID_WARNING = Cause(
    "sxid_warning",
    Severity.WARNING,
    Component.GPU,
    meaning="An NVSwitch logged an error that is not fatal, such as a high error rate on a link, or heat.",
    fix="Read the fabric manager's log. If the SXid returns, drain the node and check the GPU board's "
    "cooling and seating.",
    clears="An hour after the last such line, when every GPU is reset, or by `ringwatch clear`.",
)
NIC_FIRMWARE_FAULT = Cause(
    "nic_firmware_fault",
    Severity.CRITICAL,
    Component.RDMA,
    meaning="A card's firmware crashed or stopped answering its driver. The port may still read as active. "
    "It is a warning, for an hour, if a command only timed out in the driver's own queue.",
    fix="Drain the node and save `devlink health show`. Reset the card with `mlxfwreset`, or reboot. "
    "If the fault returns, update the firmware or replace the card.",
    clears="When the driver logs that the card has recovered or started again, at a reboot, or by "
    "`ringwatch clear`. A restart of the agent does not clear it.",
)
NIC_MODULE_FAULT = Cause(
    "nic_module_fault",
    Severity.WARNING,
    Component.RDMA,
    meaning="A card reported that its transceiver or cable is bad, unsupported or overheated, or that the "
    "card itself is too hot.",
    fix="Check the airflow, and read the module with `mlxlink -d DEVICE -m`. Reseat or replace it.",
    clears="When a cable is plugged in again, an hour after the last such line, or by `ringwatch clear`.",
)
NIC_TX_TIMEOUT = Cause(
    "nic_tx_timeout",
    Severity.WARNING,
    Component.NETDEV,
    meaning="A card's send queue was stuck, and the driver restarted it. Three in a row, within ten minutes, "
    "are `critical`.",
    fix="Look for pause frames from the switch and for PCIe errors, and read `devlink health show`. "
    "If it goes on, drain the node and reset the card.",
    clears=AFTER_AN_HOUR,
)
PCIE_ERRORS = Cause(
    "pcie_errors",
    Severity.WARNING,
    Component.NODE,
    meaning="A GPU, an RDMA card or a bridge above one reported an uncorrected PCIe error, or 100 corrected "
    "ones within ten minutes. A fatal error is `critical`, and so is a link that its port took down to "
    "contain an error (DPC).",
    fix="Drain the node, and reseat the device, its riser and its cables. If the errors return, swap slots "
    "to see whether the device or the board is at fault.",
    clears="A fatal error clears when the kernel logs the device's recovery, or at a reboot. Other "
    "uncorrected errors clear after an hour, and corrected ones when their rate drops. `ringwatch clear` "
    "clears any of them.",
)
