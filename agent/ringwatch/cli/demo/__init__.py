"""`ringwatch demo`: runs four real agents on this machine, cuts one's link, and repairs it."""

import asyncio
import contextlib
import logging
import math
import os
import random
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator

import click

from ringwatch.api.client import AgentClient, StatusClient, Transport
from ringwatch.cli.demo import agents, screen
from ringwatch.cli.demo.agents import DemoAgent
from ringwatch.cli.demo.network import DemoNetwork, on_loopback, why_unavailable
from ringwatch.cli.demo.screen import AgentError, Finished, Screen, Watch
from ringwatch.cli.options import config_option, parsed
from ringwatch.cli.output import ExitStatus
from ringwatch.config import values
from ringwatch.config.values import Address
from ringwatch.fleet import poll
from ringwatch.model.snapshot import State
from ringwatch.server.cluster_page import ClusterPage

EXAMPLES = """\b
Examples:
  ringwatch demo
  ringwatch demo --duration 10m    # time to look around the page
"""

FOR_LONGER = "For time to look around, add `--duration 10m` (to make: DURATION=10m)."

STEP_TIMEOUT = 60  # for each step, which takes a few seconds unless the machine is very busy
MIN_PAUSE, MAX_PAUSE = 3, 20  # to read the screen, and to open the page
PAGE_POLL_PAUSE = 0.5  # seconds; the whole demo takes only a few
LOOPBACK_TIME = 12


@click.command(epilog=EXAMPLES)
@click.option(
    "--duration",
    metavar="TIME",
    callback=parsed(values.period),
    help="Run this long, such as 90s or 5m, but at least until the first rings have passed.",
)
@config_option
def demo(duration: float | None) -> None:
    """Watch four agents on this machine find a cut link.

    It needs no root and no GPU, and leaves this machine's interfaces alone.
    It prints the address at which your browser finds the cluster's page.
    """
    try:
        _run(duration, _note_stop_signals())
    except AgentError as error:
        click.echo(f"ringwatch: {error}", err=True)
        sys.exit(ExitStatus.CANNOT_TELL)
    except BrokenPipeError:
        # The reader has seen enough, as `head` does. Python would fail on flushing the rest at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _note_stop_signals() -> Callable[[], bool]:
    """Return a function that says whether a stop signal came. An exception could interrupt the clean-up."""
    received: list[int] = []
    for stop_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop_signal, lambda number, _frame: received.append(number))
    return lambda: bool(received)


def _run(duration: float | None, interrupted: Callable[[], bool]) -> None:
    """Set up the network, the agents and the screen, play the demo, and take them down however it ends."""
    why_no_fabric = why_unavailable()
    with contextlib.ExitStack() as stack:
        listener, token = stack.enter_context(_page_listener()), secrets.token_urlsafe()
        fabric = None if why_no_fabric else DemoNetwork()
        started = stack.enter_context(agents.running(fabric.nodes if fabric else on_loopback(), token))
        url = stack.enter_context(_serving_page(listener, started[0].node.listen, token)) if listener else ""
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
        if url:
            display.say(f"Watch the cluster in your browser: {url}", "bold")
            if not duration:
                display.say(FOR_LONGER)
        _play(Watch(started, display, interrupted), display, fabric, victim, duration)


def _play(
    watch: Watch, screen: Screen, fabric: DemoNetwork | None, victim: DemoAgent, duration: float | None
) -> None:
    """Wait for the first rings, cut the victim's rail, and repair it. All verdicts come from the agents."""
    _wait_for_first_rings(watch, screen)
    if duration:
        watch.deadline = watch.started + duration
    if fabric:
        pause = min(max((duration or 0) / 15, MIN_PAUSE), MAX_PAUSE)
        watch.wait(pause)
        _cut(watch, screen, fabric, victim)
        watch.wait(pause)
        _repair(watch, screen, fabric, victim)
    else:
        watch.wait(LOOPBACK_TIME)
    if duration:
        watch.wait(math.inf)


def _wait_for_first_rings(watch: Watch, screen: Screen) -> None:
    if (seconds := watch.until(watch.all_pass, STEP_TIMEOUT)) is not None:
        screen.say(f"All four nodes pass their rings after {seconds:.1f} s.")
        return
    # An agent that does not answer is likelier to be the cause than the partners that it leaves alone.
    culprit = min(watch.agents, key=lambda agent: (agent.passes, agent.status is not None))
    raise AgentError(culprit, f"is not passing rings after {STEP_TIMEOUT} s")


def _cut(watch: Watch, screen: Screen, fabric: DemoNetwork, victim: DemoAgent) -> None:
    name = victim.node.name
    fabric.cut(victim.node)
    screen.say(
        f"Cut: the switch now drops all traffic of {name}'s {victim.node.rail}. "
        "The link stays up, and no agent is told.",
        "bold",
    )
    seconds = watch.until(lambda: victim.lane is not None and victim.lane.state is State.FAULTY, STEP_TIMEOUT)
    if seconds is None:
        screen.say(f"The agents have not named {name} in {STEP_TIMEOUT} s.", "bold red")
    else:
        screen.say(f"The agents named {name} {seconds:.1f} s after the cut.")


def _repair(watch: Watch, screen: Screen, fabric: DemoNetwork, victim: DemoAgent) -> None:
    fabric.repair(victim.node)
    screen.say(f"Repair: the switch forwards for {victim.node.name} again.", "bold")
    seconds = watch.until(watch.all_pass, STEP_TIMEOUT)
    if seconds is None:
        screen.say(f"Not every node passes yet, {STEP_TIMEOUT} s after the repair.", "bold red")
    else:
        screen.say(f"All four nodes pass again {seconds:.1f} s after the repair.")


@contextlib.contextmanager
def _page_listener() -> Iterator[socket.socket | None]:
    """Bind the page's port, or yield None on a machine without loopback. No thread starts yet.

    A socket stays in the namespace that it was made in. So the demo listens on the host's loopback before it
    leaves the host's network, and then calls the agents from the switches' namespace.
    """
    with contextlib.ExitStack() as stack:
        try:
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        except OSError:
            listener = None
        yield listener


@contextlib.contextmanager
def _serving_page(listener: socket.socket, agent: Address, token: str) -> Iterator[str]:
    """Run what `ringwatch ui` runs, on a thread, and yield the page's URL."""
    poll.log.setLevel(logging.ERROR)  # the agents are still starting, and the screen has the terminal
    stop = threading.Event()

    async def serve() -> None:
        async with contextlib.aclosing(Transport(None, poll.MAX_REPLY_BYTES)) as transport:
            signer = AgentClient(transport, lambda: [token.encode()])
            poller = poll.Poller(agent, StatusClient(transport, lambda: ()), signer, pause=PAGE_POLL_PAUSE)
            async with asyncio.TaskGroup() as tasks:
                server = tasks.create_task(ClusterPage(poller).serve([listener]))
                await asyncio.to_thread(stop.wait)
                server.cancel()

    thread = threading.Thread(target=lambda: asyncio.run(serve()))
    thread.start()
    try:
        yield f"http://{Address(*listener.getsockname())}/"
    finally:
        stop.set()
        thread.join()
