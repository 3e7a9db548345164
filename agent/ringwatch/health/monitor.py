"""The node's health: gathers the facts, has the rules judge them, and prepares findings for people."""

import time
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from ringwatch.config.cabling import read_cabling
from ringwatch.config.settings import Settings
from ringwatch.health import parts
from ringwatch.health.engine import Engine
from ringwatch.health.equipment import Equipment
from ringwatch.health.rule import Facts
from ringwatch.health.rules import RULES
from ringwatch.health.tickets import Locator
from ringwatch.model.findings import Finding, ranked
from ringwatch.model.health import Cable
from ringwatch.model.memory import Memory
from ringwatch.model.nics import Nic
from ringwatch.model.snapshot import CollectorStatus, RailStatus, Readings
from ringwatch.model.traits import Traits


class HealthMonitor:
    def __init__(self, settings: Settings, memory: Memory) -> None:
        """Raises SettingsError for a bad cabling file."""
        self._settings = settings
        self._cabling = read_cabling(settings.cabling_file, settings.node)
        self._locator = Locator((), (), (), self._cabling)
        self.engine = Engine(RULES, memory.rules)
        self.parts = memory.parts
        self.equipment = Equipment(memory.items())
        self.facts = Facts(readings=Readings())

    def look(
        self,
        readings: Readings,
        *,
        collectors: Sequence[CollectorStatus],
        nics: Sequence[Nic],
        rails: Sequence[RailStatus],
        traits: Traits,
        peers: Mapping[str, Traits],
        held: bool = False,
    ) -> None:
        self.parts = parts.updated(self.parts, readings)
        interfaces = readings.netdev.interfaces if readings.netdev else ()
        self._locator = Locator(self.parts, nics, interfaces, self._cabling)
        self.facts = Facts(
            readings=readings,
            time=time.time(),
            collect_interval=self._settings.collect_interval,
            collectors=tuple(collectors),
            parts=self.parts,
            nics=tuple(nics),
            rails=tuple(rails),
            expect=self._settings.expect,
            traits=traits,
            peers=peers,
            held=held,
        )
        self.engine.look(self.facts, time.monotonic())
        self.equipment.look(self.facts, self.engine.findings(), time.monotonic())

    def clear(self, finding: Finding) -> None:
        self.engine.clear(finding.cause, finding.device, finding.port)
        self.equipment.clear(finding)

    def findings(self, others: Iterable[Finding]) -> tuple[Finding, ...]:
        """The rules' findings with those from elsewhere, less what the operator has turned off."""
        of_rules = self.engine.findings()
        return self.prepared([*of_rules, *self.equipment.findings(of_rules), *others])

    def symptoms(self) -> tuple[Finding, ...]:
        """What the rules see now, however briefly it has held."""
        return self.prepared(self.engine.symptoms())

    def cables(self) -> tuple[Cable, ...]:
        return self._locator.cables()

    def is_turned_off(self, finding: Finding) -> bool:
        return any(
            cause == finding.cause and fnmatchcase(finding.device, pattern)
            for cause, pattern in self._settings.disable_rules
        )

    def prepared(self, findings: Iterable[Finding]) -> tuple[Finding, ...]:
        return ranked(self._locator.located(each) for each in findings if not self.is_turned_off(each))
