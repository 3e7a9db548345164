"""NCCL's variables, with advice on how to change one."""

import shlex

from ringwatch.config.nccl import NcclVariables
from ringwatch.doctor.check import with_commands


class Variables(NcclVariables):
    def fix(self, advice: str, name: str, value: str | None) -> str:
        """A fix that sets a variable, or with None takes it away."""
        origin = self[name].origin if name in self else ""
        if origin and value is None:
            return f"{advice} Remove {name} from {origin}."
        command = f"unset {name}" if value is None else f"export {name}={_quoted(value)}"
        return with_commands(advice + (f" Change {origin}, or for this shell:" if origin else ""), command)


def _quoted(value: str) -> str:
    """zsh would take a bare `=eth0` for the path of a command."""
    quoted = shlex.quote(value)
    return f"'{quoted}'" if quoted.startswith("=") else quoted
