import os
import subprocess
import sys

import pytest

CONSUMER_SHARED_MEMORY = 99 * 1024


@pytest.mark.parametrize("architecture", [86, 89])
def test_tiles_fit_consumer_gpus(architecture, pytestconfig):
    pytest.importorskip("triton")
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_for", str(architecture)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    used = [line.split() for line in result.stdout.splitlines()]
    assert {name for name, _ in used} == {"_matmul", "_dequantize", "_attend", "_merge"}
    assert [entry for entry in used if int(entry[1]) > CONSUMER_SHARED_MEMORY] == []
