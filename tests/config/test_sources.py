"""The file, the environment and the flags: which one wins, and what a mistake in each is told."""

import pytest

from ringwatch.config import sources
from ringwatch.config.settings import Settings, SettingsError
from ringwatch.config.values import PeerSource
from ringwatch.model.backends import NCCL, RDMA, TCP

SERVICE_LINKS = {
    "RINGWATCH_SERVICE_HOST": "192.0.2.1",
    "RINGWATCH_SERVICE_PORT": "19476",
    "RINGWATCH_SERVICE_PORT_HTTP_METRICS": "19476",
    "RINGWATCH_PORT": "tcp://192.0.2.1:19476",
    "RINGWATCH_PORT_19476_TCP": "tcp://192.0.2.1:19476",
    "RINGWATCH_PORT_19476_TCP_ADDR": "192.0.2.1",
    "RINGWATCH_PORT_19476_TCP_PORT": "19476",
    "RINGWATCH_PORT_19476_TCP_PROTO": "tcp",
    "RINGWATCH_PEERS_PORT": "tcp://192.0.2.2:19476",
    "RINGWATCH_PEERS_SERVICE_HOST": "192.0.2.2",
}


@pytest.fixture
def load(tmp_path):
    def load(content="", environment=None, **flags):
        file = tmp_path / "site.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return sources.load(file, environment or {}, flags)

    return load


def test_defaults():
    settings = sources.load(None, {}, {})
    assert str(settings.listen) == "127.0.0.1:19476"
    assert (settings.peers, settings.backend, settings.gpu_idle_time) == ((), ("auto",), 300)
    assert [settings.timing(backend).interval for backend in (RDMA, NCCL, TCP)] == [15, 300, 15]


def test_each_source_wins_over_those_before_it(load):
    settings = load(
        "node_name: file\nlog_level: debug\ngpu_idle_time: 1\n",
        {"RINGWATCH_NODE_NAME": "variable", "RINGWATCH_GPU_IDLE_TIME": "2"},
        node_name="flag",
    )
    assert (settings.collect_interval, settings.log_level) == (15, "debug")
    assert (settings.gpu_idle_time, settings.node_name) == (2, "flag")


def test_an_empty_variable_is_unset_and_an_empty_flag_clears_a_list(load):
    assert load("peers: a", {"RINGWATCH_PEERS": ""}).peers == (PeerSource("a", None),)
    assert load("peers: a", peers="").peers == ()


def test_a_backends_own_time_wins_over_the_one_for_all(load):
    settings = load(interval="nccl=1h,20s", probe_timeout="nccl=1m")
    assert (settings.timing(NCCL).interval, settings.timing(NCCL).timeout) == (3600, 60)
    assert (settings.timing(TCP).interval, settings.timing(TCP).timeout) == (20, TCP.default_timeout)


@pytest.mark.parametrize(
    "content",
    [
        "peers: a,b",
        "peers: [a, b]",
        "---\npeers:\n  - a  # the first\n  - 'b'\n",
        "peers: |\n  a\n  b\n",
        "peers: >\n  a\n  b\n",
        '{"peers": ["a", "b"]}',
        "peers:\r\n- a\r\n- b\r\n".encode("utf-8-sig"),
        "peers: a,b".encode("utf-16"),
        "peers:\n\xa0\xa0-\xa0a\n\xa0\xa0-\xa0b\n",
        "group: &first a\npeers: [*first, b]",
    ],
)
def test_ways_to_write_a_list_in_the_file(load, content):
    assert load(content).peers == (PeerSource("a", None), PeerSource("b", None))


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "---\n", "peers:\n", "node_name: null\n"])
def test_a_file_that_sets_nothing(load, content):
    assert load(content) == Settings()


@pytest.mark.parametrize("name", ["007", "no", "1e3", "12:30"])
def test_yaml_does_not_retype_a_name(load, name):
    assert load(f"node_name: {name}").node == name


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("peers: a\nintervall: 5s", "line 2: unknown setting 'intervall'; the nearest is 'interval'"),
        ("node-name: a", "line 1: unknown setting 'node-name'; the nearest is 'node_name'"),
        ("token: secret", "the nearest is 'token_file'"),
        ("\ncollect_interval: soon", "line 2: collect_interval: 'soon' is not a time"),
        ("listen: [a, b]", "line 1: listen: expected one value"),
        ("peers: a\npeers: b", "line 2: 'peers' is set twice"),
        ("interval:\n  tcp: 1\n  tcp: 2", "line 3: 'tcp' is set twice"),
        ("peers:\n  - dns: agents", "line 2: an item of peers must be plain text"),
        ("peers: &loop [*loop]", "must be plain text"),
        ("listen=a", "line 1: expected lines of the form `key: value`"),
        ("peers:\n\t- a", "line 2: not valid YAML"),
        ("peers:\n\t- a", "use spaces, not tabs"),
        ("listen: [::]:19476", "put quotes around an IPv6 address"),
        ("peers:\n- [2001:db8::1]:19476", "put quotes around an IPv6 address"),
        ("exclude_devices: *_bond", "put quotes around a value that starts with a sign"),
        ("exclude_devices: !mlx5_0", "line 1: the tag !mlx5_0 means nothing here"),
        ("peers: !!python/object/apply:os.getcwd []", "means nothing here"),
        ('node_name: "\\UFFFFFFFF"', "out of range"),
        ('node_name: "\\U00110000"', "out of range"),
        ("peers: a\n---\npeers: b", "line 2: not valid YAML"),
        ("node_name: a".encode("utf-16-le"), "save it as plain text in UTF-8"),
        pytest.param("peers: " + "[" * 600, "nested too deeply", id="deep"),
        pytest.param("#" * (2 << 20), "larger than 1 MiB", id="large"),
    ],
)
def test_a_mistake_in_the_file_is_located(load, content, complaint):
    with pytest.raises(SettingsError, match=r"site\.yaml") as refusal:
        load(content)
    assert complaint in str(refusal.value)


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))
BOMBS = {
    "aliases of aliases": (LAUGHS, "must be plain text"),
    "brackets": ("peers: " + "[" * 1_000_000, "nested too deeply"),
    "dashes": ("- " * 500_000, "nested too deeply"),
    "a long key": (f"? {'k' * 50_000}\n: 1", "unknown setting"),
    "a long value": (f"listen: {'a' * 50_000}", "is not HOST"),
}


@pytest.mark.slow
@pytest.mark.timeout(30)  # unchecked, some would take hours
@pytest.mark.parametrize(("content", "complaint"), BOMBS.values(), ids=BOMBS)
def test_a_bomb_is_refused_in_one_short_line(load, content, complaint):
    with pytest.raises(SettingsError, match=complaint) as refusal:
        load(content)
    assert len(str(refusal.value)) < 600


def test_bytes_that_do_not_decode_stop_nothing(load):
    assert load(b"# Gr\xfc\xdfe\nnode_name: a").node_name == "a"


def test_the_peers_of_a_large_cluster_are_no_bomb(load):
    assert len(load("peers:\n" + "".join(f"- gpu{n}.example\n" for n in range(4096))).peers) == 4096


def test_a_file_that_cannot_be_read(tmp_path):
    with pytest.raises(SettingsError, match=r"absent\.yaml: No such file"):
        sources.load(tmp_path / "absent.yaml", {}, {})


@pytest.mark.parametrize(
    ("variable", "complaint"),
    [
        ("RINGWATCH_PEER", "unknown variable RINGWATCH_PEER .* the nearest is RINGWATCH_PEERS"),
        ("RINGWATCH_TOKN", "the nearest is RINGWATCH_TOKEN$"),
        ("RINGWATCH_PORT", "unknown variable RINGWATCH_PORT"),
        ("RINGWATCH_LOG_LEVEL", "RINGWATCH_LOG_LEVEL: '9000' is not one of"),
    ],
)
def test_a_mistake_in_the_environment_is_named(load, variable, complaint):
    with pytest.raises(SettingsError, match=complaint):
        load("", {variable: "9000"})


def test_a_mistake_in_a_flag_is_named(load):
    with pytest.raises(SettingsError, match="--gpu-idle-time: 'x' is not a time"):
        load(gpu_idle_time="x")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("peers: kubernetes", "set node_name from spec.nodeName"),
        ("node_conditions: true", "set node_name from spec.nodeName"),
        ("peers: kubernetes, gpu1", "cannot be listed with other peers"),
        ("peers: gpu1\ntopology_label: leaf", "need `peers: kubernetes`"),
        ("{peers: kubernetes, node_name: n, group: a, group_label: b}", "not both"),
        ("{peers: kubernetes, node_name: n, domain: a, topology_label: b}", "may only add RAIL=NAME"),
        ("group_label: fabric=east", "is not the key of a label"),
        ("kubernetes_service: ringwatch.monitoring.svc", "NAME or NAMESPACE/NAME"),
    ],
)
def test_kubernetes_settings_that_cannot_work(load, content, complaint):
    with pytest.raises(SettingsError, match=complaint):
        load(content)


def test_variables_that_are_not_settings_are_ignored(load):
    others = {"RINGWATCH_TOKEN": "a", "RINGWATCH_PROBE_TOKEN": "b", "RINGWATCH_AGENT": "c", "PEERS": "d"}
    assert load("", SERVICE_LINKS | others) == Settings()
