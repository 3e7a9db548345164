"""`ringwatch remove-conditions`: cleans up the Kubernetes Nodes after an uninstall."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import click

from ringwatch.cli.options import FILE, chosen_config, config_option, is_flag
from ringwatch.cli.output import ExitStatus, print_error
from ringwatch.cluster.conditions import TYPES
from ringwatch.cluster.kubernetes import nodes, taints
from ringwatch.cluster.kubernetes.api import ApiError, KubernetesApi
from ringwatch.cluster.kubernetes.nodes import NodeObject
from ringwatch.config import sources, values
from ringwatch.config.settings import OPTIONS

MAX_CONCURRENT = 8
DEFAULT_SERVICE = values.service(str(OPTIONS["kubernetes_service"].default))
EXAMPLES = """\b
Examples, in a pod that may list nodes and patch their status:
  ringwatch remove-conditions
  ringwatch remove-conditions --kubernetes-service ringwatch
  ringwatch remove-conditions --kubernetes-service ringwatch --taints
"""


@click.command("remove-conditions", epilog=EXAMPLES)
@click.option(
    "--service-account-dir",
    metavar="DIR",
    envvar="RINGWATCH_SERVICE_ACCOUNT_DIR",
    default=OPTIONS["service_account_dir"].default,
    show_default=True,
    type=FILE,
    help=OPTIONS["service_account_dir"].help,
)
@click.option(
    "--kubernetes-service",
    metavar="NAME",
    type=values.service,
    help="The removed agents' Service. Nodes of another Service's agents are left alone.",
)
@click.option("--conditions/--no-conditions", default=True, help="Remove the conditions, as by default.")
@click.option(
    "--taints", "with_taints", is_flag=True,
    help="Also remove the taints of `drain: kubernetes`, and their Leases.",
)  # fmt: skip
@config_option
def remove_conditions(
    service_account_dir: Path,
    kubernetes_service: values.Service | None,
    *,
    conditions: bool,
    with_taints: bool,
) -> None:
    """Remove ringwatch's conditions from every Kubernetes Node. Run it in a pod, after an uninstall."""
    if config := chosen_config():
        found = sources.load_some(("service_account_dir", "kubernetes_service"), config, os.environ, {})
        kubernetes_service = kubernetes_service or found.get("kubernetes_service")
        if not is_flag("service_account_dir"):
            service_account_dir = found.get("service_account_dir", service_account_dir)

    async def remove() -> list[str]:
        async with contextlib.aclosing(KubernetesApi(service_account_dir)) as api:
            manager = nodes.manager_of(api, kubernetes_service) if kubernetes_service else None
            errors = []
            try:
                listed = await nodes.list_nodes(api, manager)
                if conditions:
                    errors += await _remove_conditions(api, listed)
                if with_taints:
                    errors += await _remove_taints(api, listed, kubernetes_service or DEFAULT_SERVICE)
            except ApiError as error:
                errors.append(str(error))
            return errors

    errors = asyncio.run(remove())
    for error in errors:
        print_error(error)
    sys.exit(ExitStatus.CANNOT_TELL if errors else ExitStatus.NOTHING_WRONG)


async def _remove_conditions(api: KubernetesApi, listed: Sequence[NodeObject]) -> list[str]:
    names = [node.metadata.name for node in listed if node.conditions(TYPES)]
    return await _remove_from_each(
        "conditions", names, lambda name: nodes.remove_conditions(api, name, TYPES)
    )


async def _remove_taints(
    api: KubernetesApi, listed: Sequence[NodeObject], service: values.Service
) -> list[str]:
    found = {node.metadata.name: value for node in listed if (value := taints.value_on(node)) is not None}

    async def remove(name: str) -> None:
        if not await taints.change(api, name, found[name], None, nodes.manager_of(api, service)):
            raise ApiError("the node has changed meanwhile; run this again")

    errors = await _remove_from_each("taints", list(found), remove)
    if not errors:
        slots = taints.Slots(api, service)
        for number in await slots.holders():
            await slots.free(number)
    return errors


async def _remove_from_each(
    what: str, names: Sequence[str], remove: Callable[[str], Awaitable[None]]
) -> list[str]:
    """Return the errors. An error on one node does not stop the others."""
    limit = asyncio.Semaphore(MAX_CONCURRENT)
    errors = []

    async def remove_from(name: str) -> None:
        try:
            async with limit:
                await remove(name)
        except ApiError as error:
            errors.append(f"{name}: {error}")

    await asyncio.gather(*map(remove_from, names))
    click.echo(f"removed the {what} from {len(names) - len(errors)} of {len(names)} nodes that had them")
    return errors
