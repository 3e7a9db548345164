import pytest

from tests.labs.full_node import MAX_SERIES, full_node, series_with_rings
from tests.labs.prometheus import promtool_verdict

pytestmark = pytest.mark.lab


def test_a_healthy_node_has_no_finding_and_few_well_formed_series(tmp_path):
    with full_node(tmp_path, peers="127.0.0.1", disable_rules="nccl_library_missing") as agent:
        agent.wait_for(lambda metrics: metrics.value("gpu_sm_active_ratio"), "a second collection")
        assert agent.findings() == []
        assert series_with_rings(agent) <= MAX_SERIES
        assert promtool_verdict(agent.get("/metrics")) == (0, "")
