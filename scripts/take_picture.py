"""Takes docs/page.png: four real agents on the labs' stand-in GPUs and cards, with one rail cut."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

from tests.labs.browser import Tab, chromium
from tests.labs.cluster import Fault
from tests.labs.full_node import RAILS, full_cluster
from tests.labs.kubelet import Kubelet, devices, pod
from tests.labs.nvml import h100_node
from tests.labs.support import REPOSITORY, wait_for

PICTURE = REPOSITORY / "docs/page.png"
VIEWPORT = {"width": 1440, "height": 800}
NODES, CUT_NODE, CUT_RAIL, ROUNDS = 4, 2, 3, 10


@contextlib.contextmanager
def healthy_cluster(folder):
    timings = {"interval": "3s", "probe_timeout": "2s", "collect_interval": "2s"}
    gpus = [gpu.uuid for gpu in h100_node()]
    with (
        Kubelet(folder / "kubelet.sock") as kubelet,
        full_cluster(folder, NODES, ports=RAILS, **timings) as cluster,
    ):
        kubelet.pods = [pod("train-0", devices("nvidia.com/gpu", *gpus), namespace="llm")]
        cluster[CUT_NODE].settings["pod_resources"] = kubelet.socket
        for agent in cluster:
            agent.settings["rails"] = ",".join(f"{rail}=rail{rail}" for rail in range(RAILS))
        with cluster:
            cluster.wait_until_healthy()
            cluster.wait_for_rounds(ROUNDS)
            yield cluster


def cut(cluster):
    cluster.network.blackhole(CUT_NODE, CUT_RAIL)
    cluster.wait_for_faults(Fault(cluster[CUT_NODE].name, f"rail{CUT_RAIL}"))


def screenshot(browser, agent):
    """Of a moment when the other lanes have only clean rounds, which takes a while on a busy machine."""
    # With no script, the page stays as it was when it was judged.
    with Tab(browser, f"http://{agent.address}/", viewport=VIEWPORT, java_script_enabled=False) as tab:
        clean = tab.page.locator("#rails tbody tr:not(:has(.sign:not(.ok)))")
        wait_for(lambda: tab.page.reload() and clean.count() == RAILS - 1, "clean rounds", 300, pause=1)
        rails = tab.page.locator("#rails").bounding_box()
        down_to_rails = {"x": 0, "y": 0, **VIEWPORT, "height": rails["y"] + rails["height"] + 16}
        return tab.page.screenshot(full_page=True, clip=down_to_rails)


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        healthy_cluster(Path(folder)) as cluster,
        chromium() as browser,
    ):
        cut(cluster)
        shot = screenshot(browser, cluster[CUT_NODE])
    small = subprocess.run(
        ["pngquant", "--nofs", "--strip", "64", "-"], input=shot, capture_output=True, check=True
    )
    PICTURE.write_bytes(small.stdout)


if __name__ == "__main__":
    main()
