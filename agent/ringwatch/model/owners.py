"""Who has been given this node's GPUs."""

from msgspec import Struct


class Owner(Struct, frozen=True, order=True, omit_defaults=True, kw_only=True):
    """A container or a Slurm job, and one GPU of its allocation. A shared GPU has several owners."""

    uuid: str = ""  # empty if the allocation does not tell which GPU it is
    namespace: str = ""
    pod: str = ""
    container: str = ""
    job: str = ""

    @property
    def name(self) -> str:
        """As `ringwatch probe --job` takes it."""
        return self.job or f"{self.namespace}/{self.pod}"

    def __str__(self) -> str:
        return f"Slurm job {self.job}" if self.job else f"pod {self.namespace}/{self.pod}"


class OwnersReading(Struct, frozen=True):
    owners: tuple[Owner, ...] = ()


class SchedulerAnswer(Struct, frozen=True):
    """What Slurm's controller and the Kubernetes API server say about this node."""

    owners: tuple[Owner, ...] = ()  # without a `uuid`, since neither says which GPU
    finished: frozenset[str] = frozenset()  # names of pods that have ended, which a kubelet may still list
    error: str = ""  # why there is no answer
