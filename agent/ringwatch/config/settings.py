"""Declares every setting. The file's keys, the variables, the flags and docs/settings.md come from here."""

import dataclasses
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ringwatch.config import values
from ringwatch.config.values import Address, PeerSource, Raw, Service
from ringwatch.model.backends import BackendSpec, Timing
from ringwatch.model.health import Expect
from ringwatch.model.node import EVERY
from ringwatch.model.protocol import LONGEST_SOAK

T = TypeVar("T")

OPTIONAL_COLLECTORS = ("gpu", "kmsg", "pci")


class SettingsError(Exception):
    """The settings cannot be used. The message says which one, where, and why."""


class Option(NamedTuple):
    parse: Callable[[Raw], Any]
    form: str
    default: str | None  # as a user would write it
    help: str


def _option(parse: Callable[[Raw], T], form: str, default: str | None, description: str) -> T:
    field: T = dataclasses.field(
        default_factory=lambda: None if default is None else parse(default),  # type: ignore[assignment]
        metadata={"option": Option(parse, form, default, description)},
    )
    return field


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    listen: Address = _option(
        values.address,
        "HOST:PORT",
        f"127.0.0.1:{values.DEFAULT_PORT}",
        "Where to serve metrics, the API and peers.",
    )
    listen_on_loopback: bool = _option(
        values.boolean, "BOOL", "false", "Also listen on 127.0.0.1, for port forwards and local commands."
    )
    node_name: str | None = _option(
        values.text, "NAME", None, "This node's name in results and logs. The host name if unset."
    )
    peers: tuple[PeerSource, ...] = _option(
        values.peers,
        "LIST",
        "",
        "The agents to run rings with: HOST[:PORT], a Slurm host list, dns:NAME[:PORT], slurm[:PARTITION] "
        "or kubernetes. This agent may be among them.",
    )
    token_file: Path | None = _option(
        values.path, "FILE", None, "A file with the token that peers share, in place of RINGWATCH_TOKEN."
    )
    probe_token_file: Path | None = _option(
        values.path,
        "FILE",
        None,
        "A file with the token for probe, hold and release, in place of RINGWATCH_PROBE_TOKEN.",
    )
    status_access: str = _option(
        values.choice("open", "token", "off"),
        "open|token|off",
        "open",
        "Who may read the page and the status API: anybody, holders of the status token, or nobody.",
    )
    status_token_file: Path | None = _option(
        values.path, "FILE", None, "A file with the status token, in place of RINGWATCH_STATUS_TOKEN."
    )
    tls_cert_file: Path | None = _option(
        values.path, "FILE", None, "This agent's certificate chain. With it, the agent speaks only TLS."
    )
    tls_key_file: Path | None = _option(values.path, "FILE", None, "That certificate's private key.")
    tls_ca_file: Path | None = _option(
        values.path, "FILE", None, "The authorities that sign the agents' certificates."
    )
    tls_server_name: str | None = _option(
        values.server_name,
        "NAME",
        None,
        "A name that every agent's certificate has. If unset, each needs the name that it is listed under.",
    )
    backend: tuple[str, ...] = _option(
        values.backends, "LIST", "auto", "The kinds of ring: auto (by hardware), none, or their names."
    )
    rails: dict[str, str] = _option(
        values.rails,
        "LIST",
        "",
        "The devices to probe, as DEVICE or RAIL=DEVICE, where DEVICE is an RDMA device, an interface, "
        "a PCI address or a subnet. Found by hardware if unset.",
    )
    domain: dict[str, str] = _option(
        values.keyed,
        "LIST",
        "",
        "This node's leaf switch or rack: one name for all rails, or RAIL=NAME. "
        "If unset, each port learns its switch.",
    )
    group: str | None = _option(
        values.text,
        "NAME",
        None,
        "This node's fabric. Nodes of different groups never share a ring and are never compared.",
    )
    kubernetes_service: Service = _option(
        values.service,
        "NAME",
        "ringwatch",
        "The headless Service whose endpoints are the peers, as NAME or NAMESPACE/NAME.",
    )
    service_account_dir: Path = _option(
        values.path,
        "DIR",
        "/var/run/secrets/kubernetes.io/serviceaccount",
        "Where the pod's token, ca.crt and namespace are.",
    )
    topology_label: str | None = _option(
        values.label_key,
        "KEY",
        None,
        "The node label that names the leaf switch or rack, for ports that do not see their switch.",
    )
    group_label: str | None = _option(
        values.label_key, "KEY", None, "The node label that names the fabric, in place of group."
    )
    pod_resources: Path | None = _option(
        values.path,
        "FILE",
        None,
        "The kubelet's socket that lists which pods have GPUs. "
        "If unset, /var/lib/kubelet/pod-resources/kubelet.sock in a pod, or where that exists.",
    )
    node_conditions: bool = _option(
        values.boolean, "BOOL", "false", "Write critical findings to this Node, as conditions and events."
    )
    fabric_condition_delay: float = _option(
        values.time_span,
        "TIME",
        "10m",
        "How long this node alone must fail before RingwatchFabricFault or a drain.",
    )
    drain: str = _option(
        values.choice("none", "slurm", "kubernetes"),
        "none|slurm|kubernetes",
        "none",
        "Where to drain this node while it is unfit, and resume it after a soak.",
    )
    drain_max_percent: int = _option(
        values.whole_number(50, minimum=1),
        "NUMBER",
        "10",
        "The share of the cluster that agents and prologs may drain together. One node always may be.",
    )
    drain_soak: float = _option(
        values.period, "TIME", "10m", "How long a drained node soaks before it is resumed."
    )
    interval: dict[str, float] = _option(
        values.period_by_backend, "TIME", "", "Time between rings: one for all, or as in rdma=15s,nccl=5m."
    )
    probe_timeout: dict[str, float] = _option(
        values.period_by_backend, "TIME", "", "The deadline of each phase of a probe, written like interval."
    )
    collect_interval: float = _option(values.period, "TIME", "15s", "Time between readings of the hardware.")
    gpu_idle_time: float = _option(
        values.time_span, "TIME", "5m", "How long all GPUs must have been unused before a probe takes one."
    )
    local_ring_interval: float = _option(
        values.time_span, "TIME", "1h", "Time between NCCL rings among this node's own GPUs. 0 is never."
    )
    stall_time: float = _option(
        values.period,
        "TIME",
        "2m",
        "How long a job's ranks must wait, with none at work, before job_stalled.",
    )
    max_workers: int = _option(
        values.whole_number(12, minimum=1),
        "NUMBER",
        "12",
        "The most workers that rdma, and tcp, run at once.",
    )
    max_probe_bytes: int = _option(
        values.size, "SIZE", "512MiB", "The most that one lane sends in one interval, whoever asks."
    )
    traffic_class: int | None = _option(
        values.whole_number(255), "NUMBER", None, "The jobs' RoCE traffic class. NCCL_IB_TC, or 0, if unset."
    )
    service_level: int | None = _option(
        values.whole_number(15), "NUMBER", None, "The jobs' service level. NCCL_IB_SL, or 0, if unset."
    )
    pkey: int | None = _option(
        values.whole_number(0xFFFF),
        "NUMBER",
        None,
        "The jobs' InfiniBand partition key for rdma rings, such as 0x8001. The port's first if unset.",
    )
    nccl_env: dict[str, str] = _option(
        values.variables, "LIST", "", "The site's NCCL variables for probes, as NAME=VALUE."
    )
    python: str | None = _option(
        values.program,
        "FILE",
        None,
        "The interpreter for nccl, paddle and torch probes, such as the jobs' own, whose wheels they use.",
    )
    disable_collectors: tuple[str, ...] = _option(
        values.choices(*OPTIONAL_COLLECTORS),
        "LIST",
        "",
        f"Collectors to turn off: {', '.join(OPTIONAL_COLLECTORS)}. Without gpu, NCCL is off.",
    )
    disable_rules: tuple[tuple[str, str], ...] = _option(
        values.rules, "LIST", "", "Findings to turn off, as CAUSE, or CAUSE=DEVICE with a name or pattern."
    )
    expect: Expect = _option(
        values.expectations,
        "LIST",
        "",
        "What this node should have, as in gpus=8,rails=8,mtu=9000. "
        "Also nvlinks, pcie_width, link_rate (Gb/s), power_limit (W), vbios, driver, firmware and nccl.",
    )
    cabling_file: Path | None = _option(
        values.path, "FILE", None, "A CSV file with the columns node, device, switch and switch_port."
    )
    detailed_metrics: tuple[str, ...] = _option(
        values.choices("gpu", "nvlink", "priority", "counters"),
        "LIST",
        "",
        "More series: gpu (rarely used readings), nvlink (each link), priority (each Ethernet priority), "
        "counters (every port counter).",
    )
    dcgm_metrics: bool = _option(
        values.boolean, "BOOL", "false", "Also export dcgm-exporter's DCGM_FI_* names, to take its place."
    )
    include_interfaces: tuple[str, ...] = _option(
        values.items, "LIST", "", "Patterns of interfaces to export although they look virtual."
    )
    exclude_devices: tuple[str, ...] = _option(
        values.items, "LIST", "", "Patterns of interfaces and RDMA devices to leave unread."
    )
    virtual_functions: bool = _option(
        values.boolean, "BOOL", "false", "Also read this host's virtual functions, and their idle interfaces."
    )
    state_dir: Path = _option(
        values.path, "DIR", "/var/lib/ringwatch", "Where to keep what must survive a restart."
    )
    sysfs: Path = _option(values.directory, "DIR", "/sys", "Where the host's sysfs is mounted.")
    kmsg: Path = _option(
        values.path, "FILE", "/dev/kmsg", "The kernel log, or a growing file of its records."
    )
    log_format: str = _option(values.choice("text", "json"), "text|json", "text", "The form of log lines.")
    log_level: str = _option(
        values.choice("debug", "info", "warning", "error"), "LEVEL", "info", "debug, info, warning or error."
    )

    def __post_init__(self) -> None:
        if self.needs_kubernetes and not self.node_name:
            raise SettingsError("Kubernetes knows a node by its name: set node_name from spec.nodeName")
        if (self.topology_label or self.group_label) and not self.has_kubernetes_peers:
            raise SettingsError(
                "topology_label and group_label need `peers: kubernetes`; or set domain, group"
            )
        tls_files = self.tls_cert_file, self.tls_key_file, self.tls_ca_file
        if (any(tls_files) or self.tls_server_name) and not all(tls_files):
            raise SettingsError("TLS needs all of tls_cert_file, tls_key_file and tls_ca_file")
        if self.drain_soak > LONGEST_SOAK:
            raise SettingsError(f"drain_soak may be at most {LONGEST_SOAK // 3600}h")
        if self.group_label and self.group:
            raise SettingsError("set group or group_label, not both")
        if self.topology_label and EVERY in self.domain:
            raise SettingsError("topology_label names the domain of all rails; domain may only add RAIL=NAME")

    @property
    def has_kubernetes_peers(self) -> bool:
        return values.KUBERNETES in self.peers

    @property
    def needs_kubernetes(self) -> bool:
        return self.has_kubernetes_peers or self.node_conditions or self.drain == "kubernetes"

    @property
    def node(self) -> str:
        return self.node_name or socket.gethostname()

    def timing(self, backend: BackendSpec) -> Timing:
        return Timing(
            interval=self.interval.get(backend.name, self.interval.get(EVERY, backend.default_interval)),
            timeout=self.probe_timeout.get(
                backend.name, self.probe_timeout.get(EVERY, backend.default_timeout)
            ),
            phases=backend.phases,
        )


OPTIONS: dict[str, Option] = {field.name: field.metadata["option"] for field in dataclasses.fields(Settings)}
