"""NCCL's variables: advice on how to change one, and the check for mistakes in how they are written."""

import difflib
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from ringwatch.config.nccl import (
    CONF_FILE,
    FIRST_WITH_CONF_FILE,
    GID_INDEX,
    HCA,
    NcclVariables,
    Variable,
    is_garbled,
    tidied,
)
from ringwatch.doctor.check import CheckResult, judged, with_commands
from ringwatch.model.catalogue.node import NCCL_SETTING_WRONG
from ringwatch.model.findings import Finding
from ringwatch.model.text import counted

IFNAME = "NCCL_SOCKET_IFNAME"
LISTS = (IFNAME, HCA)
NUMBERS = (GID_INDEX, "NCCL_IB_DISABLE", "NCCL_IB_TC", "NCCL_IB_SL", "NCCL_IB_TIMEOUT", "NCCL_P2P_DISABLE")
MIN_SIMILARITY = 0.91  # about one letter in the shortest name
INTENDED_NAME = re.compile(r"\ufeff?\s*(?:export\s+)?(NCCL_\w+)\s*")


class Variables(NcclVariables):
    def fix(self, advice: str, name: str, value: str | None) -> str:
        """Write a fix that sets a variable, or removes it if `value` is None."""
        origin = self[name].origin if name in self else ""
        if origin and value is None:
            return f"{advice} Remove {name} from {origin}."
        command = f"unset {name}" if value is None else f"export {name}={_quoted(value)}"
        return with_commands(advice + (f" Change {origin}, or for this shell:" if origin else ""), command)


def _quoted(value: str) -> str:
    """Quote a value for a shell. zsh would expand a bare `=eth0` to the path of a command."""
    quoted = shlex.quote(value)
    return f"'{quoted}'" if quoted.startswith("=") else quoted


def spelling_check(variables: Variables) -> CheckResult:
    own = [each for each in variables.by_name.values() if INTENDED_NAME.fullmatch(each.name)]
    places = " and ".join(["the environment", *map(str, variables.files)])
    findings = [finding for variable in own for finding in _mistakes(variable, variables)]
    findings += _unread_files(variables)
    return judged("NCCL settings", f"{counted(len(own), 'variable')} in {places}", findings)


def _unread_files(variables: Variables) -> Iterator[Finding]:
    for path in variables.wide_files:
        yield NCCL_SETTING_WRONG.found(f"NCCL ignores {path}, which is in UTF-16", fix="Save it as ASCII.")
    chosen = variables.text(CONF_FILE)
    if chosen and Path(chosen) not in (*variables.files, *variables.wide_files):
        why = "that file cannot be read" if variables.version >= FIRST_WITH_CONF_FILE else "it takes 2.23"
        yield NCCL_SETTING_WRONG.found(f"NCCL ignores {variables[CONF_FILE]}: {why}")


def _mistakes(variable: Variable, variables: Variables) -> Iterator[Finding]:
    name, value = INTENDED_NAME.sub(r"\1", variable.name), variable.value
    bare = value.strip(" \t\r\"'")
    if name != variable.name:
        evidence = f"NCCL ignores {variable}: nothing but the name may come before the `=`"
        yield NCCL_SETTING_WRONG.found(evidence, fix=with_commands("Write that line as:", f"{name}={bare}"))
    elif name not in (*LISTS, *NUMBERS):
        if meant := difflib.get_close_matches(name, (*LISTS, *NUMBERS), n=1, cutoff=MIN_SIMILARITY):
            fix = variables.fix(f"It is probably meant to be {meant[0]}.", meant[0], value)
            yield NCCL_SETTING_WRONG.found(f"NCCL ignores {variable}: it has no such variable", fix=fix)
        elif variable.origin and bare != value:
            evidence = f"in {variable}, the quotes, blanks or line end are part of the value"
            yield NCCL_SETTING_WRONG.found(evidence, fix=variables.fix("Leave them out.", name, bare))
    elif name in LISTS and is_garbled(value):
        yield NCCL_SETTING_WRONG.found(
            f"in {variable}, stray characters become part of a name, which then matches nothing",
            fix=variables.fix(
                "Use commas alone, and `^` or `=` only at the very start.", name, tidied(value)
            ),
        )
    elif name in NUMBERS and value and not re.match(r"\s*[-+]?\d", value):
        number = {"true": "1", "yes": "1", "on": "1"}.get(bare.lower(), bare if bare.isdecimal() else None)
        fix = variables.fix("It takes a bare number.", name, number)
        yield NCCL_SETTING_WRONG.found(f"NCCL reads {variable} as 0", fix=fix)
