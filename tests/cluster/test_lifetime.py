"""Whole programs: however they end, the embedded cluster ends with them."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests import support

pytest.importorskip("ray")

# Loads from a thread that then ends, and never closes the model.
PROGRAM = """
import sys, threading, ray
from raysharded import Sampling, ShardedModel
models = []
load = lambda: models.append(ShardedModel.load(sys.argv[1], quantize="none"))
thread = threading.Thread(target=load)
thread.start()
thread.join()
[output] = models[0].generate([[5]], Sampling(max_tokens=3, ignore_eos=True))
print(len(output.token_ids), flush=True)
input()
raise KeyError("the program's own")
"""


def launch(command):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return psutil.Popen(command, text=True, start_new_session=True, **pipes)


def session_of(process):
    """Also finds children that have lost their parent."""
    handles = []
    for other in psutil.process_iter():
        with suppress(OSError):
            if os.getsid(other.pid) == process.pid:
                handles.append(other)
    return support.alive(handles)


@pytest.mark.parametrize("ending", ["error", "kill"])
def test_a_program_that_ends_badly(tiny, ending):
    process = launch([sys.executable, "-c", PROGRAM, tiny])
    assert process.stdout.readline() == "3\n"
    children = process.children(recursive=True)
    assert len(children) >= 3
    if ending == "kill":
        # Ray's two agents hold no device, and take a minute to notice.
        agents = [child for child in children if "Agent" in "".join(child.cmdline()[:1])]
        process.kill()
        support.wait_until(lambda: set(support.alive(children)) <= set(agents))
        for agent in support.alive(agents):
            agent.kill()
        support.wait_until(lambda: not support.alive(agents))
    _, errors = process.communicate("\n", timeout=60)
    assert not support.alive(children)
    assert ending == "kill" or (errors.count("Traceback") == 1 and "program's own" in errors)


@pytest.mark.parametrize("awaited", ["gcs_server", "raylet", "StageActor"])
def test_ctrl_c_while_starting(tiny, awaited):
    process = launch([*support.COMMAND, "generate", "--model", tiny, "--prompt", "a"])

    def has_started():
        with suppress(psutil.Error):
            return any(
                awaited in "".join(c.cmdline()[:1]) for c in process.children(recursive=True)
            )
        return False

    support.wait_until(has_started)
    os.killpg(process.pid, signal.SIGINT)
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (130, "")
    assert not session_of(process)
