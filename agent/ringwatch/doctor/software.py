"""Finds the job's interpreter, and checks its frameworks and the NCCL that they load."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from ringwatch import isolation
from ringwatch.doctor.check import CheckResult, as_note, judged, no_answer, not_checked, with_commands
from ringwatch.isolation import Worker, WorkerError, WorkerTimeoutError
from ringwatch.model.catalogue.job import NCCL_VERSION_MISMATCH
from ringwatch.model.catalogue.ring import NCCL_LIBRARY_MISSING
from ringwatch.model.findings import Component, Finding, Severity

Answer = TypeVar("Answer")
Version = tuple[int, ...]

FIRST_LONG_CODE = 20000  # 2.8.4 is 2804, and 2.9.6 is 20906


class Nccl(Struct, frozen=True):
    path: str = ""
    code: int = 0
    error: str = ""

    @property
    def version(self) -> Version:
        major, rest = divmod(self.code, 10000 if self.code >= FIRST_LONG_CODE else 1000)
        return major, *divmod(rest, 100)

    @property
    def release(self) -> str:
        return ".".join(map(str, self.version))

    def __str__(self) -> str:
        return f"NCCL {self.release} from {self.path}"


class FrameworkInfo(Struct, frozen=True):
    name: str
    version: str  # empty if its files do not say
    cuda: str  # empty for a build without it
    nccl: Nccl | None = None  # None if it loads none, or has one compiled in
    opens: str = ""  # the name that it asks the loader for
    built_for: str = ""  # the NCCL that its package requires

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()


class Software(Struct, frozen=True):
    frameworks: tuple[FrameworkInfo, ...] = ()
    nccl: Nccl = Nccl()  # the one that loads by the usual name, or else NVIDIA's wheel
    copies: tuple[Nccl, ...] = ()
    wheels: tuple[str, ...] = ()  # NVIDIA's NCCL packages

    @property
    def gpu_frameworks(self) -> list[FrameworkInfo]:
        return [each for each in self.frameworks if each.cuda]

    @property
    def jobs_nccl(self) -> Nccl | None:
        loaded = (*(each.nccl for each in self.frameworks), self.nccl)
        return next((each for each in loaded if each and each.path), None)


class Cuda(Struct, frozen=True):
    error: str = ""  # why libcuda does not load
    path: str = ""
    version: int = 0  # the newest CUDA that it supports: 12040 is 12.4
    status: int = 0
    status_name: str = ""


class NetworkLibraries(Struct, frozen=True):
    plugin: str = ""  # the path of NCCL's network plugin, if one loads
    error: str = ""  # why libibverbs does not load
    opened: tuple[str, ...] = ()
    refused: dict[str, str] = {}


class Inspector:
    """Inspects libraries for doctor, each time in a new worker under the job's interpreter.

    If the worker hangs or crashes, a method returns its error.
    """

    def __init__(self, python: str | None, timeout: float) -> None:
        self._argv = isolation.command("libraries", python=python, site_packages=True)
        self._timeout = timeout

    async def software(self) -> Software | WorkerError:
        return await self._ask(Software, {"question": "software"}, {})

    async def cuda(self, gpu_uuid: str | None) -> Cuda | WorkerError:
        """Start CUDA on this GPU alone, which is quicker than on all. With None, only load the library."""
        request = {"question": "cuda", "initialise": gpu_uuid is not None}
        return await self._ask(Cuda, request, {"CUDA_VISIBLE_DEVICES": gpu_uuid})

    async def network(self, verbs: Sequence[str], plugins: Sequence[str]) -> NetworkLibraries | WorkerError:
        request = {"question": "network", "verbs_names": verbs, "plugin_names": plugins}
        return await self._ask(NetworkLibraries, request, {})

    async def _ask(
        self, kind: type[Answer], request: object, pinned: Mapping[str, str | None]
    ) -> Answer | WorkerError:
        try:
            worker = await Worker.start(self._argv, pinned)
            try:
                worker.send(request)
                return await worker.receive(kind, self._timeout)
            finally:
                await worker.stop()
        except WorkerError as error:
            return error


async def find_software(
    named: str | None, environment: Mapping[str, str], timeout: float
) -> tuple[str, Software | WorkerError]:
    """Return the job's interpreter, and its software.

    Unless an interpreter is named, this is the first that has NCCL or a CUDA framework, of `python` and
    `python3` on the PATH and then ringwatch's own.
    """
    on_path = (shutil.which(name, path=environment.get("PATH")) for name in ("python", "python3"))
    answers = []
    for python in [named] if named else dict.fromkeys(filter(None, [*on_path, sys.executable])):
        found = await Inspector(python, timeout).software()
        is_for_gpus = isinstance(found, Software) and (found.gpu_frameworks or found.jobs_nccl)
        if is_for_gpus or isinstance(found, WorkerTimeoutError):  # what hangs here would hang the job
            return python, found
        answers.append((python, found))
    # An old system Python cannot run the worker, and runs no job either.
    return next((each for each in answers if isinstance(each[1], Software)), answers[0])


FRAMEWORK, LIBRARY = "Framework", "NCCL library"
SONAME = "libnccl.so.2"
OWN_FOLDER = '"$HOME"/.local/lib/nccl'


def framework_check(software: Software, python: str) -> CheckResult:
    if not software.frameworks:
        return not_checked(FRAMEWORK, f"{python} has no Paddle or PyTorch; name the job's with --python")
    if unclear := [each for each in software.frameworks if not each.version]:
        return not_checked(FRAMEWORK, f"the {unclear[0]} of {python} does not say how it was built")
    builds = (
        f"{each} {f'for CUDA {each.cuda}' if each.cuda else 'without CUDA'}" for each in software.frameworks
    )
    return judged(FRAMEWORK, f"{' and '.join(builds)}, in {python}")


def library_check(
    software: Software, python: str, environment: Mapping[str, str], *, gpu_job: bool, python_given: bool
) -> CheckResult:
    users = [(each, each.nccl) for each in software.frameworks if each.nccl]
    findings = list(_clashing_wheels(software, python))
    seen = [f"{framework} loads {nccl if nccl.path else 'none'}" for framework, nccl in users]
    for framework, nccl in users:
        if nccl.path:
            findings += _too_old(framework, nccl, software, python)
        else:
            findings.append(_missing(framework, nccl.error, software, python, environment))
    if not users:
        if software.gpu_frameworks:
            unchecked = no_answer if gpu_job and not software.nccl.path else not_checked
            return unchecked(LIBRARY, f"{software.gpu_frameworks[0]} has NCCL compiled in, or has none")
        if software.nccl.path:
            seen.append(str(software.nccl))
        elif gpu_job and python_given:
            seen.append("none loads")
            findings.append(_missing(None, software.nccl.error, software, python, environment))
        elif gpu_job:  # no fault, since the jobs may bring their own in a container
            advice = "name the job's interpreter with --python, or run doctor in the job's container"
            return no_answer(LIBRARY, f"none loads in {python}; {advice}")
        else:
            return not_checked(LIBRARY, f"none loads here: {software.nccl.error}")
    used = {os.path.realpath(nccl.path) for nccl in [each for _, each in users] or [software.nccl]}
    seen += (f"unused: {copy}" for copy in software.copies if os.path.realpath(copy.path) not in used)
    return judged(LIBRARY, "; ".join(seen), findings if gpu_job else map(as_note, findings))


def _missing(
    framework: FrameworkInfo | None,
    error: str,
    software: Software,
    python: str,
    environment: Mapping[str, str],
) -> Finding:
    name = framework.opens if framework else SONAME
    evidence = f"{framework or python} cannot open {name} ({error})"
    if not software.copies:
        advice = "Install NCCL, and run doctor again to see whether it needs a link:"
        fix = with_commands(advice, _pip_install(framework, python))
        return _found_missing(f"{evidence}, and no NCCL is in the usual places", fix)
    copy = Path(software.copies[0].path)
    evidence += f", but {copy.parent} has {copy.name}"
    if (copy.parent / name).exists():
        advice, folder = "Put that directory on the loader's path:", shlex.quote(str(copy.parent))
        commands = []
    elif os.access(copy.parent, os.W_OK):
        advice, folder = "Add the missing link:", shlex.quote(str(copy.parent))
        commands = [f"ln -sf {shlex.quote(copy.name)} {folder}/{name}"]
    else:
        advice, folder = "You may not write there, so make the link in a directory of your own:", OWN_FOLDER
        commands = [f"mkdir -p {folder}", f"ln -sf {shlex.quote(str(copy))} {folder}/{name}"]
    if folder not in map(shlex.quote, environment.get("LD_LIBRARY_PATH", "").split(":")):
        commands.append(_put_first(folder))
    return _found_missing(evidence, with_commands(advice, *commands))


def _found_missing(evidence: str, fix: str) -> Finding:
    return NCCL_LIBRARY_MISSING.found(evidence, severity=Severity.CRITICAL, component=Component.JOB, fix=fix)


def _pip_install(framework: FrameworkInfo | None, python: str) -> str:
    major = framework.cuda.partition(".")[0] if framework else "12"
    pin = f"=={framework.built_for}" if framework and framework.built_for else ""
    return f"{shlex.quote(python)} -m pip install nvidia-nccl-cu{major}{pin}"


def _put_first(folder: str) -> str:
    """Write the command that prepends a folder. A trailing colon would add the working directory."""
    return f"export LD_LIBRARY_PATH={folder}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"


def _too_old(framework: FrameworkInfo, nccl: Nccl, software: Software, python: str) -> Iterator[Finding]:
    """Report an NCCL older than the framework's. A newer one works, and patch releases do not matter."""
    wanted = tuple(map(int, re.findall(r"\d+", framework.built_for)[:2]))
    if nccl.version >= wanted:
        return
    if better := next((copy for copy in software.copies if copy.version >= wanted), None):
        folder = shlex.quote(str(Path(better.path).parent))
        fix = with_commands(
            "Put the newer one first, and keep the old one out of LD_PRELOAD:", _put_first(folder)
        )
    else:
        fix = with_commands("Install the one that it was built for:", _pip_install(framework, python))
    evidence = f"{framework} was built for NCCL {framework.built_for}, but loads {nccl}"
    yield NCCL_VERSION_MISMATCH.found(evidence, severity=Severity.WARNING, fix=fix)


def _clashing_wheels(software: Software, python: str) -> Iterator[Finding]:
    if len(software.wheels) > 1:
        yield NCCL_VERSION_MISMATCH.found(
            f"{' and '.join(software.wheels)} share one directory, so the later install overwrote the other",
            severity=Severity.WARNING,
            fix=with_commands(
                "Remove them all, and install the one for the framework's CUDA:",
                f"{shlex.quote(python)} -m pip uninstall -y {' '.join(software.wheels)}",
                _pip_install(next(iter(software.gpu_frameworks), None), python),
            ),
        )
