"""The chart on a real API server. No pod runs, so these need neither root nor kubelets."""

import asyncio
import itertools
import json
import ssl
from contextlib import AsyncExitStack, aclosing, closing
from http.client import HTTPSConnection

import pytest

from ringwatch.cluster.kubernetes import taints
from ringwatch.cluster.kubernetes.api import ApiError, KubernetesApi
from ringwatch.cluster.kubernetes.nodes import read_node
from ringwatch.config.settings import Settings
from ringwatch.drain.kubernetes import KubernetesBackend
from ringwatch.model.drain import DrainCause
from ringwatch.model.findings import Component
from tests.cluster import kubernetes_objects as objects
from tests.deploy.chart import Release, agent_pod, cleanup_job, render
from tests.labs.agent import ringwatch
from tests.labs.kubernetes.control_plane import control_plane
from tests.labs.kubernetes.programs import CommandError
from tests.labs.support import third_party_data, wait_for

pytestmark = pytest.mark.lab

KUBELETS_CONDITION = {"type": "Ready", "status": "True"}
GPU_FAULT = {"type": "RingwatchGpuFault", "status": "True"}
ALWAYS_GRANTED = {
    "endpointslices.discovery.k8s.io [list]",
    "pods [list]",
    "resourceclaims.resource.k8s.io [get]",
}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("plane")) as plane:
        yield plane


def permissions(release):
    """Beyond those that every account has."""

    def listed(account):
        user = f"--as=system:serviceaccount:{release.namespace}:{account}"
        table = release.kubectl("auth", "can-i", "--list", "--no-headers", user)
        return {" ".join(line.replace("[]", "").split()) for line in table.splitlines()}

    return listed(release.name) - listed("stranger")


def refusal(plane, token, method, path, body):
    """What the API server has against a request, if anything. kubectl would first read what it patches."""
    form = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
    trust = ssl.create_default_context(cafile=plane.ca)
    with closing(HTTPSConnection(plane.host, plane.port, context=trust)) as server:
        server.request(
            method, path, json.dumps(body), {"Authorization": f"Bearer {token}", "Content-Type": form}
        )
        with server.getresponse() as response:
            return json.load(response)["message"] if response.status >= 300 else ""


def test_it_installs_without_the_operator_keeps_its_tokens_and_leaves_nothing(plane, tmp_path):
    release = Release(plane, "plain", "ringwatch-plain")
    assert "no Prometheus Operator" in release.install()
    assert permissions(release) == ALWAYS_GRANTED
    assert "data" not in release.get("secret", release.name)
    release.run_token_job(tmp_path)
    tokens = release.tokens()
    assert len(set(tokens.values())) == 3

    release.install(settings={"topology_label": "rack"})
    assert permissions(release) == {*ALWAYS_GRANTED, "nodes [get]"}
    release.install(settings={"group_label": "fabric"})
    assert permissions(release) == {*ALWAYS_GRANTED, "nodes [get list]"}
    release.run_token_job(tmp_path)
    assert release.tokens() == tokens
    assert "probe-token:" not in release.helm("get", "manifest", release.name)

    assert f"daemonset.apps/{release.name}" in release.leftovers()
    release.helm("uninstall", release.name)
    assert release.leftovers() == set()


def test_tokens_that_helm_has_written_outlast_upgrades(plane):
    release = Release(plane, "older", "ringwatch-older")
    release.install(rbac={"create": False})
    tokens = release.tokens()
    assert len(set(tokens.values())) == 3
    release.install()
    assert release.tokens() == tokens


def test_the_usual_values_reach_the_pod(plane):
    plane.kubectl("create", "namespace", "elsewhere")
    in_spec = {
        "imagePullSecrets": [{"name": "registry"}],
        "priorityClassName": "system-node-critical",
        "runtimeClassName": "nvidia",
        "tolerations": [{"operator": "Exists"}],
    }
    Release(plane, "tuned", "tuned").install(
        **in_spec,
        namespaceOverride="elsewhere",
        fullnameOverride="agents",
        port=9999,
        commonLabels={"team": "1"},
        podLabels={"a": "b"},
        podAnnotations={"c": "d"},
        serviceAccount={"name": "mine", "annotations": {"e": "f"}},
        kubeletPath="/data/kubelet/",
        extraArgs=["--log-level=debug"],
    )

    pod = plane.get("daemonset", "agents", "--namespace=elsewhere")["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert (in_spec | {"serviceAccountName": "mine"}).items() <= pod["spec"].items()
    assert {"team": "1", "a": "b"}.items() <= pod["metadata"]["labels"].items()
    assert pod["metadata"]["annotations"]["c"] == "d"
    assert (container["args"][-1], container["ports"][0]["containerPort"]) == ("--log-level=debug", 9999)
    assert {"path": "/data/kubelet/pod-resources", "type": ""} in [
        volume.get("hostPath") for volume in pod["spec"]["volumes"]
    ]
    as_agent = ("--as=system:serviceaccount:elsewhere:mine", "--namespace=elsewhere")
    assert plane.kubectl("auth", "can-i", "list", "endpointslices", *as_agent) == "yes\n"


def test_a_hook_shuns_a_dead_node_and_an_agent_stays_on_a_tainted_one(plane):
    plane.spawn(
        "kube-scheduler", f"--kubeconfig={plane.kubeconfig}", "--leader-elect=false", "--secure-port=0"
    )
    taints = {
        "dead": ("node.kubernetes.io/unreachable", "NoExecute"),
        "evicting": ("example.com/gpu-fault", "NoExecute"),
        "ordinary": ("nvidia.com/gpu", "NoSchedule"),
    }
    for name, (key, effect) in taints.items():
        labels = {"kubernetes.io/os": "linux", "name": name}
        status = {"capacity": {"cpu": "8", "memory": "8Gi", "pods": "8"}}
        node = {"metadata": {"name": name, "labels": labels}, "status": status}
        plane.apply(
            {"apiVersion": "v1", "kind": "Node", "spec": {"taints": [{"key": key, "effect": effect}]}, **node}
        )
    plane.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}})

    def is_scheduled(pod, node):
        spec = pod["spec"] | {"nodeSelector": {"name": node}, "serviceAccountName": "default"}
        plane.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": node}, "spec": spec})
        (condition,) = wait_for(
            lambda: plane.get("pod", node)["status"].get("conditions"), "the scheduler", 120
        )
        return condition["status"] == "True"

    hook = cleanup_job(nodeConditions={"enabled": True})
    assert not is_scheduled(hook, "dead")
    assert is_scheduled(hook, "ordinary")
    assert is_scheduled(agent_pod(), "evicting")


def test_the_operators_objects_pass_its_crds(plane):
    crds = third_party_data("operator-crds")
    plane.kubectl("apply", "--server-side", f"--filename={crds}")
    try:
        plane.kubectl("wait", "--for=condition=Established", "crd", "--all", "--timeout=120s")
        release = Release(plane, "monitored", "ringwatch-monitored")
        kinds = "servicemonitors,podmonitors,prometheusrules"
        monitor = {"honorLabels": True, "metricRelabelings": [{"action": "labeldrop", "regex": "uuid"}]}

        assert "serviceMonitor.additionalLabels.release" in release.install(serviceMonitor=monitor)
        assert [each["kind"] for each in release.get(kinds)["items"]] == ["ServiceMonitor", "PrometheusRule"]
        release.install(podMonitor={"enabled": True, **monitor}, tls={"secretName": "certificate"})
        assert [each["kind"] for each in release.get(kinds)["items"]] == ["PodMonitor", "PrometheusRule"]
        with pytest.raises(CommandError, match="targetLable"):
            release.install(serviceMonitor={"relabelings": [{"targetLable": "a"}]})
    finally:
        plane.kubectl("delete", f"--filename={crds}")


class TestWithConditions:
    @pytest.fixture(scope="class")
    @classmethod
    def write(cls, plane):
        """Sends a status patch or an event as the agent on the node `mine`, and returns any refusal."""
        for name in ("mine", "other"):
            status = {"conditions": [KUBELETS_CONDITION], "capacity": {"cpu": "8"}}
            metadata = {"name": name, "labels": {"pool": "a"}}
            plane.apply({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status})
        notes = Release(plane, "confined").install(nodeConditions={"enabled": True})
        assert "Without settings.topology_label" in notes
        tokens = {node: plane.token("ringwatch", "confined", node=node) for node in ("mine", None)}

        def write(node, patch=None, *, kind="Node", sender="mine"):
            if patch:
                return refusal(plane, tokens[sender], "PATCH", f"/api/v1/nodes/{node}/status", patch)
            event = {"metadata": {"generateName": "a-"}, "involvedObject": {"kind": kind, "name": node}}
            return refusal(plane, tokens[sender], "POST", "/api/v1/namespaces/default/events", event)

        wait_for(lambda: "only about its own node" in write("other"), "the policy to take effect", 120, 0.5)
        return write

    def test_an_agent_sets_and_clears_its_own_conditions(self, plane, write):
        for status in ("True", "False"):
            ours = [
                {"type": name, "status": status} for name in ("RingwatchGpuFault", "RingwatchFabricFault")
            ]
            assert write("mine", {"status": {"conditions": ours}}) == ""
            assert plane.conditions()["mine"] == {each["type"]: status for each in ours} | {"Ready": "True"}
        assert write("mine") == ""

    def test_it_writes_about_no_other_node(self, plane, write):
        fault = {"status": {"conditions": [GPU_FAULT]}}
        assert "only about its own node" in write("other", fault)
        assert "only about its own node" in write("mine", fault, sender=None)
        assert "only about its own node" in write("mine", kind="Pod")
        assert plane.conditions()["other"] == {"Ready": "True"}

    @pytest.mark.parametrize(
        "patch",
        [
            {"status": {"conditions": [GPU_FAULT, {"type": "Ready", "status": "False"}]}},
            {"status": {"conditions": [{"type": "Ready", "$patch": "delete"}]}},
            {"status": {"conditions": [{"type": "DiskPressure", "status": "True"}]}},
            {"status": {"capacity": {"cpu": "0"}}},
            {"status": {"addresses": [{"type": "InternalIP", "address": "127.0.0.2"}]}},
            {"metadata": {"labels": None}},
            {"metadata": {"annotations": {"a": "b"}}},
        ],
    )
    def test_it_changes_nothing_else_on_its_node(self, write, patch):
        assert "only its own conditions" in write("mine", patch)

    @pytest.mark.usefixtures("write")
    def test_others_write_as_before(self, plane):
        patch = json.dumps({"status": {"capacity": {"cpu": "16"}}})
        plane.kubectl("patch", "node", "other", "--subresource=status", f"--patch={patch}")
        assert plane.get("node", "other")["status"]["capacity"] == {"cpu": "16"}


THEIRS = {"key": "example.com/theirs", "effect": "NoExecute", "timeAdded": "2025-01-01T00:00:00Z"}
OURS = {"key": "ringwatch/unfit", "value": "xid_fatal", "effect": "NoSchedule"}
LEASES = "/apis/coordination.k8s.io/v1/namespaces/draining/leases"
XID = DrainCause("xid_fatal", "GPU-5ca1ab1e-0000-4000-8000-000000000003 é:", Component.GPU)


class TestWithDrain:
    """The production back end, under the chart's account and policy, on the nodes d0 to d3."""

    @pytest.fixture(scope="class")
    @classmethod
    def accounts(cls, plane, tmp_path_factory):
        folders = {f"d{number}": tmp_path_factory.mktemp("account") for number in range(4)}
        plane.apply(*(objects.node(name) | {"spec": {"taints": [THEIRS]}} for name in folders))
        plane.kubectl("taint", "node", *folders, "node.kubernetes.io/not-ready-")
        Release(plane, "draining").install(settings={"drain": "kubernetes"})
        for node, folder in folders.items():
            (folder / "token").write_text(plane.token("ringwatch", "draining", node=node))
            (folder / "ca.crt").write_text(plane.ca.read_text())
            (folder / "namespace").write_text("draining")

        def is_confined():
            token = (folders["d0"] / "token").read_text()
            return "only its own node" in refusal(plane, token, "PATCH", "/api/v1/nodes/d1?dryRun=All", {})

        wait_for(is_confined, "the policy to take effect", 120, 0.5)
        return folders

    @pytest.fixture
    async def backends(self, plane, accounts):
        async with AsyncExitStack() as stack:
            backends = {}
            for node, folder in accounts.items():
                api = await stack.enter_async_context(
                    aclosing(KubernetesApi(folder, objects.pod_variables(plane)))
                )
                backends[node] = KubernetesBackend(api, Settings(node_name=node), lambda: 4)
            yield backends

    @pytest.mark.parametrize(
        ("node", "patch", "why"),
        [
            ("d1", {"spec": {"taints": [THEIRS, OURS]}}, "only its own node"),
            ("d0", {"spec": {"taints": [OURS]}}, "only its own NoSchedule taint"),
            ("d0", {"spec": {"taints": [THEIRS, OURS | {"effect": "NoExecute"}]}}, "only its own NoSchedule"),
            ("d0", {"spec": {"taints": [THEIRS, OURS | {"key": "another"}]}}, "only its own NoSchedule"),
            ("d0", {"spec": {"unschedulable": True}}, "the node's spec"),
            ("d0", {"metadata": {"labels": {"a": "b"}}}, "the node's metadata"),
        ],
    )
    def test_the_policy_allows_nothing_but_the_taint(self, plane, accounts, node, patch, why):
        token = (accounts["d0"] / "token").read_text()
        assert why in refusal(plane, token, "PATCH", f"/api/v1/nodes/{node}", patch)

    async def test_one_node_wins_a_slot_and_no_other_can_free_it(self, plane, accounts, backends):
        won = await asyncio.gather(*(each.take_slot(1) for each in backends.values()))
        (winner,) = itertools.compress(backends, won)
        loser = next(node for node in backends if node != winner)
        assert (await backends[loser].read_view(with_jobs=False)).slots == {1: winner}
        with pytest.raises(ApiError, match="own node's drain slot"):
            await backends[loser].free_slot(1)
        for name, holder in (("ringwatch-drain-2", winner), ("a-leader", loser)):
            lease = {"metadata": {"name": name}, "spec": {"holderIdentity": holder}}
            assert "drain slot" in refusal(
                plane, (accounts[loser] / "token").read_text(), "POST", LEASES, lease
            )
        await backends[winner].read_view(with_jobs=False)
        await backends[winner].free_slot(1)
        assert (await backends[loser].read_view(with_jobs=False)).slots == {}

    async def test_a_taint_comes_and_goes_and_a_concurrent_one_stays(self, plane, backends, monkeypatch):
        async def read_and_be_overtaken(api, name):
            node = await read_node(api, name)
            monkeypatch.undo()
            plane.kubectl("taint", "node", name, "late:NoSchedule")
            return node

        backend = backends["d2"]
        reason = backend.reason_for(XID, needs_person=True)
        monkeypatch.setattr(taints, "read_node", read_and_be_overtaken)
        assert await backend.drain(reason)
        view = await backend.read_view(with_jobs=True)
        assert (view.reason, view.own_reason.cause, view.own_reason.needs_person) == (
            reason,
            "xid_fatal",
            True,
        )
        assert [await backend.drain("another"), await backend.resume("another")] == [False, False]
        assert await backend.resume(reason)
        assert plane.get("node", "d2")["spec"]["taints"] == [{"key": "late", "effect": "NoSchedule"}, THEIRS]

    async def test_the_uninstall_hook_removes_taints_and_slots(self, plane, backends, tmp_path):
        assert await backends["d3"].take_slot(1)
        assert await backends["d3"].drain("xid_fatal")
        hooks = render(
            "--namespace=draining",
            "--show-only=templates/remove-conditions.yaml",
            settings={"drain": "kubernetes"},
        )
        (job,) = hooks.pop("Job")
        plane.apply(*itertools.chain(*hooks.values()))
        (tmp_path / "token").write_text(plane.token("ringwatch-cleanup", "draining"))
        (tmp_path / "ca.crt").write_text(plane.ca.read_text())
        (tmp_path / "namespace").write_text("draining")
        command = (
            *job["spec"]["template"]["spec"]["containers"][0]["args"],
            f"--service-account-dir={tmp_path}",
        )
        wait_for(lambda: ringwatch(*command, **objects.pod_variables(plane)).returncode == 0, "the hook", 120)
        assert plane.get("node", "d3")["spec"]["taints"] == [THEIRS]
        assert (await backends["d3"].read_view(with_jobs=False)).slots == {}
