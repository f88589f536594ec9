import shutil
import sys
from pathlib import Path

import pytest

from tests.nodes import enclosure


@pytest.mark.timeout(600)
def test_those_with_several_nodes_pass_in_their_enclosure(tmp_path):
    pytest.importorskip("ray")
    if not shutil.which("setpriv") or enclosure.run("true").returncode:
        pytest.skip("this user cannot make namespaces, or `ip` is missing")
    command = [sys.executable, "-m", "pytest", "-n0", "-pno:cacheprovider", "tests/nodes"]
    root = Path(__file__).parents[1]
    assert enclosure.run(*command, f"--basetemp={tmp_path}", cwd=root).returncode == 0
