"""Real agents in namespaces find each other through a real API server, and write their conditions to it."""

import pytest

from ringwatch.cluster.conditions import FABRIC_FAULT, GPU_FAULT, TYPES
from tests.cluster import kubernetes_objects as objects
from tests.cluster.kubernetes_objects import FABRIC, LEAF, endpoint, endpoint_slice, node
from tests.labs.cluster import tcp_cluster
from tests.labs.kubelet import Kubelet
from tests.labs.kubernetes.control_plane import control_plane
from tests.labs.kubernetes.programs import install_programs
from tests.labs.support import wait_for

pytestmark = pytest.mark.lab

SWITCH = "10.76.0.254"
SETTINGS = {
    "peers": "kubernetes",
    "topology_label": LEAF,
    "group_label": FABRIC,
    "node_conditions": "true",
    "fabric_condition_delay": "4s",
    "probe_timeout": "8s",
    "disable_collectors": "gpu",
}


class Story:
    def __init__(self, cluster, plane):
        self.cluster, self.plane = cluster, plane

    def list_agents(self, *numbers):
        listed = [endpoint(self.cluster[n].name, self.cluster[n].host) for n in numbers]
        self.plane.apply(endpoint_slice("ringwatch", listed))

    def conditions(self, number):
        listed = self.plane.get("node", f"node{number}")["status"]["conditions"]
        return {each["type"]: each for each in listed if each["type"] in TYPES}

    def wait_for_fabric(self, number, status, reason=None):
        def is_so():
            fabric = self.conditions(number).get(FABRIC_FAULT, {})
            return fabric.get("status") == status and reason in (None, fabric["reason"]) and fabric

        return wait_for(is_so, lambda: f"{status} {reason} on node{number}{self.cluster.logs()}", 120, 0.5)

    def wait_on_all(self, name, value, **labels):
        for agent in self.cluster:
            agent.wait_for(lambda m: m.value(name, **labels) == value, f"{name} to be {value}", timeout=120)


@pytest.fixture
def story(tmp_path):
    install_programs()
    with (
        tcp_cluster(tmp_path, 4, **SETTINGS) as cluster,
        control_plane(tmp_path / "plane", host=SWITCH) as plane,
        Kubelet(tmp_path / "k.sock") as kubelet,
    ):
        account = objects.account(plane, "agent", objects.AGENT_RULES)
        plane.apply(*(node(agent.name, {LEAF: "leaf1", FABRIC: "east"}) for agent in cluster))
        for agent in cluster:
            agent.environment |= objects.pod_variables(plane)
            agent.settings |= {"service_account_dir": account, "pod_resources": kubelet.socket}
        story = Story(cluster, plane)
        story.list_agents(1, 2, 3)
        with cluster:
            yield story


@pytest.mark.timeout(600)
def test_a_join_an_outage_a_switch_and_a_cable(story):
    cluster, plane = story.cluster, story.plane
    cluster.wait_until_healthy()
    story.list_agents(1, 2, 3, 4)
    story.wait_on_all("cluster_members", 4)

    plane.stop_api_server()
    story.wait_on_all("collector_success", 0, collector="discovery")
    story.wait_on_all("cluster_members", 4)
    cluster[4].restart()
    assert cluster[4].metrics().labels("rail_info", "domain", "group") == {("leaf1", "east")}
    plane.start_api_server()
    story.wait_on_all("collector_success", 1, collector="discovery")
    story.wait_on_all("collector_success", 1, collector="conditions")
    cluster.wait_until_healthy()
    assert cluster.findings_ever() == set()

    for number in (1, 2):
        cluster.network.pull_cable(number)
    story.wait_for_fabric(1, "False", "NeighboursFailToo")
    cluster.wait_for_rounds(3, 3)
    assert f"{FABRIC_FAULT} is True" not in cluster[1].log + cluster[2].log

    cluster.network.repair()
    cluster.network.pull_cable(1)
    raised = story.wait_for_fabric(1, "True")
    assert "on rail0" in raised["message"]
    assert story.conditions(1)[GPU_FAULT]["status"] == "Unknown"
    assert plane.get("events", "--field-selector=involvedObject.name=node1")["items"]

    before = len(cluster[1].log)
    cluster[1].restart()
    cluster[1].wait_for(lambda m: m.value("collector_success", collector="conditions"), "a look at the Node")
    cluster.wait_for_rounds(2, 3)
    assert f"{FABRIC_FAULT} is False" not in cluster[1].log[before:]

    cluster.network.repair()
    story.wait_for_fabric(1, "False", "NoCriticalFinding")
    assert not any(f"{FABRIC_FAULT} is True" in cluster[number].log for number in (2, 3, 4))
