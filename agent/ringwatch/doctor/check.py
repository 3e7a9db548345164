"""The result of one check, and the helpers with which every check builds it."""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from ringwatch.model.findings import COMMAND_INDENT, Finding, Severity, ranked


class CheckStatus(StrEnum):
    PASSED = "passed"
    NOTED = "noted"  # its findings are all `info`
    FAILED = "failed"
    NOT_CHECKED = "not_checked"  # it does not apply here, or takes rights that a job need not have
    NO_ANSWER = "no_answer"  # it should have run, so doctor cannot exit with 0


class CheckResult(Struct, frozen=True):
    name: str
    status: CheckStatus
    detail: str
    findings: tuple[Finding, ...] = ()


def judged(name: str, detail: str, findings: Iterable[Finding] = ()) -> CheckResult:
    """Make the result of a check that ran. `detail` says what was seen, whatever the findings are."""
    found = ranked(findings)
    if not found:
        return CheckResult(name, CheckStatus.PASSED, detail)
    status = CheckStatus.NOTED if found[0].severity is Severity.INFO else CheckStatus.FAILED
    return CheckResult(name, status, detail, found)


def not_checked(name: str, why: str) -> CheckResult:
    return CheckResult(name, CheckStatus.NOT_CHECKED, why)


def no_answer(name: str, why: str) -> CheckResult:
    return CheckResult(name, CheckStatus.NO_ANSWER, why)


def as_note(finding: Finding) -> Finding:
    """Lower a finding to `info`, for a problem of GPU jobs on a machine that will run none."""
    return replace(finding, severity=Severity.INFO)


def with_commands(advice: str, *commands: str) -> str:
    """Append commands to a fix. They are indented, which keeps them from being wrapped."""
    return "\n".join([advice, *(COMMAND_INDENT + command for command in commands)])
