"""Compares the faults that agents export with the truth."""

from dataclasses import dataclass, field

from benchmarks.simulator.scenario import Claim
from ringwatch.metrics.rings import ring_metrics


@dataclass
class Score:
    """Of one run, or the sum of several."""

    verdicts: int = 0
    wrong: list = field(default_factory=list)  # each claim, with its evidence
    due: int = 0
    seconds: list = field(default_factory=list)  # from the damage to each due claim that was made
    rounds: list = field(default_factory=list)  # the same in intervals
    lapses: int = 0  # due claims that were dropped before the repair
    uncleared: int = 0  # faults left long after the repair
    stalled: int = 0  # idle lanes with no pass since the repair
    probes: int = 0
    lane_rounds: float = 0
    series: list = field(default_factory=list)  # the most that an agent exported at the end of each run

    def __add__(self, other):
        return Score(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    @property
    def probe_rate(self):
        """For each lane and round."""
        return self.probes / self.lane_rounds

    def share_within(self, rounds):
        return sum(each <= rounds for each in self.rounds) / self.due


class Referee:
    """Scores the faults that a driver shows it against those that the scenario expects."""

    def __init__(self, scenario, names, onset, repair):
        self._scenario = scenario
        self._nodes = {name: node for node, name in enumerate(names)}
        self._interval = scenario.layout.backend.default_interval
        self._onset, self._repair = onset, repair
        self._found = set()
        self._score = Score(due=len(scenario.due))
        self.claims = {}  # the current ones, by node; a node with none is left out

    def observe(self, node, faults_by_rail, time):
        claims = {
            Claim(node, rail, fault.scope, fault.kind, self._nodes.get(fault.peer)): fault
            for rail, faults in faults_by_rail.items()
            for fault in faults
        }
        before = self.claims.pop(node, {})
        if claims:
            self.claims[node] = claims
        for claim, fault in claims.items():
            if claim not in before:
                self._judge(claim, fault, time)
        if time < self._repair:
            self._score.lapses += len((before.keys() - claims.keys()) & self._scenario.due)

    def has_passed_again(self, status):
        return status.last_success is not None and status.last_success > self._repair

    def final_score(self, statuses_by_node, probes, time):
        score = self._score
        idle = [statuses for node, statuses in statuses_by_node.items() if node not in self._scenario.busy]
        score.uncleared = sum(map(len, self.claims.values()))
        if len(idle) > 1:
            score.stalled = sum(not self.has_passed_again(each) for statuses in idle for each in statuses)
        score.probes = probes
        score.lane_rounds = sum(map(len, idle)) * time / self._interval
        score.series = [max(map(_series, statuses_by_node.values()))]
        return score

    def _judge(self, claim, fault, time):
        score = self._score
        score.verdicts += 1
        if time < self._onset or not (claim in self._scenario.due or claim in self._scenario.tolerated):
            score.wrong.append((claim, fault.evidence))
        elif claim in self._scenario.due and claim not in self._found:
            self._found.add(claim)
            score.seconds.append(time - self._onset)
            score.rounds.append((time - self._onset) / self._interval)


def _series(statuses):
    return sum(len(family.samples) for family in ring_metrics(statuses))
