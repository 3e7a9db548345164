"""The cluster without the members that have said that they are on another fabric."""

import itertools

from msgspec.structs import replace

from ringwatch.model.place import EVERY, Place
from ringwatch.model.rings import Member, Profile
from ringwatch.rings.surroundings import Cluster

SECOND_CHANCES = 4  # in a round


class Group:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._listed = self._members = cluster.members
        self._name = cluster.place.group
        self.leaves: dict[str, str] = {}  # by rail
        self._outsiders: dict[str, None] = {}  # the one that has not been asked for longest comes first

    @property
    def me(self) -> Member:
        return self._cluster.me

    @property
    def place(self) -> Place:
        """A `domain` that the operator has set wins over a leaf that a subnet shows."""
        place = self._cluster.place
        if not self.leaves or place.domains.get(EVERY):
            return place
        return replace(
            place, domains=self.leaves | {rail: each for rail, each in place.domains.items() if each}
        )

    @property
    def members(self) -> dict[str, Member]:
        self._follow_cluster()
        return self._members

    def admits(self, name: str, profile: Profile) -> bool:
        """Take in what a member says of itself, and return whether it belongs here."""
        self._follow_cluster()
        belongs = self.place.is_in(profile.group)
        # One that has not read its label yet will in a moment.
        is_outsider = not belongs and profile.group is not None and name in self._listed
        if is_outsider and name not in self._outsiders:
            self._outsiders[name] = None
            self._rebuild()
        elif belongs and name in self._outsiders:
            del self._outsiders[name]
            self._rebuild()
        return belongs

    def second_chances(self) -> list[Member]:
        """A few outsiders, each in its turn, who may have changed their group since."""
        self._follow_cluster()
        names = list(itertools.islice(self._outsiders, SECOND_CHANCES))
        for name in names:
            self._outsiders[name] = self._outsiders.pop(name)
        return [self._listed[name] for name in names]

    def _follow_cluster(self) -> None:
        listed, name = self._cluster.members, self.place.group
        if listed is not self._listed or name != self._name:
            kept = self._outsiders if name == self._name else {}
            self._listed, self._name = listed, name
            self._outsiders = {each: None for each in kept if each in listed}
            self._rebuild()

    def _rebuild(self) -> None:
        self._members = {name: each for name, each in self._listed.items() if name not in self._outsiders}
