"""Objects for a real API server: Nodes, EndpointSlices, and accounts with the documented permissions."""

import json

RBAC = "rbac.authorization.k8s.io"
NAMESPACE = "default"
LEAF, FABRIC = "example.com/leaf", "example.com/fabric"
AGENT_RULES = [
    ("discovery.k8s.io", "endpointslices", ["list"]),
    ("", "nodes", ["get", "list"]),
    ("", "nodes/status", ["patch"]),
    ("", "events", ["create"]),
    ("", "pods", ["list"]),
    ("resource.k8s.io", "resourceclaims", ["get"]),
]
REMOVER_RULES = [("", "nodes", ["list"]), ("", "nodes/status", ["patch"])]


def node(name, labels=None):
    ready = {"conditions": [{"type": "Ready", "status": "True"}]}
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}, "status": ready}


def endpoint(node_name, address, **conditions):
    return {"nodeName": node_name, "addresses": [address], "conditions": conditions}


def endpoint_slice(service, endpoints, number=0, family="IPv4", port=19476):
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": f"{service}-{number}", "labels": {"kubernetes.io/service-name": service}},
        "addressType": family,
        "ports": [{"name": "http", "port": port}],
        "endpoints": endpoints,
    }


def account(plane, name, rules):
    """Return a folder like the one that the kubelet mounts into a pod."""
    named = {"metadata": {"name": name}}
    plane.apply(
        {"apiVersion": "v1", "kind": "ServiceAccount", **named},
        {
            "apiVersion": f"{RBAC}/v1",
            "kind": "ClusterRole",
            "rules": [
                {"apiGroups": [group], "resources": [kind], "verbs": verbs} for group, kind, verbs in rules
            ],
            **named,
        },
        {
            "apiVersion": f"{RBAC}/v1",
            "kind": "ClusterRoleBinding",
            "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": NAMESPACE}],
            **named,
        },
    )
    folder = plane.folder / f"account-{name}"
    folder.mkdir()
    (folder / "token").write_text(plane.token(name, NAMESPACE))
    (folder / "ca.crt").write_text(plane.ca.read_text())
    (folder / "namespace").write_text(NAMESPACE)
    return folder


def pod_variables(plane):
    return {"KUBERNETES_SERVICE_HOST": plane.host, "KUBERNETES_SERVICE_PORT": str(plane.port)}


def pod(name, node_name, *, main=None, init=None, claims=()):
    """`main` and `init` are the limits of its two containers."""

    def container(called, limits):
        return {"name": called, "image": "none", "resources": {"limits": limits}}

    spec = {
        "nodeName": node_name,
        "serviceAccountName": "agent",
        "containers": [container("main", main)],
        "initContainers": [container("init", init)],
        "resourceClaims": claims,
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def set_status(plane, kind, name, status):
    plane.kubectl(
        "patch", kind, name, "--subresource=status", "--type=merge", "-p", json.dumps({"status": status})
    )
