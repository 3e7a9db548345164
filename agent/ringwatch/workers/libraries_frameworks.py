"""Finds Paddle, PyTorch and the NCCL that each would load. Importing either would take many seconds."""

from __future__ import annotations

import ctypes
import glob
import importlib.util
import os
import re
import sys

from libnccl import SONAME
from libraries_loader import apart, dependencies, first_that_loads, path_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from libraries_loader import Answer

UNVERSIONED = "libnccl.so"
IN_WHEEL = "nvidia/nccl/lib"
USUAL_FOLDERS = ("/usr/local/nccl*/lib", "/usr/local/cuda/lib64", "/usr/local/lib", "/opt/nccl*/lib")
ASSIGNMENT = re.compile(r"""^(\w+)(?::[^=\n]*)? *= *['"](.*)['"]""", re.MULTILINE)
NCCL_REQUIREMENT = re.compile(r"^Requires-Dist: nvidia.nccl.cu\d+ ?\(?[=>]=([\d.]+)", re.MULTILINE)


def software() -> Answer:
    """Return the fields of the doctor's `Software`."""
    frameworks = [
        describe(folder)
        for name, describe in (("paddle", _paddle), ("torch", _torch))
        if (folder := _find(name))
    ]
    in_wheels = _on_python_path(f"{IN_WHEEL}/{SONAME}")
    default = _nccl([SONAME])
    if "error" in default and in_wheels:
        default = _nccl(in_wheels[:1])
    return {
        "frameworks": frameworks,
        "nccl": default,
        "copies": _copies(default, in_wheels),
        "wheels": sorted(
            {os.path.basename(each).split("-")[0] for each in _on_python_path("nvidia_nccl_cu*")}
        ),
    }


def _paddle(folder: str) -> Answer:
    """Find Paddle's NCCL. It opens the unversioned name; builds on NVIDIA's wheels also try the other."""
    build = dict(ASSIGNMENT.findall(_text(f"{folder}/version/__init__.py") or _text(f"{folder}/version.py")))
    cuda = build.get("cuda_version", "").replace("False", "")
    answer: Answer = {"name": "Paddle", "version": build.get("full_version", ""), "cuda": cuda}
    if not cuda:
        return answer
    site = os.path.dirname(folder)
    if build.get("with_pip_cuda_libraries") == "ON":
        names, chosen = [UNVERSIONED, SONAME], f"{site}/{IN_WHEEL}"
    elif build.get("full_version", "").startswith("2."):
        names, chosen = [UNVERSIONED], ""  # it has the flag, but does not take it from the environment
    else:
        names, chosen = [UNVERSIONED], os.environ.get("FLAGS_nccl_dir", "")  # noqa: SIM112 - Paddle's spelling
    # The loader's own search, which the bare name asks for, takes in Paddle's RUNPATH.
    candidates = [os.path.join(place, name) for name in names for place in (chosen, "", f"{folder}/libs")]
    nccl = _nccl([each for each in candidates if each in names or os.path.exists(each)])
    return {**answer, "opens": UNVERSIONED, "nccl": nccl, "built_for": _required_nccl(site, "paddlepaddle*")}


def _torch(folder: str) -> Answer:
    """Find PyTorch's NCCL. It is linked, or else from NVIDIA's wheel. Some builds have it compiled in."""
    build = dict(ASSIGNMENT.findall(_text(f"{folder}/version.py")))
    answer: Answer = {
        "name": "PyTorch",
        "version": build.get("__version__", ""),
        "cuda": build.get("cuda", ""),
    }
    needed = dependencies(f"{folder}/lib/libtorch_cuda.so") if answer["cuda"] else {}
    name = next((each for each in needed if each.startswith(UNVERSIONED)), None)
    if name is None:
        return answer
    nccl = _nccl([needed[name] or next(iter(_on_python_path(f"{IN_WHEEL}/{SONAME}")), SONAME)])
    return {
        **answer,
        "opens": SONAME,
        "nccl": nccl,
        "built_for": _required_nccl(os.path.dirname(folder), "torch"),
    }


def _nccl(names: list[str]) -> Answer:
    def load() -> Answer:
        library, version = first_that_loads(names), ctypes.c_int()
        library.ncclGetVersion(ctypes.byref(version))
        return {"path": path_of(library), "code": version.value}

    return apart(load)


def _copies(default: Answer, in_wheels: list[str]) -> list[Answer]:
    """Find every NCCL in the usual places that loads, each file once."""
    on_the_path = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    folders = [*map(glob.escape, [*on_the_path, f"{sys.prefix}/lib"]), *USUAL_FOLDERS]
    others = [path for folder in folders for path in sorted(glob.glob(f"{folder}/{UNVERSIONED}*"))]
    copies = {os.path.realpath(default["path"]): default} if "path" in default else {}
    for path in (*in_wheels, *others):
        if os.path.realpath(path) not in copies:
            copies[os.path.realpath(path)] = _nccl([path])
    return [copy for copy in copies.values() if "path" in copy]


def _required_nccl(site: str, distribution: str) -> str:
    records = glob.glob(f"{glob.escape(site)}/{distribution}-*.dist-info/METADATA")
    return next((version for each in records for version in NCCL_REQUIREMENT.findall(_text(each))), "")


def _find(package: str) -> str | None:
    spec = importlib.util.find_spec(package)
    is_package = spec and spec.submodule_search_locations
    return os.path.dirname(spec.origin) if spec and is_package and spec.origin else None


def _on_python_path(pattern: str) -> list[str]:
    return [path for folder in sys.path for path in sorted(glob.glob(f"{glob.escape(folder)}/{pattern}"))]


def _text(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""
