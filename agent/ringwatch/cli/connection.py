"""Chooses the agent that a command calls, and what it may take from the settings of this node's agent."""

import contextlib
import dataclasses
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ringwatch.cluster.discovery import is_ip_address, is_loopback, is_own_address
from ringwatch.config import local_agent
from ringwatch.config.local_agent import LocalAgent
from ringwatch.config.secrets import PEER, PROBE, STATUS, read_token
from ringwatch.config.settings import SettingsError
from ringwatch.config.values import DEFAULT_PORT, WILDCARDS, Address

DEFAULT_ADDRESS = Address("127.0.0.1", DEFAULT_PORT)
TOKEN_FILES = {PEER: "token_file", PROBE: "probe_token_file", STATUS: "status_token_file"}
KEYS = ("listen", "node_name", "peers", "tls_ca_file", "tls_server_name", *TOKEN_FILES.values())


@dataclasses.dataclass(repr=False)
class AgentConnection:
    """The agent that a command calls, and the credentials for it. Commands receive it as `agent`.

    `settings` and `variables` are those of this node's agent. The user's flags and variables override them.
    `problems` lists what could not be read, and is printed only if the call then fails.
    """

    address: Address
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_elsewhere: bool = False  # `address` is another node's agent, and the user gave no --config
    is_running: bool = False
    problems: list[str] = dataclasses.field(default_factory=list)
    # From the user's flags and variables.
    token_file: Path | None = None
    status_token_file: Path | None = None
    tls_ca_file: Path | None = None
    tls_server_name: str | None = None

    def token(self, variable: str) -> tuple[bytes, ...]:
        """Return the local agent's token, or nothing if it has none or this user cannot read it."""
        try:
            return read_token(variable, self.settings.get(TOKEN_FILES[variable]), self.variables)
        except SettingsError as error:
            self.problems.append(str(error))
            return ()

    def has_token(self, variable: str) -> bool:
        return TOKEN_FILES[variable] in self.settings or bool(self.variables.get(variable))


def connect(named: Address | None, config: Path | None) -> AgentConnection:
    """Choose the agent to call. Raises SettingsError for a bad `config`, or if the choice is ambiguous."""
    if config:
        chosen = _connection_to(local_agent.find(config)[0])
        return dataclasses.replace(chosen, address=named or chosen.address)
    found, problems = [], []
    for agent in local_agent.find(None):
        try:
            found.append(_connection_to(agent))
        except SettingsError as error:
            problems.append(str(error))
    address = named or DEFAULT_ADDRESS
    for each in found:
        if _listens_at(each, address):
            # The certificate has the agent's name, and not 127.0.0.1.
            if not named or _needs_own_name(each.settings):
                return each
            return dataclasses.replace(each, address=named)
    if len(found) > 1 and not named:
        addresses = ", ".join(str(each.address) for each in found)
        raise SettingsError(f"several agents run here, at {addresses}: choose one with --config or --agent")
    if len(found) == 1 and not named:
        return found[0]
    # Another port on loopback is another agent or a port forward, and may belong to any cluster.
    if len(found) == 1 and not is_loopback(address.host):
        return dataclasses.replace(found[0], address=address, is_elsewhere=True)
    return AgentConnection(address, problems=problems)


def _connection_to(agent: LocalAgent) -> AgentConnection:
    settings = agent.settings(KEYS)
    host, port = settings.get("listen", DEFAULT_ADDRESS)
    if _needs_own_name(settings):
        host = _listed_name(settings, host)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return AgentConnection(Address(host, port), settings, agent.variables, is_running=agent.is_running)


def _needs_own_name(settings: Mapping[str, Any]) -> bool:
    return "tls_ca_file" in settings and "tls_server_name" not in settings


def _listed_name(settings: Mapping[str, Any], listen: str) -> str:
    """Return the name by which peers call this agent, which is the one in its certificate."""
    hosts = [each.host for each in settings.get("peers", ()) if not each.expand and each.partition is None]
    if listen in hosts:
        return listen
    hostname = socket.gethostname().lower()
    own = {name.lower().partition(".")[0] for name in (hostname, settings.get("node_name", hostname))}
    for host in hosts:
        if is_ip_address(host):
            if listen in WILDCARDS and is_own_address(host):
                return str(host)
        elif host.partition(".")[0] in own:
            return str(host)
    return hostname if listen in WILDCARDS else listen


def _listens_at(agent: AgentConnection, address: Address) -> bool:
    listen = agent.settings.get("listen", DEFAULT_ADDRESS)
    if address.port != listen.port:
        return False
    return address in (listen, agent.address) or (listen.host in WILDCARDS and is_loopback(address.host))


def node_settings() -> dict[str, Any]:
    """Return what the local agent's settings say about the hardware, for `doctor`."""
    with contextlib.suppress(SettingsError, ValueError):
        (agent,) = local_agent.find(None)
        return agent.settings(("expect", "disable_rules", "exclude_devices", "virtual_functions"))
    return {}
