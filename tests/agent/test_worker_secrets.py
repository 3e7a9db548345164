"""A worker loads vendors' libraries and a site's interpreter, so it must find no token."""

import contextlib
from pathlib import Path

import pytest

from tests.labs.agent import TOKEN
from tests.labs.cluster import nccl_cluster
from tests.labs.support import wait_for

pytestmark = pytest.mark.lab

PROBE_TOKEN = "a probe token for tests"


def test_no_token_is_in_a_workers_environment_or_arguments(tmp_path):
    seen = {}

    def has_seen_each_kind():
        for pid in agent.workers():
            with contextlib.suppress(OSError, IndexError):
                arguments, environment = (Path(f"/proc/{pid}", f).read_text() for f in ("cmdline", "environ"))
                if environment:
                    seen[Path(arguments.split("\0")[-2]).stem] = arguments + environment
        return seen.keys() >= {"nvml", "tcp", "nccl"}

    with nccl_cluster(tmp_path, 2, backend="tcp,nccl", interval="0.5s", probe_timeout="1s") as cluster:
        agent = cluster[1]
        agent.environment |= {"RINGWATCH_PROBE_TOKEN": PROBE_TOKEN, "OF_THE_SITE": "inherited"}
        with cluster:
            wait_for(has_seen_each_kind, lambda: f"a worker of each kind, not {list(seen)}", 60, pause=0.005)
    for text in seen.values():
        assert "OF_THE_SITE=inherited" in text
        assert TOKEN not in text
        assert PROBE_TOKEN not in text
