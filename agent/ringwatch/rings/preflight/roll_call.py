"""Works out which members a probe is for, and hears from each what it can ring on."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ringwatch.model.rings import Member, Obstacle, Profile, Skip, Waiver
from ringwatch.model.wording import first_few
from ringwatch.rings.preflight.courier import Courier
from ringwatch.rings.preflight.names import Names, host_of
from ringwatch.rings.surroundings import PeerError

NAMES_SHOWN = 3


class UnknownNodeError(Exception):
    """The message is for the caller."""


class Roll(NamedTuple):
    present: dict[str, Profile]  # by member
    absent: list[tuple[str, Obstacle]]  # each with the name to show


class RollCall:
    def __init__(
        self, members: Mapping[str, Member], nodes: dict[str, str], courier: Courier, waiver: Waiver
    ) -> None:
        """`nodes` holds the node names that this agent has learnt, by member, and gains more."""
        self._members = members
        self._known = nodes
        self._nodes = dict(nodes)  # others add to the shared one while this waits
        self._courier = courier
        self._waiver = waiver
        self._answers: dict[str, Profile | Obstacle] = {}

    async def take(self, wanted: Sequence[str]) -> Roll:
        """Raises UnknownNodeError."""
        while ungreeted := [name for name in self._found(wanted) if name not in self._answers]:
            await self._greet(ungreeted)
        # Only a node itself knows its name, and an address may have passed to another.
        if self._unknown(wanted):
            await self._greet(self._members)
        unknown = self._unknown(wanted)
        nameless = list(filter(self._is_nameless, self._answers))
        if unknown and not nameless:
            guess = Names(self._members, self._nodes).nearest(unknown[0])
            advice = f"did you mean {guess}?" if guess else "`ringwatch status --cluster` lists them"
            raise UnknownNodeError(f"no member is called {first_few(unknown, NAMES_SHOWN)}; {advice}")
        answers = {name: self._answers[name] for name in self._found(wanted)}
        maybe = Obstacle(
            Skip.SILENT,
            f"no agent that answers has this name, and {first_few(nameless, NAMES_SHOWN)} did not",
        )
        absent = [(self._shown(name), each) for name, each in answers.items() if isinstance(each, Obstacle)]
        return Roll(
            present={name: each for name, each in answers.items() if isinstance(each, Profile)},
            absent=absent + [(name, maybe) for name in unknown],
        )

    def _found(self, wanted: Sequence[str]) -> list[str]:
        names = Names(self._members, self._nodes)
        return list(
            dict.fromkeys(each for name in wanted for each in names.find(name)) if wanted else self._members
        )

    def _unknown(self, wanted: Sequence[str]) -> list[str]:
        names = Names(self._members, self._nodes)
        return [name for name in dict.fromkeys(wanted) if not names.find(name)]

    def _is_nameless(self, member: str) -> bool:
        """It is listed by its address, and has never answered."""
        return member not in self._nodes and host_of(member) == self._members[member].address

    def _shown(self, member: str) -> str:
        return self._nodes.get(member) or host_of(member)

    async def _greet(self, names: Iterable[str]) -> None:
        await asyncio.gather(*(self._greet_one(name) for name in names if name not in self._answers))

    async def _greet_one(self, name: str) -> None:
        try:
            profile = await self._courier.greet(self._members[name], self._waiver)
        except PeerError as error:
            self._answers[name] = Obstacle(Skip.SILENT, str(error))
            return
        self._nodes[name] = self._known[name] = profile.node
        too_old = f"its agent (release {profile.version}) cannot probe on request; upgrade it"
        in_use = {
            backend: {rail: lane for rail, lane in lanes.items() if not lane.unused}
            for backend, lanes in profile.lanes.items()
        }
        profile = replace(profile, lanes=in_use)
        self._answers[name] = profile if profile.runs_errands else Obstacle(Skip.PROTOCOL, too_old)
