"""Reads the JSON of `dcgmi diag -j`, as DCGM 2, 3 and 4 print it."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct, field

from ringwatch.model.acceptance import Part, PartName, graded, not_tested
from ringwatch.model.catalogue.acceptance import DCGM_DIAG_FAILED
from ringwatch.model.findings import Finding, Severity
from ringwatch.model.gpu import Gpu
from ringwatch.model.text import counted
from ringwatch.probes.stress.dcgm import DcgmOutput

NOT_INSTALLED = "`dcgmi` is not installed, or is not on the agent's PATH"
MAX_WORDS = 400  # characters of one message
TIMED_OUT = 124  # the exit status of `timeout`
# The level from which a test is asked for. Below it, DCGM 3 may still list the test, as skipped.
LONG_TESTS = dict.fromkeys(("diagnostic", "targeted stress", "targeted power", "memory bandwidth"), 3)
LONG_TESTS |= dict.fromkeys(("memtest", "pulse test", "sm stress", "eud", "eud test", "cpu eud test"), 4)


class _Warning(Struct):
    warning: str = ""


class _Result(Struct):
    status: str = ""
    warnings: str | list[_Warning | str | None] = []
    info: str | list[str] = []
    gpu_ids: str | int | None = None  # DCGM 2
    gpu_id: str | int | None = None  # DCGM 3
    entity_group: str = ""  # DCGM 4
    entity_id: int | None = None

    @property
    def gpu(self) -> str:
        numbers = (self.gpu_ids, self.gpu_id, self.entity_id if self.entity_group == "GPU" else None)
        return next((str(each) for each in numbers if each is not None), "")

    @property
    def words(self) -> str:
        said = self.warnings or self.info
        each = [said] if isinstance(said, str) else filter(None, said)
        return _brief(" ".join(one if isinstance(one, str) else one.warning for one in each))


class _Test(Struct):
    name: str = ""
    results: list[_Result | None] = []
    test_summary: _Result | None = None  # DCGM 4 puts the errors that belong to no single GPU here


class _Category(Struct):
    tests: list[_Test | None] = []


class _Diagnostic(Struct):
    test_categories: list[_Category] = []
    runtime_error: str = ""


class _Entity(Struct):
    entity_id: int = -1
    serial_num: str = ""


class _EntityGroup(Struct):
    entity_group: str = ""
    entities: list[_Entity] = []


class _Document(Struct):
    older: _Diagnostic | None = field(default=None, name="DCGM GPU Diagnostic")
    newer: _Diagnostic | None = field(default=None, name="DCGM Diagnostic")
    serials: dict[str, str] = field(default={}, name="GPU Device Serials")
    entity_groups: list[_EntityGroup] = []


def level_for(seconds: float) -> int:
    """Choose the diagnostic that takes about as long as the GPUs' load."""
    return 1 if seconds < 120 else 2 if seconds < 900 else 3


def judge(ran: DcgmOutput, level: int, gpus: Sequence[Gpu]) -> Part:
    if not ran.is_installed:
        return not_tested(PartName.DCGM, NOT_INSTALLED)
    if ran.status == TIMED_OUT:
        return not_tested(PartName.DCGM, "`dcgmi diag` did not end in time, and was stopped")
    try:
        # Warnings may come before the document, and after it.
        raw, _ = json.JSONDecoder().raw_decode(ran.output, max(ran.output.find("{"), 0))
        document = msgspec.convert(raw, _Document)
    except (ValueError, RecursionError):
        return not_tested(
            PartName.DCGM, f"`dcgmi diag` exited {ran.status} with no result: {_brief(ran.output)}"
        )
    diagnostic = document.newer or document.older or _Diagnostic()
    tests = [test for category in diagnostic.test_categories for test in category.tests if test]
    uuids = _uuids(document, gpus)
    findings = [each for test in tests for each in _failures(test, uuids)]
    gaps = [each for test in tests for each in _skips(test, level)]
    passed = sum(any(each.status.lower() == "pass" for each in _results(test)) for test in tests)
    has_failed = any(each.severity is not Severity.INFO for each in findings)
    if diagnostic.runtime_error or not (has_failed or (passed and ran.status == 0)):
        why = (
            _brief(diagnostic.runtime_error)
            or f"it exited {ran.status}, and passed {counted(passed, 'test')}"
        )
        gaps.append(f"`dcgmi diag` did not run through: {why}")
    summary = f"`dcgmi diag -r {level}` ran {counted(len(tests), 'test')}" if tests else ""
    return graded(PartName.DCGM, summary, findings, gaps)


def _brief(text: str) -> str:
    return " ".join(text.split())[:MAX_WORDS]


def _results(test: _Test) -> list[_Result]:
    """List a test's results, and its summary too if no result has the summary's status."""
    results, summary = list(filter(None, test.results)), test.test_summary
    if summary and all(each.status != summary.status for each in results):
        results.append(summary)
    return results


def _uuids(document: _Document, gpus: Sequence[Gpu]) -> dict[str, str]:
    """Match DCGM's numbers to GPUs by their serials, since the numbers need not be NVML's."""
    groups = (group for group in document.entity_groups if group.entity_group == "GPU")
    serials = document.serials | {
        str(each.entity_id): each.serial_num for group in groups for each in group.entities
    }
    by_serial = {gpu.serial: gpu.uuid for gpu in gpus if gpu.serial}
    is_unique = len(by_serial) == len(gpus)  # the GPUs of one board may share its serial
    return {number: by_serial.get(serial, "") for number, serial in serials.items() if is_unique}


def _failures(test: _Test, uuids: dict[str, str]) -> Iterator[Finding]:
    for result in _results(test):
        if (status := result.status.lower()) in ("fail", "warn"):
            verb, where = "failed" if status == "fail" else "warned", result.gpu and f" on GPU {result.gpu}"
            words = result.words or (test.test_summary.words if test.test_summary else "")
            yield DCGM_DIAG_FAILED.found(
                f"DCGM's {_brief(test.name)} test {verb}{where}: {words}".removesuffix(": "),
                uuids.get(result.gpu, ""),
                severity=None if status == "fail" else Severity.INFO,
            )


def _skips(test: _Test, level: int) -> Iterator[str]:
    if level < LONG_TESTS.get(test.name.lower().replace("_", " "), 1):
        return
    skipped = defaultdict(list)
    for result in _results(test):
        if result.status.lower() not in ("pass", "fail", "warn"):
            skipped[result.status].append(result)
    for results in skipped.values():
        yield f"DCGM skipped its {_brief(test.name)} test: {results[0].words}".removesuffix(": ")
