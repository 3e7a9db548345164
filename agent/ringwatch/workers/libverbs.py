"""The libibverbs calls that a probe needs, through ctypes. Names follow <infiniband/verbs.h>."""

from __future__ import annotations

import ctypes
import errno
import os
import resource
import select
from collections.abc import Iterable
from ctypes import POINTER, byref, c_char, c_int, c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

import ring

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SONAME = "libibverbs.so.1"

IBV_LINK_LAYER_ETHERNET = 2
IBV_QPF_GRH_REQUIRED = 1
IBV_MTU_256, IBV_MTU_4096 = 1, 5
IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_WRITE = 1, 2
IBV_QPT_RC = 2
IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS = 1, 2, 3
IBV_WR_RDMA_WRITE, IBV_WR_SEND_WITH_IMM = 0, 3
IBV_SEND_SIGNALED = 2
IBV_WC_RECV = 128
IBV_WC_EX_WITH_IMM, IBV_WC_EX_WITH_COMPLETION_TIMESTAMP = 1 << 1, 1 << 7

# ibv_modify_qp takes a mask of the attributes that are set: each one's name there, and its bit.
ATTRIBUTE_MASKS = {
    "qp_state": ("IBV_QP_STATE", 0),
    "qp_access_flags": ("IBV_QP_ACCESS_FLAGS", 3),
    "pkey_index": ("IBV_QP_PKEY_INDEX", 4),
    "port_num": ("IBV_QP_PORT", 5),
    "ah_attr": ("IBV_QP_AV", 7),
    "path_mtu": ("IBV_QP_PATH_MTU", 8),
    "timeout": ("IBV_QP_TIMEOUT", 9),
    "retry_cnt": ("IBV_QP_RETRY_CNT", 10),
    "rnr_retry": ("IBV_QP_RNR_RETRY", 11),
    "rq_psn": ("IBV_QP_RQ_PSN", 12),
    "max_rd_atomic": ("IBV_QP_MAX_QP_RD_ATOMIC", 13),
    "min_rnr_timer": ("IBV_QP_MIN_RNR_TIMER", 15),
    "sq_psn": ("IBV_QP_SQ_PSN", 16),
    "max_dest_rd_atomic": ("IBV_QP_MAX_DEST_RD_ATOMIC", 17),
    "dest_qp_num": ("IBV_QP_DEST_QPN", 20),
}
# How ibv_modify_qp fails when the kernel finds no route or neighbour for a RoCE partner.
UNREACHABLE = (errno.ETIMEDOUT, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENODEV)

# Each structure's name in the header. Fields that start with an underscore replace unused ones.
STRUCTURES: dict[str, Any] = {}


def _structure(name: str, *runs: tuple[Any, str]) -> Any:
    """Declare a C structure by runs of fields: a type, and the names that have it."""
    fields = [(field, kind) for kind, names in runs for field in names.split()]
    STRUCTURES[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    return STRUCTURES[name]


# The header inlines the data path, which calls the driver through this table. These calls never sleep, and
# PYFUNCTYPE keeps the interpreter's lock during them, so no other lane's thread can cut into a timed write.
_Post = ctypes.PYFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)
ContextOps = _structure(
    "ibv_context_ops",
    (c_void_p * 11, "_before_poll"),
    (ctypes.PYFUNCTYPE(c_int, c_void_p, c_int, c_void_p), "poll_cq"),
    (ctypes.PYFUNCTYPE(c_int, c_void_p, c_int), "req_notify_cq"),
    (c_void_p * 12, "_before_post"),
    (_Post, "post_send post_recv"),
)
_Mutex = c_uint64 * (6 if os.uname().machine == "aarch64" else 5)  # glibc's pthread_mutex_t
# The library allocates these, so they end with the last field in use.
Context = _structure(
    "ibv_context",
    (c_void_p, "device"),
    (ContextOps, "ops"),
    (c_void_p * 5, "_other_ops"),
    (c_int, "cmd_fd async_fd num_comp_vectors"),
    (_Mutex, "_mutex"),
    (c_void_p, "abi_compat"),
)
# The end of struct verbs_context, which lies right before an extended context and grows away from it.
EXTENDED_ABI = 2 ** (8 * ctypes.sizeof(c_void_p)) - 1


class ExtendedOps(ctypes.Structure):
    _fields_ = (
        ("create_cq_ex", ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p)),
        ("_priv", c_void_p),
        ("query_device_ex", ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_size_t)),
        ("_older_ops", c_void_p * 10),
        ("_placeholder", c_uint64),
        ("sz", c_size_t),
    )


CqEx = _structure(
    "ibv_cq_ex",
    (c_void_p, "context channel cq_context"),
    (c_uint32, "handle cqe"),
    (_Mutex, "_mutex"),
    (c_uint64 * 6, "_cond"),
    (c_uint32, "comp_events_completed async_events_completed comp_mask"),
    (c_int, "status"),
    (c_uint64, "wr_id"),
    (ctypes.PYFUNCTYPE(c_int, c_void_p, c_void_p), "start_poll"),
    (c_void_p, "next_poll"),
    (ctypes.PYFUNCTYPE(None, c_void_p), "end_poll"),
    (ctypes.PYFUNCTYPE(c_int, c_void_p), "read_opcode"),
    (c_void_p, "read_vendor_err read_byte_len"),
    (ctypes.PYFUNCTYPE(c_uint32, c_void_p), "read_imm_data"),
    (c_void_p * 6, "_other_readers"),
    (ctypes.PYFUNCTYPE(c_uint64, c_void_p), "read_completion_ts"),
)
CompChannel = _structure("ibv_comp_channel", (c_void_p, "context"), (c_int, "fd"))
Mr = _structure("ibv_mr", (c_void_p, "context pd addr"), (c_size_t, "length"), (c_uint32, "handle lkey rkey"))
Qp = _structure(
    "ibv_qp", (c_void_p, "context qp_context pd send_cq recv_cq srq"), (c_uint32, "handle qp_num")
)

PortAttr = _structure(
    "ibv_port_attr",
    (c_int, "state max_mtu active_mtu gid_tbl_len"),
    (c_uint32, "port_cap_flags max_msg_sz bad_pkey_cntr qkey_viol_cntr"),
    (c_uint16, "pkey_tbl_len lid sm_lid"),
    (c_uint8, "lmc max_vl_num sm_sl subnet_timeout init_type_reply active_width active_speed phys_state"),
    (c_uint8, "link_layer flags"),
    (c_uint32 * 2, "_added_later"),
)
DeviceAttrEx = _structure(
    "ibv_device_attr_ex",
    (c_uint64 * 33, "_before_stamps"),
    (c_uint64, "completion_timestamp_mask hca_core_clock"),
    (c_uint64 * 32, "_other_capabilities"),
)
CqInitAttrEx = _structure(
    "ibv_cq_init_attr_ex",
    (c_uint32, "cqe"),
    (c_void_p, "cq_context channel"),
    (c_uint32, "comp_vector"),
    (c_uint64, "wc_flags"),
    (c_uint32, "comp_mask flags"),
    (c_void_p, "parent_domain"),
)
PollCqAttr = _structure("ibv_poll_cq_attr", (c_uint32, "comp_mask"))
QpCap = _structure(
    "ibv_qp_cap", (c_uint32, "max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data")
)
QpInitAttr = _structure(
    "ibv_qp_init_attr",
    (c_void_p, "qp_context send_cq recv_cq srq"),
    (QpCap, "cap"),
    (c_int, "qp_type sq_sig_all"),
)
Gid = c_uint64 * 2
GlobalRoute = _structure(
    "ibv_global_route",
    (Gid, "dgid"),
    (c_uint32, "flow_label"),
    (c_uint8, "sgid_index hop_limit traffic_class"),
)
AhAttr = _structure(
    "ibv_ah_attr",
    (GlobalRoute, "grh"),
    (c_uint16, "dlid"),
    (c_uint8, "sl src_path_bits static_rate is_global port_num"),
)
QpAttr = _structure(
    "ibv_qp_attr",
    (c_int, "qp_state cur_qp_state path_mtu path_mig_state"),
    (c_uint32, "qkey rq_psn sq_psn dest_qp_num qp_access_flags"),
    (QpCap, "cap"),
    (AhAttr, "ah_attr alt_ah_attr"),
    (c_uint16, "pkey_index alt_pkey_index"),
    (c_uint8, "en_sqd_async_notify sq_draining max_rd_atomic max_dest_rd_atomic min_rnr_timer port_num"),
    (c_uint8, "timeout retry_cnt rnr_retry alt_port_num alt_timeout"),
    (c_uint32, "rate_limit"),
)
Sge = _structure("ibv_sge", (c_uint64, "addr"), (c_uint32, "length lkey"))
SendWr = _structure(
    "ibv_send_wr",
    (c_uint64, "wr_id"),
    (c_void_p, "next"),
    (POINTER(Sge), "sg_list"),
    (c_int, "num_sge opcode send_flags"),
    (c_char * 4, "imm_data"),
    (c_uint64, "remote_addr"),
    (c_uint32, "rkey"),
    (c_uint8 * 76, "_other_operations"),
)
RecvWr = _structure("ibv_recv_wr", (c_uint64, "wr_id"), (c_void_p, "next sg_list"), (c_int, "num_sge"))
Wc = _structure(
    "ibv_wc",
    (c_uint64, "wr_id"),
    (c_int, "status opcode"),
    (c_uint32, "vendor_err byte_len"),
    (c_char * 4, "imm_data"),
    (c_uint32, "qp_num src_qp wc_flags"),
    (c_uint16, "pkey_index slid"),
    (c_uint8, "sl dlid_path_bits"),
)


class NoRouteError(ring.LinkError):
    """The kernel found no route to a RoCE partner, or no neighbour answered."""


class CardClock:
    """The counter with which a card stamps its completions."""

    def __init__(self, kilohertz: int, mask: int) -> None:
        self._hertz = kilohertz * 1000
        self._mask = mask

    def seconds_between(self, earlier: int, later: int) -> float:
        return ((later - earlier) & self._mask) / self._hertz


class Device:
    """An open device. The end of the process releases it, and all that was made on it."""

    def __init__(self, name: str) -> None:
        self._name = name
        try:
            self.library = ctypes.CDLL(SONAME, use_errno=True)
        except OSError as error:
            raise ring.LocalError(f"{error}; rdma-core provides it (libibverbs1 on Debian)") from error
        self.library.ibv_get_device_name.restype = self.library.ibv_wc_status_str.restype = ctypes.c_char_p
        self.context = self._open()
        self.operations = Context.from_address(self.context.value).ops
        self.protection_domain = self.create("ibv_alloc_pd", self.context)

    def query_port(self, port: int) -> Any:
        attributes = PortAttr()
        self.check("ibv_query_port", self.library.ibv_query_port(self.context, port, byref(attributes)))
        return attributes

    def clock(self) -> CardClock | None:
        """Return the card's clock, or None if it does not stamp completions."""
        extended, attributes = self._extended_operations(), DeviceAttrEx()
        if not extended or not extended.query_device_ex or not extended.create_cq_ex:
            return None
        failed = extended.query_device_ex(self.context, None, byref(attributes), ctypes.sizeof(attributes))
        if failed or not attributes.hca_core_clock or not attributes.completion_timestamp_mask:
            return None
        return CardClock(attributes.hca_core_clock, attributes.completion_timestamp_mask)

    def create_stamping_queue(self, size: int, channel: c_void_p) -> c_void_p:
        """Create a completion queue with stamps, on a card that has a `clock`."""
        flags = IBV_WC_EX_WITH_IMM | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP
        wanted = CqInitAttrEx(cqe=size, channel=channel, wc_flags=flags)
        if handle := self._extended_operations().create_cq_ex(self.context, byref(wanted)):
            return c_void_p(handle)
        raise ring.LocalError(f"ibv_create_cq_ex on {self._name} failed")

    def register(self, buffer: bytearray, access: int) -> Any:
        """Pin a buffer, which the caller must keep, and return its memory region."""
        start, size = (c_char * len(buffer)).from_buffer(buffer), c_size_t(len(buffer))
        try:
            return Mr.from_address(
                self.create("ibv_reg_mr", self.protection_domain, start, size, access).value
            )
        except ring.LocalError as error:
            raise ring.LocalError(f"cannot pin {len(buffer)} bytes: {error}") from error

    def close(self) -> None:
        self.library.ibv_close_device(self.context)

    def create(self, function: str, *arguments: object) -> c_void_p:
        """Call a function that returns a new object, or NULL and an errno."""
        call = getattr(self.library, function)
        call.restype = c_void_p
        if handle := call(*arguments):
            return c_void_p(handle)
        raise self._error(function, ctypes.get_errno())

    def check(self, function: str, status: int) -> None:
        """Raise if a function returned an errno."""
        if status:
            raise self._error(function, abs(status))

    def _extended_operations(self) -> Any:
        """Find the calls that the header inlines with `verbs_get_ctx_op`."""
        if Context.from_address(self.context.value).abi_compat != EXTENDED_ABI:
            return None
        operations = ExtendedOps.from_address((self.context.value or 0) - ctypes.sizeof(ExtendedOps))
        return operations if operations.sz >= ctypes.sizeof(ExtendedOps) + ctypes.sizeof(Context) else None

    def _error(self, function: str, number: int) -> ring.LocalError:
        text = f"{function} on {self._name} failed: {os.strerror(number)}"
        if number == errno.ENOMEM or function == "ibv_reg_mr":  # queues are pinned too
            limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
            shown = "unlimited" if limit == resource.RLIM_INFINITY else f"{limit} bytes"
            text += f"; RLIMIT_MEMLOCK is {shown}, and CAP_IPC_LOCK waives it"
        elif function == "ibv_open_device":
            text += "; a probe needs to read and write /dev/infiniband/uverbs*"
        return ring.LocalError(text)

    def _open(self) -> c_void_p:
        count = c_int()
        self.library.ibv_get_device_list.restype = POINTER(c_void_p)
        # The list is NULL, and the count 0, where the kernel has no RDMA support.
        listed = self.library.ibv_get_device_list(byref(count))
        devices = [c_void_p(listed[index]) for index in range(count.value)]
        by_name = {self.library.ibv_get_device_name(device).decode(): device for device in devices}
        if self._name not in by_name:
            raise ring.LocalError(
                f"libibverbs does not find {self._name} (it finds {', '.join(sorted(by_name)) or 'none'}); "
                "it needs /dev/infiniband and the card's provider (ibverbs-providers on Debian)"
            )
        return self.create("ibv_open_device", by_name[self._name])


class QueuePair:
    """A reliable-connected queue pair, with a completion queue of its own."""

    def __init__(self, device: Device, *, sends: int, receives: int, clock: CardClock | None = None) -> None:
        """With the card's `clock`, `stamp` is that of the latest completion."""
        self.clock, self.stamp = clock, 0
        self._device = device
        self._operations = device.operations
        self._channel = device.create("ibv_create_comp_channel", device.context)
        size = sends + receives
        if clock:
            self._queue = device.create_stamping_queue(size, self._channel)
            self._readers, self._no_options = CqEx.from_address(self._queue.value), byref(PollCqAttr())
        else:
            self._queue = device.create("ibv_create_cq", device.context, size, None, self._channel, 0)
        capacity = QpCap(max_send_wr=sends, max_recv_wr=receives, max_send_sge=1, max_recv_sge=1)
        wanted = QpInitAttr(send_cq=self._queue, recv_cq=self._queue, cap=capacity, qp_type=IBV_QPT_RC)
        self._handle = device.create("ibv_create_qp", device.protection_domain, byref(wanted))
        self.number: int = Qp.from_address(self._handle.value).qp_num
        self._completion = Wc()
        self._refused_request = byref(c_void_p())

    def modify(self, **attributes: object) -> None:
        mask = sum(1 << ATTRIBUTE_MASKS[name][1] for name in attributes)
        status = self._device.library.ibv_modify_qp(self._handle, byref(QpAttr(**attributes)), mask)
        if status in UNREACHABLE and "ah_attr" in attributes:
            raise NoRouteError(f"ibv_modify_qp found no way to the partner: {os.strerror(status)}")
        self._device.check("ibv_modify_qp", status)

    def post_send(self, requests: Any) -> None:
        status = self._operations.post_send(self._handle, byref(requests), self._refused_request)
        self._device.check("ibv_post_send", status)

    def post_empty_receive(self) -> None:
        status = self._operations.post_recv(self._handle, byref(RecvWr()), self._refused_request)
        self._device.check("ibv_post_recv", status)

    def poll(self) -> Any:
        """Return the next completion, which is valid until the next call, or None."""
        completion = self._completion
        if self.clock:
            count = self._poll_with_stamp()
        else:
            count = self._operations.poll_cq(self._queue, 1, byref(completion))
        if count < 0:
            raise ring.LocalError(f"ibv_poll_cq failed with {count}")
        if count and completion.status:
            meaning = self._device.library.ibv_wc_status_str(completion.status).decode()
            raise ring.LinkError(f"{meaning} (status {completion.status})")
        return completion if count else None

    def wait(self, seconds: float) -> Any:
        """Like `poll`, but sleep until the card interrupts or the time is up."""
        self._device.check("ibv_req_notify_cq", self._operations.req_notify_cq(self._queue, 0))
        # What completed before that request raises no interrupt.
        if completion := self.poll():
            return completion
        if select.select([CompChannel.from_address(self._channel.value).fd], [], [], seconds)[0]:
            # Events need acknowledging only before a queue is destroyed, which is left to the kernel.
            self._device.library.ibv_get_cq_event(self._channel, byref(c_void_p()), byref(c_void_p()))
        return self.poll()

    def _poll_with_stamp(self) -> int:
        """Do as ibv_poll_cq does, which cannot read a stamp."""
        queue, readers, completion = self._queue, self._readers, self._completion
        if error := readers.start_poll(queue, self._no_options):
            return 0 if error == errno.ENOENT else -abs(error)
        completion.status = readers.status
        if not completion.status:  # nothing else is valid in a failed completion
            completion.opcode = readers.read_opcode(queue)
            self.stamp = readers.read_completion_ts(queue)
            if completion.opcode == IBV_WC_RECV:
                completion.imm_data = bytes(c_uint32(readers.read_imm_data(queue)))
        readers.end_poll(queue)
        return 1


def write_requests(
    source: Any, remote_addr: int, rkey: int, size: int, piece: int, marks: Iterable[int] = ()
) -> Any:
    """Build a chain of RDMA writes from a memory region.

    The last reports its completion, and so do those at the positions in `marks`.
    """
    offsets = range(0, size, piece)
    chain = (SendWr * len(offsets))()
    for position, offset in enumerate(offsets):
        request = chain[position]
        request.opcode, request.remote_addr, request.rkey = IBV_WR_RDMA_WRITE, remote_addr + offset, rkey
        request.sg_list = ctypes.pointer(Sge(source.addr + offset, min(piece, size - offset), source.lkey))
        request.num_sge = 1
        if position:
            chain[position - 1].next = ctypes.addressof(request)
    for position in (*marks, -1):
        chain[position].send_flags = IBV_SEND_SIGNALED
    return chain


def repeated_writes(source: Any, remote_addr: int, rkey: int, count: int) -> Any:
    """Build a chain that writes a whole memory region `count` times over. The last reports its completion."""
    chain = write_requests(source, remote_addr, rkey, count * source.length, source.length)
    for request in chain:
        request.remote_addr, request.sg_list[0].addr = remote_addr, source.addr
    return chain


def signal_request(signal: bytes) -> Any:
    """Build a send of four bytes that travel in the header, and so need no buffer at either end."""
    return SendWr(opcode=IBV_WR_SEND_WITH_IMM, send_flags=IBV_SEND_SIGNALED, imm_data=signal)
