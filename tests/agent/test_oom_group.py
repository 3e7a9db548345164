"""The OOM killer on cgroup v2, in a guest, with a cgroup that is set up as the kubelet does it."""

import pytest

from tests.labs.agent import RINGWATCH
from tests.labs.roce_guest.machine import Machine

pytestmark = [pytest.mark.lab, pytest.mark.soak, pytest.mark.timeout(900)]

CGROUP = "/sys/fs/cgroup/container"
MAKE_CGROUP = f"""
ip link set lo up
mount -t cgroup2 none /sys/fs/cgroup
echo +memory > /sys/fs/cgroup/cgroup.subtree_control
mkdir {CGROUP}
echo 300M > {CGROUP}/memory.max
echo 1 > {CGROUP}/memory.oom.group
"""
JOIN = f"echo $$ > {CGROUP}/cgroup.procs"
GREEDY_PROBE = f"{JOIN}; echo 1000 > /proc/$$/oom_score_adj; exec tail /dev/zero"
HEALTH = (
    "python -Sc \"import urllib.request as r; print(r.urlopen('http://127.0.0.1:19476/healthz').status)\""
)


def start_agent(guest, variables=""):
    agent = guest.spawn(f"{JOIN}; exec env {variables} {RINGWATCH} run --state-dir=/run/state")
    guest.run(f"until {HEALTH}; do sleep 1; done", timeout=400)
    return agent


def test_an_agent_in_a_pod_outlives_a_probe_that_is_killed_for_memory(tmp_path):
    with Machine(tmp_path, cpus=1, memory_mib=1024) as guest:
        guest.run(MAKE_CGROUP)
        # Outside a pod the agent leaves its cgroup alone, which shows what the kubelet's setting does.
        unprotected = start_agent(guest)
        assert guest.spawn(GREEDY_PROBE).wait() == unprotected.wait() == -9

        start_agent(guest, "KUBERNETES_SERVICE_HOST=127.0.0.1")
        assert guest.spawn(GREEDY_PROBE).wait() == -9
        assert guest.run(HEALTH) == "200\n"
