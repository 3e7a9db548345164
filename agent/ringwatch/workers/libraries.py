"""Answers one question about the libraries that a job of this interpreter would load."""

from __future__ import annotations

import contextlib
import ctypes
import os
from ctypes import byref, c_char_p, c_int, c_void_p

import channel
import libnccl
import libraries_frameworks
from libraries_loader import apart, first_that_loads, path_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from libraries_loader import Answer


def cuda(initialise: bool) -> Answer:
    """Start CUDA. cuInit makes no context, so it takes no GPU memory and blocks no job."""
    with contextlib.suppress(OSError):
        libnccl.load()  # in a job's order
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return {"error": str(error)}
    version, name = c_int(), c_char_p()
    status = library.cuDriverGetVersion(byref(version)) or (library.cuInit(0) if initialise else 0)
    if status:
        library.cuGetErrorName(status, byref(name))
    return {
        "path": path_of(library),
        "version": version.value,
        "status": status,
        "status_name": (name.value or b"").decode(),
    }


def network(verbs_names: list[str], plugin_names: list[str]) -> Answer:
    plugin = apart(lambda: {"path": path_of(first_that_loads(plugin_names))}) if plugin_names else {}
    return {"plugin": plugin.get("path", ""), **(_verbs_devices(verbs_names) if verbs_names else {})}


def _verbs_devices(names: list[str]) -> Answer:
    """Open each device as NCCL does, which takes the library, a provider and a node in /dev/infiniband."""
    try:
        verbs = first_that_loads(names)
    except OSError as error:
        return {"error": str(error)}
    verbs.ibv_get_device_list.restype = ctypes.POINTER(c_void_p)
    verbs.ibv_get_device_name.restype = c_char_p
    verbs.ibv_open_device.restype = c_void_p
    count = c_int()
    devices = verbs.ibv_get_device_list(byref(count))
    opened, refused = [], {}
    for device in map(c_void_p, devices[: count.value] if devices else ()):
        name = verbs.ibv_get_device_name(device).decode()
        if context := verbs.ibv_open_device(device):
            verbs.ibv_close_device(c_void_p(context))
            opened.append(name)
        else:
            refused[name] = os.strerror(ctypes.get_errno())
    return {"opened": opened, "refused": refused}


def serve(line: channel.Channel) -> None:
    request = line.receive()
    question = request.pop("question")
    if question == "cuda":
        line.send(cuda(**request))
    elif question == "network":
        line.send(network(**request))
    else:
        line.send(libraries_frameworks.software())


if __name__ == "__main__":
    channel.run(serve)
