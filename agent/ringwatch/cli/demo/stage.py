"""Sets up the network, the agents and the screen for the story, and takes them down however it ends."""

import contextlib
import os
import random
import sys
from collections.abc import Callable

import click

from ringwatch.cli.demo import agents, nodes, relay, screen, story
from ringwatch.cli.demo.fabric import Fabric, refusal
from ringwatch.cli.demo.watch import AgentError, Finished, Watch
from ringwatch.cli.exit_status import ExitStatus

FOR_LONGER = "For time to look around, add `--duration 10m` (to make: DURATION=10m)."


def run(duration: float | None, interrupted: Callable[[], bool]) -> ExitStatus:
    try:
        _perform(duration, interrupted)
    except AgentError as error:
        click.echo(f"ringwatch: {error}", err=True)
        return ExitStatus.CANNOT_TELL
    except BrokenPipeError:
        # The reader has seen enough, as `head` does. Python would fail on flushing the rest at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return ExitStatus.NOTHING_WRONG


def _perform(duration: float | None, interrupted: Callable[[], bool]) -> None:
    why_no_fabric = refusal()
    with contextlib.ExitStack() as stack:
        relays = None if why_no_fabric else stack.enter_context(relay.listening())
        fabric = None if why_no_fabric else Fabric()
        started = stack.enter_context(agents.running(fabric.nodes if fabric else nodes.on_loopback()))
        pages = {agent.node.name: relay.page_at(agent.node.listen) for agent in started}
        if relays is not None:
            pages = stack.enter_context(relay.serving(relays, [agent.node for agent in started]))
        display = stack.enter_context(screen.opened())
        stack.enter_context(contextlib.suppress(Finished))
        display.say(
            f"Four ringwatch agents, backend {agents.BACKEND}, a ring every {agents.INTERVAL}.", "bold"
        )
        display.say(
            "Each has a network namespace of its own, and a rail to one virtual switch."
            if fabric
            else f"Network namespaces are not allowed here ({why_no_fabric}), "
            "so the agents run on loopback and no link is cut."
        )
        victim = random.choice(started)
        if page := pages.get(victim.node.name):
            display.say(f"Watch {victim.node.name} in your browser: {page}", "bold")
            if not duration:
                display.say(FOR_LONGER)
        story.tell(Watch(started, display, interrupted), display, fabric, victim, duration)
