"""What every sensor has in common."""

from typing import Protocol, TypeVar

from ringwatch.blocking import is_shortage

Reading_co = TypeVar("Reading_co", covariant=True)


class SensorError(Exception):
    """A sensor has no reading. The message is for the operator."""


class SensorHungError(SensorError):
    """What a sensor reads gave no answer in time."""


def raise_if_shortage(error: Exception) -> None:
    """A reading with holes where the agent lacked descriptors must not pass for the state of the node."""
    if isinstance(error, OSError) and is_shortage(error):
        raise SensorError(f"cannot open a file: {error.strerror}") from error


class Sensor(Protocol[Reading_co]):
    async def read(self) -> Reading_co:
        """Return a fresh reading or raise SensorError, within the sensor's own deadline.

        Never blocks the event loop. Hardware that the node lacks gives an empty reading.
        """

    async def close(self) -> None:
        """Let go of every handle within a second. A later read opens them again."""
