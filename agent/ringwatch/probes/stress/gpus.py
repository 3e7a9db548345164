"""Loads the node's GPUs with all-reduces. After a failure, the local ring's search looks for the GPU."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from ringwatch import isolation
from ringwatch.config.settings import Settings
from ringwatch.model.backends import NCCL
from ringwatch.model.gpu import Gpu
from ringwatch.model.rings import Obstacle, SkipReason
from ringwatch.probes.local_ring.run import LocalRingOutcome, examine
from ringwatch.probes.local_ring.schedule import trial_variables
from ringwatch.probes.local_ring.trial import (
    PINNED,
    Failure,
    LoadFigures,
    LocalTrialRunner,
    Phase,
    TrialProgress,
)
from ringwatch.probes.stress.runner import ON_REQUEST, LoadRunner

# The local ring keeps these small. The load leaves them as jobs have them.
AS_FOR_JOBS = ("NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_NVLS_NCHANNELS", "NCCL_BUFFSIZE")
SEARCH_SECONDS = 2  # of load in each trial after the first
MAX_EXTRA_SECONDS = 1800  # for the set-up, and a search among eight GPUs


class GpuLoadResult(NamedTuple):
    outcome: LocalRingOutcome
    first_failure: Failure | None  # of the long trial, which a search may not see again
    figures: LoadFigures | None


class GpuLoad(LocalTrialRunner):
    """One load of all the node's GPUs. `is_loading` is set while the long trial's all-reduces run."""

    def __init__(self, settings: Settings, runner: LoadRunner, seconds: float) -> None:
        super().__init__(
            settings.python, trial_variables(settings), settings.timing(NCCL).timeout, runner.admission
        )
        self._argv = isolation.command("gpu_load", python=settings.python, site_packages=True)
        self._pinned = {name: value for name, value in PINNED.items() if name not in AS_FOR_JOBS}
        self._override = ON_REQUEST
        self._runner = runner
        self._seconds = seconds
        self._results: list[Failure | Obstacle | None] = []
        self._figures: LoadFigures | None = None
        self.is_loading = asyncio.Event()

    async def examine(self, gpus: Sequence[Gpu]) -> GpuLoadResult | Obstacle:
        try:
            async with asyncio.timeout(self._seconds + MAX_EXTRA_SECONDS):
                outcome = await examine(gpus, self._trial)
        except TimeoutError:
            return Obstacle(SkipReason.WORKER_FAILED, "the load did not end in time")
        finally:
            self._runner.note_stopped(self._stopped)
        first = self._results[0]
        return GpuLoadResult(outcome, first if isinstance(first, Failure) else None, self._figures)

    async def _trial(self, uuids: Sequence[str]) -> Failure | Obstacle | None:
        self._request = {"seconds": min(self._seconds, SEARCH_SECONDS) if self._results else self._seconds}
        result = await self.run(uuids)
        if isinstance(result, Failure) and result.is_own_limit:
            result = Obstacle(SkipReason.WORKER_FAILED, result.detail)
        self._results.append(result)
        return result

    def _note(self, progress: TrialProgress) -> None:
        self.is_loading.clear()
        if not self._results:
            self._figures = progress.figures
            if progress.phase is Phase.STRESS and not progress.error:
                self.is_loading.set()
