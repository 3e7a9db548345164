"""Ways to ask NVML in which a call that fails costs only its own value."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import pynvml

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Handle = Any
    Values = dict[str, Any]
    Calls = Mapping[str, Callable[[Handle], object]]

# After these no call can succeed until NVML is loaded afresh.
DRIVER_GONE = {
    pynvml.NVML_ERROR_UNINITIALIZED,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
}
GPU_GONE = {pynvml.NVML_ERROR_GPU_IS_LOST, *DRIVER_GONE}

MEMBER_OF_TYPE = dict(enumerate(("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")))


def attempt(call: Callable[..., Any], *arguments: object) -> Any:
    """Return the call's result, or None if it fails. An error that means the whole GPU is gone is raised."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in GPU_GONE:
            raise
    except ValueError:
        pass  # A sick GPU can return text that is not UTF-8.
    return None


def known(values: Values) -> Values:
    return {name: value for name, value in values.items() if value is not None}


def read_values(calls: Calls, gpu: Handle = None) -> Values:
    return known({name: attempt(call, gpu) for name, call in calls.items()})


def read_fields(gpu: Handle, fields: Sequence[int | tuple[int, int]]) -> list[Any]:
    """Read many fields in one call. A field is an ID, or an ID and a scope. One that fails is None."""
    answers = attempt(pynvml.nvmlDeviceGetFieldValues, gpu, fields) if fields else None
    return [None] * len(fields) if answers is None else [_field_value(answer) for answer in answers]


def read_named_fields(gpu: Handle, fields: Mapping[str, int | tuple[int, int]]) -> Values:
    return known(dict(zip(fields, read_fields(gpu, list(fields.values())))))


def memory(device: Handle) -> Any:
    # Version 1 counts the driver's reserve as used, so an idle GPU would look busy.
    return pynvml.nvmlDeviceGetMemoryInfo(device, version=pynvml.nvmlMemory_v2)


def _field_value(answer: Any) -> Any:
    if answer.nvmlReturn != pynvml.NVML_SUCCESS:
        return None
    member = MEMBER_OF_TYPE.get(answer.valueType)
    return member and getattr(answer.value, member)
