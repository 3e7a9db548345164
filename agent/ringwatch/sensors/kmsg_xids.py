"""Grades an Xid by the details in its line, where NVIDIA's advice depends on them."""

import re

from ringwatch.model.kernel import Gravity
from ringwatch.model.xid_codes import NVLINK_5_ERRORS, RECOVERY_ACTION_CHANGED, xid_gravity

NVLINK_ERROR, NVLINK_5_LINK_ERROR, NVLINK_5_FIRMWARE_ERROR = 74, 149, 150

# A workload chooses the process name in the line, so each pattern takes the last match, which follows it.
NVLINK_5_DETAILS = re.compile(
    r".* (?P<stated>Fatal|Nonfatal) +XC[01] (?:[^(]*\((?P<info>0x[0-9a-f]{1,8})\b)?"
)
NVLINK_REGISTERS = re.compile(r".* on link \d+ ?\((0x[0-9a-f]{1,8}(?:, 0x[0-9a-f]{1,8})*)\)$")
ACTION_CHANGE = re.compile(r".* from 0x([0-9a-f]{1,8}) \([^)]*\) to 0x([0-9a-f]{1,8}) \([^)]*\)$")
PREVIOUS_XID = re.compile(r".* caused by previous Xid (\d{1,5})$")

# In the first register of Xid 74, bits 0, 23 and 30 can be ignored, and 1 and 20 follow from another error.
MINOR_NVLINK_BITS = sum(1 << bit for bit in (0, 1, 20, 23, 30))
# The catalogue says to ignore these reasons for a link going down, although the line calls them fatal.
IGNORED_LINK_DOWN_CODES = {38, 40}

NO_ACTION = 0
RESET_ACTIONS = {1, 2, 4, 6, 7}  # 3 is "Drain P2P", and 5 is "Recover IMEX Domain"


def line_gravity(code: int, text: str) -> Gravity:
    if code == RECOVERY_ACTION_CHANGED and (change := action_change(text)):
        if change[1] in RESET_ACTIONS:
            return Gravity.FATAL
        return Gravity.HARMLESS if change[1] == NO_ACTION else Gravity.WARNING
    if code == NVLINK_ERROR and (match := NVLINK_REGISTERS.match(text)):
        first, *others = (int(register, 16) for register in match[1].split(", "))
        if first and not first & ~MINOR_NVLINK_BITS and not any(others):
            return Gravity.WARNING
    if code in NVLINK_5_ERRORS and (match := NVLINK_5_DETAILS.match(text)):
        if match["stated"] != "Fatal":
            return Gravity.HARMLESS
        is_ignored = code == NVLINK_5_LINK_ERROR and _is_ignored_link_down(int(match["info"] or "0", 16))
        return Gravity.WARNING if is_ignored else Gravity.FATAL
    return xid_gravity(code)


def action_change(text: str) -> tuple[int, int] | None:
    """Return the old and the new recovery action of an Xid 154."""
    match = ACTION_CHANGE.match(text)
    return (int(match[1], 16), int(match[2], 16)) if match else None


def previous_xid(text: str) -> int | None:
    """Return the Xid that an Xid 45 names as its cause."""
    match = PREVIOUS_XID.match(text)
    return int(match[1]) if match else None


def gravity_as_cause(code: int) -> Gravity:
    """Grade an Xid that tore channels down, and whose own line is not in the log.

    Of the NVLink 5 errors, 144 to 148 also strike healthy GPUs whose peer has failed. In NVIDIA's
    catalogue, the only errors of 149 and 150 that are not fatal are notices, such as of the bit error rate.
    """
    if code in (NVLINK_5_LINK_ERROR, NVLINK_5_FIRMWARE_ERROR):
        return Gravity.FATAL
    return Gravity.WARNING if code == RECOVERY_ACTION_CHANGED else xid_gravity(code)


def _is_ignored_link_down(info: int) -> bool:
    is_link_down = info & 0x3FF == 0x1C6 or info & 0x7F == 0x11  # the catalogue has two layouts
    return is_link_down and (info >> 20) & 0x3F in IGNORED_LINK_DOWN_CODES
