"""TLS on the listener, between peers and from commands, with openssl's certificates."""

import json
import shutil
import ssl
import subprocess

import pytest

from ringwatch.config import sources
from ringwatch.config.secrets import read_tls
from ringwatch.config.settings import Settings, SettingsError
from tests.labs.agent import TOKEN, Agent, free_port, ringwatch
from tests.labs.certificates import Authority
from tests.labs.cluster import loopback_cluster
from tests.labs.support import require_programs, wait_for

pytestmark = pytest.mark.lab


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "authority")


def test_agents_ring_and_commands_work_with_one_certificate_for_all(tmp_path, authority):
    tls = authority.issue(tmp_path, "DNS:agents.test")
    trust = {"RINGWATCH_TLS_CA_FILE": authority.file, "RINGWATCH_TLS_SERVER_NAME": "agents.test"}
    with loopback_cluster(tmp_path, 2, tls_server_name="agents.test", **tls) as cluster:
        cluster.wait_until_healthy()
        agent = f"--agent={cluster[1].address}"
        answers = json.loads(ringwatch("status", "--cluster", "--json", agent, **trust).stdout)
        assert {each["node"] for each in answers["nodes"]} == {"node1", "node2"}
        assert ringwatch("release", agent, RINGWATCH_TOKEN=TOKEN, **trust).returncode == 0
        mistakes = {
            "takes only TLS": [],
            "not valid for '127.0.0.1'": [f"--tls-ca-file={authority.file}"],
            "cannot speak TLS": [
                f"--tls-ca-file={Authority(tmp_path / 'another').file}",
                "--tls-server-name=agents.test",
            ],
        }
        for complaint, flags in mistakes.items():
            result = ringwatch("status", agent, *flags)
            assert (result.returncode, result.stderr.count("\n")) == (3, 1)
            assert complaint in result.stderr


def test_a_peer_that_is_not_trusted_or_has_tls_off_is_left_out_and_not_blamed(tmp_path, authority):
    cluster = loopback_cluster(tmp_path, 4)
    for number in (1, 2):
        cluster[number].settings |= authority.issue(cluster[number].folder)
    cluster[3].settings |= Authority(tmp_path / "another").issue(cluster[3].folder)
    with cluster:
        cluster[1].wait_for(
            lambda metrics: (metrics.value("ring_probes_total", result="ok") or 0) > 2, "rings"
        )
        wait_for(lambda: "cannot speak TLS" in cluster[3].log, cluster.logs)
        assert cluster[3].probes("ok") == cluster[4].probes("ok") == 0
        assert not cluster.faults()
        result = ringwatch("status", f"--agent={cluster[4].address}", f"--tls-ca-file={authority.file}")
        assert "it seems to have TLS off" in result.stderr


def test_a_renewed_certificate_is_served_once_its_key_has_come_too(tmp_path, authority):
    old, new = authority.issue(tmp_path / "old"), authority.issue(tmp_path / "new")
    first = old["tls_cert_file"].read_text()
    with Agent(tmp_path, **old) as agent:

        def served():
            return ssl.get_server_certificate((agent.host, agent.port), timeout=20)

        shutil.copy(new["tls_cert_file"], old["tls_cert_file"])
        wait_for(lambda: "keeping the last certificate" in agent.log, "the warning")
        assert served() == first
        shutil.copy(new["tls_key_file"], old["tls_key_file"])
        wait_for(lambda: served() == new["tls_cert_file"].read_text(), "the new certificate")


@pytest.mark.parametrize(
    ("key", "file", "complaint"),
    [
        ("tls_key_file", None, "TLS needs all of"),
        ("tls_key_file", "absent", "cannot read the key file"),
        ("tls_key_file", "authority/ca.key", "a certificate and its own key"),
        ("tls_ca_file", "tls.key", "must hold certificates in PEM"),
    ],
)
def test_unusable_files_stop_the_agent_with_one_line(tmp_path, authority, key, file, complaint):
    settings = authority.issue(tmp_path) | {key: file and tmp_path / file}
    result = ringwatch("run", *Agent(tmp_path, **settings).flags)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert complaint in result.stderr


@pytest.mark.parametrize("name", [".cluster.local", "a..b", "agents.test:443"])
def test_a_server_name_that_tls_cannot_carry_is_bad_input(name):
    with pytest.raises(SettingsError, match="is not a DNS name"):
        sources.load(None, {}, {"tls_server_name": name})


@pytest.mark.parametrize(("name", "complaint"), [("a..b", "not a DNS name"), ("a.b", "needs --tls-ca-file")])
def test_a_command_refuses_a_server_name_that_it_could_not_check(name, complaint):
    result = ringwatch("status", f"--agent=127.0.0.1:{free_port()}", f"--tls-server-name={name}")
    assert result.returncode == 2
    assert complaint in result.stderr


def test_a_weak_key_is_named_as_such(tmp_path):
    require_programs("openssl")
    certificate, key = tmp_path / "tls.crt", tmp_path / "tls.key"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:1024", "-noenc", "-subj", "/CN=weak"]
    subprocess.run([*request, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    with pytest.raises(SettingsError, match="too weak"):
        read_tls(Settings(tls_cert_file=certificate, tls_key_file=key, tls_ca_file=certificate))
