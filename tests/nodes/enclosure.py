"""Run a command where it can reach only loopback, and signal only its own processes.

python -m tests.nodes.enclosure pytest -n0 tests/nodes

The nodes of these tests do not start through the product, and are killed in every way.
"""

import os
import subprocess
import sys

_MARKER = "RAYSHARDED_TESTS_ENCLOSED"
# The shell stays as process 1, to reap orphans. When it ends, so does everything else inside.
_INSIDE = ["bash", "-c", f'ip link set lo up && {_MARKER}=1 HF_HUB_OFFLINE=1 "$@"; exit $?', "bash"]


def is_enclosed():
    return _MARKER in os.environ


def run(*command, **settings):
    user = ["--map-root-user"] if os.geteuid() else []
    unshare = ["unshare", *user, "--net", "--pid", "--mount-proc", "--kill-child"]
    # Killed with this process. A session of its own keeps signals to groups inside.
    enclosed = ["setpriv", "--pdeathsig=KILL", *unshare, "setsid", *_INSIDE, *command]
    return subprocess.run(enclosed, **settings)


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]).returncode)
