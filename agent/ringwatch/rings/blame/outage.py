"""The signs of a lane's failure before any check has run: lost heartbeats, a dropped port, a failed ring."""

from collections import deque

from ringwatch.model.rings import Result, Ring

# Heartbeats may be blocked or lossy where probes pass. After this many silences that checks have disproved,
# further ones are ignored for a while.
FALSE_ALARMS = 3
FALSE_ALARM_ROUNDS = 40


class Outage:
    """The early signs of one lane's failure. Its `FaultState` owns it, and peers see them in the profile."""

    def __init__(self, interval: float) -> None:
        self.is_unreported = False  # the keepers have yet to hear of it; see failing_peers.py
        self.silent_since: float | None = None  # None also once a check has disproved the silence
        self.is_silence_unchecked = False
        self.passed_in_ring = (False, False)
        self._interval = interval
        self._hears_nothing = False
        self._is_down: bool | None = None
        self._dark_since: float | None = None  # reset by a pass; None if the agent started during the outage
        self._signs: tuple[float, float] | None = None  # the times of the first and the latest sign in a row
        self._false_alarms: deque[float] = deque(maxlen=FALSE_ALARMS)

    def dark_for(self, now: float) -> float | None:
        """Return the seconds since the heartbeats stopped or the port dropped."""
        return None if self._dark_since is None else max(now - self._dark_since, 0)

    def has_signs(self, now: float) -> bool:
        is_recent = self._signs is not None and now - self._signs[1] < 2 * self._interval
        return is_recent or self.dark_for(now) is not None

    def age(self, now: float) -> float:
        """Return the seconds since the first sign."""
        return max(now - self._signs[0], 0) if self._signs else 0

    def note_sign(self, now: float) -> None:
        is_new = not self.has_signs(now)
        self.is_unreported |= is_new
        self._signs = (now if is_new or not self._signs else self._signs[0], now)

    def note_port(self, now: float, *, is_down: bool) -> None:
        if is_down and self._is_down is False:
            self._go_dark(now)
        self._is_down = is_down

    def note_silence(self, now: float, *, is_silent: bool) -> bool:
        """Return whether a silence has begun that is worth a check."""
        has_begun, self._hears_nothing = is_silent and not self._hears_nothing, is_silent
        if not is_silent:
            self.silent_since, self.is_silence_unchecked = None, False
        alarms = self._false_alarms
        if not has_begun or (
            len(alarms) == FALSE_ALARMS and now - alarms[0] < FALSE_ALARM_ROUNDS * self._interval
        ):
            return False
        self._go_dark(now)
        self.silent_since, self.is_silence_unchecked = now, True
        return True

    def note_pass(self, started: float, now: float) -> None:
        """End the outage, if the check or ring that passed was `started` after the outage began."""
        if (
            self._dark_since is None
            or self._is_down
            or max(self._dark_since, self.silent_since or 0) > started
        ):
            return
        if self.silent_since is not None:
            self._false_alarms.append(now)
        self.silent_since, self._dark_since, self.is_silence_unchecked = None, None, False

    def note_ring(self, ring: Ring, me: str, now: float, *, fails_as_one: bool) -> None:
        hops = ring.hops_of(me)
        passed = [hop for hop in hops if hop.result is Result.OK]
        self.passed_in_ring = (
            any(hop.sender == me for hop in passed),
            any(hop.receiver == me for hop in passed),
        )
        if not fails_as_one and all(
            hop.result is Result.DOWN and hop.partner_of(me) not in ring.faulted for hop in hops
        ):
            self.note_sign(now)
        elif len(passed) == len(hops):
            self.note_pass(now - self._interval / 2, now)

    def _go_dark(self, now: float) -> None:
        self.note_sign(now)
        self._dark_since = now if self._dark_since is None else self._dark_since
