"""Prints doctor's checks for people. What failed comes last, where a terminal leaves it in sight."""

from collections import Counter
from collections.abc import Sequence

from ringwatch.cli.layout import finding_lines, print_lines, wrapped
from ringwatch.cli.report import echo
from ringwatch.doctor.check import Check, Status
from ringwatch.model.findings import ranked

NAME_WIDTH = 20
SECTIONS = {
    Status.PASSED: ("Passed", "green"),
    Status.NOT_CHECKED: ("Not checked", None),
    Status.NO_ANSWER: ("No answer", "yellow"),
    Status.NOTED: ("Worth knowing", "cyan"),
    Status.FAILED: ("Failed", "red"),
}


def print_checks(checks: Sequence[Check]) -> None:
    for status, (title, colour) in SECTIONS.items():
        if section := [check for check in checks if check.status is status]:
            echo(title, colour=colour)
            for check in section:
                print_lines(wrapped(f"  {check.name}".ljust(NAME_WIDTH), check.detail))
            echo()
    for finding in ranked(finding for check in checks for finding in check.findings):
        print_lines(finding_lines(finding))
        echo()
    counts = Counter(check.status for check in checks)
    passed = counts[Status.PASSED] + counts[Status.NOTED]
    unchecked = counts[Status.NOT_CHECKED] + counts[Status.NO_ANSWER]
    echo(f"{counts[Status.FAILED]} failed, {passed} passed, {unchecked} could not be checked.")
