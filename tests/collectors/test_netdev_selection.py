"""Cards, bonds and VLANs, which a test cannot count on the kernel to make."""

import pytest

from ringwatch.collectors.links import LinkSummary
from ringwatch.collectors.netdev import LinkSelection


def chosen(*links, addresses=(), include=(), exclude=()):
    by_index = {link.number: link for link in links}
    selection = LinkSelection(include, exclude)
    return [link.name for link in selection.choose(by_index, lambda _: addresses)]


@pytest.mark.parametrize("kind", ["", "ipoib", "bond", "vlan"])
def test_the_nodes_own_links_need_no_address(kind):
    assert chosen(LinkSummary(1, "net0", kind)) == ["net0"]
    assert chosen(LinkSummary(1, "net0", kind), exclude=["net*"]) == []


@pytest.mark.parametrize("kind", ["loopback", "bridge", "dummy", "vxlan", "ipip", "ifb", "tun", "wireguard"])
def test_plumbing_is_left_out_despite_an_address_unless_included(kind):
    assert chosen(LinkSummary(1, "net0", kind), addresses=["10.0.0.1/24"]) == []
    assert chosen(LinkSummary(1, "net0", kind), include=["net*"], exclude=["*"]) == ["net0"]


def test_a_bridge_is_kept_for_a_card_or_bond_among_its_members():
    assert chosen(
        LinkSummary(1, "br-ex", "bridge"),
        LinkSummary(2, "bond0", "bond", master=1),
        LinkSummary(3, "member", "veth", master=2),
        LinkSummary(4, "veth1", "veth", master=1),
        LinkSummary(5, "cni0", "bridge"),
        LinkSummary(6, "veth2", "veth", master=5),
    ) == ["br-ex", "bond0", "member"]


@pytest.mark.parametrize("kind", ["veth", "macvlan", "ipvlan"])
def test_a_container_keeps_a_link_with_an_address(kind):
    assert chosen(LinkSummary(1, "eth0", kind)) == []
    assert chosen(LinkSummary(1, "eth0", kind), addresses=["10.0.0.1/32"]) == ["eth0"]


@pytest.mark.parametrize("names", [["veth1a2b"], ["cilium_host"], ["pod1", "pod2"]])
def test_the_pods_gateway_address_is_not_a_links_own(names):
    links = [LinkSummary(index, name, "veth") for index, name in enumerate(names, start=1)]
    assert chosen(*links, addresses=["10.244.0.1/32"]) == []
