"""A node with a real kubelet, containerd and runc. It has no pod network: pods must use the host's."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest

from tests.labs.cgroups import can_make_cgroups, child_cgroup, inside, own_cgroups
from tests.labs.kubernetes.images import PAUSE_IMAGE, copy_image_store
from tests.labs.kubernetes.programs import Daemon
from tests.labs.support import require_programs, require_root, wait_for

DNS_ADDRESS = "10.96.0.10"
# When the first process of a PID namespace ends, so do all the others: containerd's shims, and the pods.
NAMESPACES = ("unshare", "--cgroup", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child")

# A node turns Ready only if it has such a file.
NO_POD_NETWORK = {"cniVersion": "0.4.0", "name": "none", "plugins": [{"type": "loopback"}]}
CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true  # lowering the score needs CAP_SYS_RESOURCE
disable_apparmor = true
cni.conf_dir = "{folder}/cni"
"""


def require_kubelets():
    """No package can supply cgroup v1, so this skips in CI too."""
    require_root()
    if not can_make_cgroups():
        pytest.skip("NO POD RAN, SO THE IMAGE AND THE CHART ARE UNPROVEN: kubelets need a writable cgroup v1")
    require_programs("runc")


class Node:
    """`host` is one of `tests.labs.network`. `var_lib` is what the node sees as /var/lib."""

    def __init__(self, folder, host, plane, image_store):
        self.name, self.address = host.name, host.address
        self.var_lib = folder / "lib"
        self._folder, self._host, self._plane = folder, host, plane
        self._cleanup = contextlib.ExitStack()
        self.var_lib.mkdir(parents=True)
        copy_image_store(image_store, self.var_lib / "containerd")

    def start(self):
        self._write_settings()
        cgroups = [self._cleanup.enter_context(child_cgroup(parent)) for parent in own_cgroups()]
        self._daemon = Daemon(
            self._folder / "kubelet.log",
            *inside(*cgroups),
            *("env", f"PATH={self._plane.programs}:{os.environ['PATH']}"),
            *self._host.wrapper,
            *NAMESPACES,
            Path(__file__).with_name("node.sh"),
            *(self._folder, self.name, self.address, self._plane.kubelet_configs[self.name]),
        ).start()
        self._cleanup.callback(self._daemon.stop)

    def wait_until_ready(self):
        def ready():
            self._daemon.assert_running()
            return self._plane.conditions().get(self.name, {}).get("Ready") == "True"

        wait_for(ready, f"{self.name} to be ready", timeout=300, pause=1)

    def stop(self):
        """Pull the plug: the node's pods end without a word to the API server."""
        self._cleanup.close()

    def remove(self):
        self.stop()
        shutil.rmtree(self.var_lib)  # the images are large, and pytest keeps its folders

    def _write_settings(self):
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "authentication": {"x509": {"clientCAFile": str(self._plane.ca)}},
            "protectKernelDefaults": True,
            "makeIPTablesUtilChains": False,
            "oomScoreAdj": int(Path("/proc/self/oom_score_adj").read_text()),
            "failSwapOn": False,
            "resolvConf": "",
            "clusterDomain": "cluster.local",
            "clusterDNS": [DNS_ADDRESS],
            "volumePluginDir": str(self._folder / "flex"),
            "evictionHard": {"memory.available": "100Mi"},  # the defaults trip on a well-filled disk
            "imageGCHighThresholdPercent": 100,  # a collected image could not be pulled again
        }
        (self._folder / "kubelet.json").write_text(json.dumps(kubelet))
        (self._folder / "cni").mkdir(exist_ok=True)
        (self._folder / "cni" / "none.conflist").write_text(json.dumps(NO_POD_NETWORK))
        containerd = CONTAINERD.format(pause=PAUSE_IMAGE, folder=self._folder)
        (self._folder / "containerd.toml").write_text(containerd)
