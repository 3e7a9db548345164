"""The backends: one module for each kind of ring, and the table of them all."""

from ringwatch.model.backends import BACKENDS
from ringwatch.probes.backends.base import Backend
from ringwatch.probes.backends.nccl import NcclBackend
from ringwatch.probes.backends.paddle import PaddleBackend
from ringwatch.probes.backends.rdma import RdmaBackend
from ringwatch.probes.backends.tcp import TcpBackend
from ringwatch.probes.backends.torch import TorchBackend

_CLASSES: tuple[type[Backend], ...] = (RdmaBackend, NcclBackend, PaddleBackend, TorchBackend, TcpBackend)
_BY_NAME = {each.spec.name: each for each in _CLASSES}
BACKEND_CLASSES = tuple(_BY_NAME[name] for name in BACKENDS)
