"""Faults that strike only some sets of GPUs, although no single GPU is to blame."""

from ringwatch.model.gpu import Gpu
from ringwatch.probes.local_ring.run import examine
from ringwatch.probes.local_ring.trial import Failure, Phase

GPUS = [Gpu(index=index, uuid=str(index), pci_address="", model="H100") for index in range(8)]


async def finding_when_islands_cannot_meet(size, detail):
    async def run_trial(uuids):
        if len({int(uuid) // size for uuid in uuids}) > 1:
            return Failure(phase=Phase.INIT, detail=detail)
        return None

    return (await examine(GPUS, run_trial)).finding


async def test_bridged_pairs_that_cannot_reach_each_other_blame_no_single_gpu():
    finding = await finding_when_islands_cannot_meet(2, "unhandled system error")
    assert finding.device == ""
    assert "fail together" in finding.evidence


async def test_a_small_dev_shm_between_two_sockets_blames_no_gpu():
    finding = await finding_when_islands_cannot_meet(4, "failed to extend /dev/shm/nccl-x")
    assert (finding.severity, finding.device) == ("warning", "")
    assert "fail together" not in finding.evidence
