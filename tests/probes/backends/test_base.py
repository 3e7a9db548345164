import subprocess
import sys

import pytest

from tests.labs.support import require_programs, require_root

PRINT_CAVEAT = "from ringwatch.probes.backends.base import memlock_caveat; print(memlock_caveat(), end='')"


@pytest.mark.lab
def test_a_low_limit_is_a_caveat_only_without_the_right_to_ignore_it():
    require_root()
    require_programs("prlimit", "setpriv")

    def caveat(*wrapper):
        return subprocess.check_output(
            ["prlimit", "--memlock=65536", *wrapper, sys.executable, "-c", PRINT_CAVEAT], text=True
        )

    assert "only 64 KiB" in caveat("setpriv", "--bounding-set=-ipc_lock")
    assert caveat() == ""
