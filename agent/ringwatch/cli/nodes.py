"""`ringwatch nodes`: prints the fit or the unfit nodes as a Slurm host list."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import click
from msgspec.structs import replace

from ringwatch.api.messages import SUMMARY_PATH, Summary
from ringwatch.cli.connection import AgentConnection
from ringwatch.cli.members import ask_all
from ringwatch.cli.options import reader_options
from ringwatch.cli.output import ExitStatus, json_option, print_error, print_json
from ringwatch.config import host_lists
from ringwatch.model.text import counted, natural_key
from ringwatch.views.problems import DRAINS

EXAMPLES = """\b
Examples:
  hosts=$(ringwatch nodes --fit --count 64) && sbatch --nodelist="$hosts" train.sh
  ringwatch nodes --unfit
"""


@click.command(epilog=EXAMPLES)
@click.option("--fit", is_flag=True, help="List the nodes that can take a job.")
@click.option(
    "--count", type=click.IntRange(min=1), metavar="N", help="With --fit: N of them, on few leaves."
)
@click.option("--unfit", is_flag=True, help="List those that have a fault, a silence or the agent's drain.")
@json_option
@reader_options
def nodes(agent: AgentConnection, fit: bool, count: int | None, unfit: bool, as_json: bool) -> None:
    """Print the fit or the unfit nodes as one Slurm host list.

    It asks every member, and starts no probe. A node that does not answer or cannot tell is in neither list,
    and is named on standard error. If too few are fit, it prints no list and exits with 1.
    """
    if fit == unfit or (unfit and count):
        raise click.UsageError("give either --fit, with or without --count, or --unfit")
    answers, silent = ask_all(agent, SUMMARY_PATH, Summary)
    answers = _without_shared_names(answers)
    unknown = {each.node: why for each in answers if (why := _doubt(each))}
    known = [each for each in answers if each.node not in unknown]
    bad = {_name(each) for each in known if _is_out_of_service(each) or not each.fit}
    good = {_name(each): each for each in known if _name(each) not in bad}
    names = sorted(bad if unfit else _choose(good, count) if count else good, key=natural_key)
    is_short = fit and len(names) < (count or 1)
    listed = [] if is_short else names
    if as_json:
        print_json(hosts=host_lists.compress(listed), nodes=listed, silent=silent, unknown=unknown)
    elif listed:
        click.echo(host_lists.compress(listed))
    for each in silent:
        print_error(f"{each.node} is silent: {each.why}")
    for node in sorted(unknown, key=natural_key):
        print_error(f"{node} is in neither list: {unknown[node]}")
    if is_short:
        where = " in one group" if len(names) < len(good) else ""
        print_error(f"{counted(len(names), 'node')} fit{where}, and {count or 1} needed")
    sys.exit(ExitStatus.FINDING if is_short else ExitStatus.NOTHING_WRONG)


def _without_shared_names(answers: Sequence[Summary]) -> list[Summary]:
    """Drop a Slurm name that several nodes give, as when their agents see one host's slurmd."""
    claims = Counter(name for name, _ in {(each.slurm_name, each.node) for each in answers})
    return [replace(each, slurm_name="") if claims[each.slurm_name] > 1 else each for each in answers]


def _name(node: Summary) -> str:
    return node.slurm_name or node.node


def _is_out_of_service(node: Summary) -> bool:
    """Whether the node is under repair, or has yet to be resumed after one."""
    return node.silence is not None or any(each.cause in DRAINS for each in node.findings)


def _doubt(node: Summary) -> str:
    """Say why the node belongs in neither list, or return ""."""
    if not host_lists.NAME.fullmatch(_name(node)):
        return "Slurm would not take that name"
    if node.fit is None and not _is_out_of_service(node):
        return "; ".join(node.doubts) or "it cannot tell whether it is fit"
    return ""


def _choose(fit: Mapping[str, Summary], count: int) -> list[str]:
    """Choose up to `count` nodes of one group, since a job cannot span two fabrics."""
    groups: defaultdict[str, dict[str, frozenset[str]]] = defaultdict(dict)
    for name in sorted(fit, key=natural_key):
        groups[fit[name].group][name] = frozenset(fit[name].leaves)

    def cost(names: Sequence[str]) -> tuple[int, int, int]:
        leaves = [fit[name].leaves for name in names]
        return -len(names), leaves.count(()), len(set().union(*leaves))

    return min((on_few_leaves(each, count) for each in groups.values()), key=cost, default=[])


def on_few_leaves(leaves_by_node: Mapping[str, frozenset[str]], count: int) -> list[str]:
    """Choose up to `count` nodes that use few leaves. Those whose leaves are unknown come last.

    With a leaf for each rail, a node is on several. Nodes that are on the same ones form a block. The choice
    is the best possible if no two blocks share a leaf, and all have equally many.
    """
    blocks = defaultdict(list)
    for name, leaves in leaves_by_node.items():
        blocks[leaves].append(name)
    unplaced = blocks.pop(frozenset(), [])
    chosen: list[str] = []
    used: set[str] = set()
    while blocks and (needed := count - len(chosen)):
        leaves = _best_block(((each, len(names)) for each, names in blocks.items()), used, needed)
        chosen += blocks.pop(leaves)[:needed]
        used |= leaves
    return chosen + unplaced[: count - len(chosen)]


def _best_block(sizes: Iterable[tuple[frozenset[str], int]], used: set[str], needed: int) -> frozenset[str]:
    """Choose the block that adds the fewest leaves per node, then the smallest, to keep large ones whole."""
    return min(sizes, key=lambda each: (len(each[0] - used) / min(each[1], needed), each[1]))[0]
