"""`ringwatch remove-conditions`: cleans up the Kubernetes Nodes after an uninstall."""

import asyncio
import contextlib
import sys
from pathlib import Path

import click

from ringwatch.cli.output import ExitStatus
from ringwatch.cluster.conditions import TYPES
from ringwatch.cluster.kubernetes import nodes
from ringwatch.cluster.kubernetes.api import ApiError, KubernetesApi
from ringwatch.config import values
from ringwatch.config.settings import OPTIONS

MAX_CONCURRENT = 8
EXAMPLES = """\b
Examples, in a pod that may list nodes and patch their status:
  ringwatch remove-conditions
  ringwatch remove-conditions --kubernetes-service ringwatch
"""


@click.command("remove-conditions", epilog=EXAMPLES)
@click.option(
    "--service-account-dir",
    metavar="DIR",
    envvar="RINGWATCH_SERVICE_ACCOUNT_DIR",
    default=OPTIONS["service_account_dir"].default,
    show_default=True,
    type=click.Path(path_type=Path, readable=False),
    help=OPTIONS["service_account_dir"].help,
)
@click.option(
    "--kubernetes-service",
    metavar="NAME",
    type=values.service,
    help="The removed agents' Service. Nodes of another Service's agents are left alone.",
)
def remove_conditions(service_account_dir: Path, kubernetes_service: values.Service | None) -> None:
    """Remove ringwatch's conditions from every Kubernetes Node. Run it in a pod, after an uninstall."""
    errors = asyncio.run(_remove_from_all(service_account_dir, kubernetes_service))
    for error in errors:
        click.echo(f"ringwatch: {error}", err=True)
    sys.exit(ExitStatus.CANNOT_TELL if errors else ExitStatus.NOTHING_WRONG)


async def _remove_from_all(account_dir: Path, service: values.Service | None) -> list[str]:
    """Remove the conditions and return the errors. An error on one node does not stop the others."""
    slots = asyncio.Semaphore(MAX_CONCURRENT)
    errors = []

    async def remove_from(api: KubernetesApi, name: str) -> None:
        try:
            async with slots:
                await nodes.remove_conditions(api, name, TYPES)
        except ApiError as error:
            errors.append(f"{name}: {error}")

    async with contextlib.aclosing(KubernetesApi(account_dir)) as api:
        try:
            names = await nodes.nodes_with(api, TYPES, nodes.manager_of(api, service) if service else None)
        except ApiError as error:
            return [str(error)]
        await asyncio.gather(*(remove_from(api, name) for name in names))
    click.echo(f"removed the conditions from {len(names) - len(errors)} of {len(names)} nodes that had them")
    return errors
