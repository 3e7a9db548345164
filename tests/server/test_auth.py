"""Changing the peers' token on running agents."""

import pytest

from tests.labs.agent import ringwatch
from tests.labs.cluster import loopback_cluster
from tests.labs.support import wait_for

OLD, NEW = "the old token", "the new token"


@pytest.mark.lab
def test_no_call_is_refused_while_the_token_changes_node_by_node(tmp_path):
    cluster = loopback_cluster(tmp_path, 2, log_level="debug")
    for agent in cluster:
        agent.settings["token_file"] = agent.folder / "token"
        agent.settings["token_file"].write_text(f"{OLD}\n")

    def give(agent, text):
        changes = agent.log.count("has changed")
        (agent.folder / "next").write_text(text)
        (agent.folder / "next").replace(agent.settings["token_file"])
        wait_for(lambda: agent.log.count("has changed") > changes, "the agent to read it")
        passed = agent.probes("ok")
        wait_for(lambda: agent.probes("ok") > passed + 1, cluster.logs)

    def accepts(token):
        return ringwatch("release", f"--agent={cluster[1].address}", RINGWATCH_TOKEN=token).returncode == 0

    with cluster:
        cluster.wait_until_healthy()
        for text, is_old_accepted in ((f"{NEW}\n{OLD}\n", True), (f"{NEW}\n", False)):
            for agent in cluster:
                give(agent, text)
            assert (accepts(NEW), accepts(OLD)) == (True, is_old_accepted)
        shown = "".join(each.log + each.get("/api/v1/status") + each.get("/metrics") for each in cluster)
    assert "answered 401" not in shown
    assert OLD not in shown
    assert NEW not in shown
