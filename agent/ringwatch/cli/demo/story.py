"""What the demo does to the network, and when. The verdicts all come from the agents."""

import math

from ringwatch.cli.demo.agents import Agent
from ringwatch.cli.demo.fabric import Fabric
from ringwatch.cli.demo.screen import Screen
from ringwatch.cli.demo.watch import AgentError, Watch
from ringwatch.model.snapshot import State

PATIENCE = 60  # for each step, which takes a few seconds unless the machine is very busy
LEAST_PAUSE, MOST_PAUSE = 3, 20  # to read the screen, and to open the page
LOOPBACK_TIME = 12


def tell(watch: Watch, screen: Screen, fabric: Fabric | None, victim: Agent, duration: float | None) -> None:
    _wait_for_first_rings(watch, screen)
    if duration:
        watch.deadline = watch.started + duration
    if fabric:
        pause = min(max((duration or 0) / 15, LEAST_PAUSE), MOST_PAUSE)
        watch.linger(pause)
        _cut(watch, screen, fabric, victim)
        watch.linger(pause)
        _repair(watch, screen, fabric, victim)
    else:
        watch.linger(LOOPBACK_TIME)
    if duration:
        watch.linger(math.inf)


def _wait_for_first_rings(watch: Watch, screen: Screen) -> None:
    if (seconds := watch.until(watch.all_pass, PATIENCE)) is not None:
        screen.say(f"All four nodes pass their rings after {seconds:.1f} s.")
        return
    # An agent that does not answer is likelier to be the cause than the partners that it leaves alone.
    culprit = min(watch.agents, key=lambda agent: (agent.passes, agent.status is not None))
    raise AgentError(culprit, f"is not passing rings after {PATIENCE} s")


def _cut(watch: Watch, screen: Screen, fabric: Fabric, victim: Agent) -> None:
    name = victim.node.name
    fabric.cut(victim.node)
    screen.say(
        f"Cut: the switch now drops all traffic of {name}'s {victim.node.rail}. "
        "The link stays up, and no agent is told.",
        "bold",
    )
    seconds = watch.until(lambda: victim.lane is not None and victim.lane.state is State.FAULTY, PATIENCE)
    if seconds is None:
        screen.say(f"The agents have not named {name} in {PATIENCE} s.", "bold red")
    else:
        screen.say(f"The agents named {name} {seconds:.1f} s after the cut.")


def _repair(watch: Watch, screen: Screen, fabric: Fabric, victim: Agent) -> None:
    fabric.repair(victim.node)
    screen.say(f"Repair: the switch forwards for {victim.node.name} again.", "bold")
    seconds = watch.until(watch.all_pass, PATIENCE)
    if seconds is None:
        screen.say(f"Not every node passes yet, {PATIENCE} s after the repair.", "bold red")
    else:
        screen.say(f"All four nodes pass again {seconds:.1f} s after the repair.")
