"""`ringwatch bundle`."""

import io
import json
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.labs.agent import RINGWATCH, Agent, clean_environment, free_port, ringwatch
from tests.labs.cluster import nccl_cluster
from tests.labs.support import wait_for

SECRET = 'a "secret" token'


def files_in(content):
    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        return {each.name.partition("/")[2]: tar.extractfile(each).read().decode() for each in tar}


def bundle(agent, folder, **variables):
    result = ringwatch("bundle", f"--agent={agent.address}", f"--output={folder}", **variables)
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.strip())


@pytest.mark.lab
def test_it_has_readings_versions_probes_and_their_nccl_logs(tmp_path):
    with nccl_cluster(tmp_path, 2) as cluster, cluster:
        cluster.wait_until_healthy()
        cluster.network.blackhole(1)
        wait_for(lambda: cluster[1].status()["lanes"][0]["last_logged_failure"], cluster.logs, timeout=120)
        files = files_in(bundle(cluster[1], tmp_path).read_bytes())
    assert "node1 -> node2 took" in files["probes.txt"]
    for version in ("NVIDIA driver: 590", "firmware 28.", "NCCL: 2.30", "kernel: Linux"):
        assert version in files["versions.txt"]
    assert "ringwatch_gpu_info" in files["metrics.txt"]
    assert json.loads(files["status.json"])["readings"]["rdma"]["ports"][0]["counters"]
    logs = {name.rpartition("-")[2]: text for name, text in files.items() if name.startswith("logs/nccl-")}
    assert "NCCL INFO" in logs["ok.log"]
    assert "NCCL" in logs["down.log"]


@pytest.mark.lab
def test_it_has_the_findings_and_no_token_even_if_the_kernel_log_had_one(tmp_path):
    (tmp_path / "token").write_text(f"{SECRET}\n")
    with Agent(tmp_path, "../a node", token_file=tmp_path / "token") as agent:
        with (tmp_path / "kmsg").open("a") as kmsg:
            kmsg.write(
                f"3,1,1,-;NVRM: Xid (PCI:0000:13:00): 79, name={SECRET}, GPU has fallen off the bus.\n"
            )
        (finding,) = wait_for(agent.findings, "the Xid")
        assert SECRET in finding["evidence"]
        file = bundle(agent, tmp_path, RINGWATCH_TOKEN_FILE=tmp_path / "token")
    assert (file.parent, file.stat().st_mode & 0o777) == (tmp_path, 0o600)
    files = files_in(file.read_bytes())
    assert finding["cause"] in files["summary.txt"]
    assert "[token removed]" in files["status.json"]
    assert not [name for name, text in files.items() if "secret" in text]


@pytest.mark.lab
def test_it_goes_to_a_pipe_and_overwrites_nothing(tmp_path):
    (tmp_path / "earlier.tar.gz").write_text("earlier")
    with Agent(tmp_path) as agent:
        command = ["bundle", f"--agent={agent.address}", "-o"]
        piped = subprocess.check_output([RINGWATCH, *command, "-"], env=clean_environment())
        refused = ringwatch(*command, tmp_path / "earlier.tar.gz")
        too_long = ringwatch(*command, tmp_path / ("x" * 300))
        with_a_word = ringwatch(*command, tmp_path, RINGWATCH_TOKEN="findings")
    for result in (too_long, with_a_word):
        assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert json.loads(files_in(piped)["status.json"])["node"] == "node"
    assert (refused.returncode, (tmp_path / "earlier.tar.gz").read_text()) == (2, "earlier")
    assert "File exists" in refused.stderr


def test_an_agent_that_is_not_there_leaves_no_file(tmp_path):
    result = ringwatch("bundle", f"--agent=127.0.0.1:{free_port()}", f"--output={tmp_path}")
    assert (result.returncode, list(tmp_path.iterdir())) == (3, [])
