"""The member list, from a fixed list and from the real resolver."""

import asyncio
import contextlib
import ctypes
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.simulator.clock import VirtualLoop
from ringwatch.cluster import discovery as discovery_module
from ringwatch.cluster.discovery import Discovery
from ringwatch.cluster.kubernetes.discovery import EndpointSlice, KubernetesDiscovery, pause_between_lists
from ringwatch.config import values
from ringwatch.config.settings import Settings
from ringwatch.model.node import Location
from ringwatch.model.rings import Member
from tests.labs.agent import TOKEN, Agent
from tests.labs.network import network
from tests.labs.own_namespace import own_namespace
from tests.labs.support import require, require_programs

CLONE_NEWNS = 0x00020000
REFRESH = 0.02


def discover(peers, listen):
    address = values.address(listen)
    return Discovery(values.peers(peers), address, address.host, REFRESH, Location())


@pytest.mark.parametrize(
    ("peers", "listen", "me", "others"),
    [
        ("", "127.0.0.1:1", "127.0.0.1:1", []),
        ("127.0.0.2,127.0.0.1", "127.0.0.1:1", "127.0.0.1:1", ["127.0.0.2:1"]),
        ("127.0.0.2", "127.0.0.1:1", "127.0.0.1:1", ["127.0.0.2:1"]),
        ("127.0.0.1:1,127.0.0.1:2", "127.0.0.1:2", "127.0.0.1:2", ["127.0.0.1:1"]),
        ("127.0.0.2,127.0.0.2:1,127.0.0.2", "127.0.0.1:1", "127.0.0.1:1", ["127.0.0.2:1"]),
        ("127.0.0.1:1,127.0.0.1:2", "0.0.0.0:1", "127.0.0.1:1", ["127.0.0.1:2"]),
        ("[0:0::1]:1,[::1]:2,::1", "[::1]:1", "[::1]:1", ["[::1]:2"]),
    ],
)
def test_a_fixed_list_on_loopback(peers, listen, me, others):
    discovery = discover(peers, listen)
    assert discovery.me.name == me
    assert list(discovery.members) == [me, *others]


@pytest.mark.parametrize(
    ("agents", "lists", "failures", "pause"),
    [(3, 1, 0, 2), (3, 99, 0, 15), (200, 99, 0, 15), (4096, 1, 0, 300), (3, 99, 2, 60), (3, 0, 5000, 120)],
)
def test_kubernetes_is_asked_soon_at_first_and_seldom_by_many_or_in_an_outage(agents, lists, failures, pause):
    assert pause_between_lists(agents, 15, lists=lists, failures=failures) == pytest.approx(pause)


def test_lists_out_of_turn_do_not_raise_the_rate():
    """The collector's own beat makes one now and then."""
    times = []

    async def get(*_request):
        times.append(asyncio.get_running_loop().time())
        return SimpleNamespace(items=[EndpointSlice("IPv4")])

    async def live():
        api = SimpleNamespace(namespace="default", get=get)
        discovery = KubernetesDiscovery(api, Settings(), "192.0.2.1", 15, None, lambda: None)
        for _ in range(10):
            await discovery.read()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(discovery.run(), 3600)

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(live())
    assert sum(time > 600 for time in times) == pytest.approx(3000 / 15, rel=0.2)


class Site:
    """A node with no way out, 192.0.2.1 and 2001:db8::1, whose only name service is a hosts file."""

    def __init__(self, folder):
        self._hosts, self._switch = folder / "hosts", folder / "nsswitch.conf"
        self._switch.write_text("hosts: files\n")
        self.set_hosts()

    def set_hosts(self, *lines):
        # In place and at one length, so that the mount holds and no reader finds it empty.
        self._hosts.touch()
        with self._hosts.open("r+") as file:
            file.write("\n".join(lines).ljust(1000) + "\n")

    def run(self, scenario):
        """Call `scenario` in a thread that enters the namespaces, and takes them with it when it ends."""
        require_programs("mount")
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._enter_and_call, scenario).result()

    def _enter_and_call(self, scenario):
        with own_namespace() as ip:
            require(ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0, "the right to make mount namespaces")
            subprocess.run(["mount", "--make-rprivate", "/"], check=True)
            for file in (self._hosts, self._switch):
                subprocess.run(["mount", "--bind", file, f"/etc/{file.name}"], check=True)
            ip(
                "link set lo up",
                "link add eth0 up type veth peer name switch",
                "link set switch up",
                "address add 192.0.2.1/24 dev eth0",
                "address add 192.0.2.100/24 dev eth0",
                "address add 2001:db8::1/64 dev eth0 nodad",
            )
            # Load balancers set this, and then any address can be bound.
            Path("/proc/sys/net/ipv4/ip_nonlocal_bind").write_text("1")
            scenario()

    def watch(self, discovery_arguments, steps):
        """Await `steps(discovery)` while a Discovery runs."""

        async def watch():
            discovery = discover(*discovery_arguments)
            async with asyncio.TaskGroup() as tasks:
                running = tasks.create_task(discovery.run())
                await steps(discovery)
                running.cancel()

        self.run(lambda: asyncio.run(watch()))


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


async def until(observe, expected):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(10):
            while observe() != expected:  # noqa: ASYNC110 - discovery offers no event to wait for
                await asyncio.sleep(REFRESH)
    assert observe() == expected


async def until_members(discovery, *names):
    await until(lambda: sorted(discovery.members), sorted(names))


HOSTS = (
    "192.0.2.1 node1 agents", "2001:db8::1 node1 agents",
    "192.0.2.2 node2 agents alias", "2001:db8::2 node2 agents",
    "127.0.1.1 debian",  # how Debian lists a machine's own name
)  # fmt: skip


@pytest.mark.lab
@pytest.mark.parametrize(
    ("peers", "listen", "me", "address", "others"),
    [
        ("192.0.2.2,192.0.2.1", "0.0.0.0:1", "192.0.2.1:1", "192.0.2.1", ["192.0.2.2:1"]),
        ("192.0.2.2", "0.0.0.0:1", "192.0.2.1:1", "192.0.2.1", ["192.0.2.2:1"]),
        ("192.0.2.2,192.0.2.100", "0.0.0.0:1", "192.0.2.100:1", "192.0.2.100", ["192.0.2.2:1"]),
        ("192.0.2.2,192.0.2.1", "[::]:1", "192.0.2.1:1", "192.0.2.1", ["192.0.2.2:1"]),
        ("2001:db8::2,2001:db8::1", "[::]:1", "[2001:db8::1]:1", "2001:db8::1", ["[2001:db8::2]:1"]),
        ("node2,node1", "0.0.0.0:1", "node1:1", "192.0.2.1", ["node2:1"]),
        ("node2,node1", "[::]:1", "node1:1", "2001:db8::1", ["node2:1"]),
        ("node1,node2,alias,192.0.2.2,unknown", "192.0.2.1:1", "node1:1", "192.0.2.1", ["node2:1"]),
        ("node2", "0.0.0.0:1", f"{socket.gethostname().lower()}:1", "192.0.2.1", ["node2:1"]),
        ("debian,node2", "0.0.0.0:1", "debian:1", "192.0.2.1", ["node2:1"]),
        ("debian,node2", "192.0.2.100:1", "debian:1", "192.0.2.100", ["node2:1"]),
        ("dns:agents", "0.0.0.0:1", "192.0.2.1:1", "192.0.2.1", ["192.0.2.2:1"]),
        ("dns:agents", "[::]:1", "[2001:db8::1]:1", "2001:db8::1", ["[2001:db8::2]:1"]),
        ("dns:agents:2", "192.0.2.1:1", "192.0.2.1:1", "192.0.2.1", ["192.0.2.1:2", "192.0.2.2:2"]),
    ],
)
def test_an_agent_finds_the_others_and_itself(site, peers, listen, me, address, others):
    async def steps(discovery):
        await until_members(discovery, me, *others)
        assert discovery.me == discovery.members[me] == Member(me, address, 1)

    site.set_hosts(*HOSTS)
    site.watch((peers, listen), steps)


@pytest.mark.lab
def test_members_come_and_go_and_outlast_a_failing_lookup(site, caplog):
    def warnings():
        return caplog.text.count("cannot look up the peer agents")

    async def steps(discovery):
        await until(warnings, 1)
        site.set_hosts("192.0.2.1 agents", "192.0.2.2 agents")
        await until_members(discovery, "192.0.2.1:1", "192.0.2.2:1")
        site.set_hosts("192.0.2.3 agents")
        await until_members(discovery, "192.0.2.1:1", "192.0.2.3:1")
        site.set_hosts()
        await until(warnings, 2)
        assert list(discovery.members) == ["192.0.2.1:1", "192.0.2.3:1"]
        site.set_hosts("192.0.2.4 agents")
        await until_members(discovery, "192.0.2.1:1", "192.0.2.4:1")

    site.watch(("dns:agents", "192.0.2.1:1"), steps)


@pytest.mark.lab
def test_a_host_that_moves_keeps_its_name(site, monkeypatch):
    async def steps(discovery):
        for address in ("192.0.2.2", "192.0.2.3"):
            site.set_hosts(f"{address} node2")
            await until(lambda: discovery.members.get("node2:1"), Member("node2:1", address, 1))

    monkeypatch.setattr(discovery_module, "HOST_REFRESH", REFRESH)
    site.watch(("node2", "192.0.2.1:1"), steps)


@pytest.mark.lab
def test_three_agents_found_by_dns_complete_rings(site, tmp_path):
    settings = {"peers": "dns:agents", "listen": "0.0.0.0", "interval": "1s", "sysfs": "/sys", "port": 19476}

    def agent_on(host):
        place = {"host": host.address, "wrapper": host.wrapper, "environment": {"RINGWATCH_TOKEN": TOKEN}}
        return Agent(tmp_path / host.name, host.name, **place, **settings)

    def rings_with_all(metrics):
        return metrics.value("cluster_members") == 3 and metrics.value("ring_probes_total", result="ok")

    def scenario():
        with network(3) as lab, contextlib.ExitStack() as running:
            agents = [running.enter_context(agent_on(host)) for host in lab.hosts.values()]
            site.set_hosts(*(f"{agent.host} agents" for agent in agents))
            for agent in agents:
                agent.wait_for(rings_with_all, "a ring")
                assert agent.status()["member"] == agent.address
                assert agent.metrics().labels("ring_probes_total", "backend", result="ok") == {("tcp",)}

    site.run(scenario)
