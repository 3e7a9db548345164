"""Notices when many peers refuse this agent's calls. Their lanes would otherwise just lack partners."""

from ringwatch.model.catalogue.peers import BY_MISMATCH
from ringwatch.model.findings import Finding
from ringwatch.model.wording import first_few
from ringwatch.rings.acquaintances import MOST, enough_to_compare
from ringwatch.rings.surroundings import Cluster, PeerError

# Of the agents, this one included. Each half of a split cluster says so, and one odd agent alone does.
SHARE = 0.4
NAMES_SHOWN = 3


class Refusals:
    """Remembers how the latest call to each of the last few members ended."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._errors: dict[str, PeerError | None] = {}  # by member, in the order of the first call

    def note(self, member: str, error: PeerError | None) -> None:
        """A member that is silent says nothing either way."""
        if error and not error.mismatch:
            self._errors.pop(member, None)
            return
        self._errors[member] = error.with_traceback(None) if error else None
        if len(self._errors) > MOST:
            del self._errors[next(iter(self._errors))]

    def refusers(self) -> list[str]:
        return [name for name, error in self._errors.items() if error and name in self._cluster.members]

    def findings(self) -> list[Finding]:
        members = self._cluster.members
        errors = {name: error for name, error in self._errors.items() if name in members}
        if len(errors) < enough_to_compare(len(members)):
            return []
        found = []
        for mismatch, cause in BY_MISMATCH.items():
            names = [name for name, error in errors.items() if error and error.mismatch is mismatch]
            if len(names) >= SHARE * (len(errors) + 1):
                count = f"{len(names)} of the last {len(errors)} peers that it called"
                found.append(cause.found(f"{count} ({first_few(names, NAMES_SHOWN)}): {errors[names[0]]}"))
        return found
