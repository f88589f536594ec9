import os
import subprocess
import sys

import pytest
import torch

from tests.support import run_command

CONSUMER_SHARED_MEMORY = 99 * 1024


@pytest.mark.parametrize("architecture", [86, pytest.param(89, marks=pytest.mark.gpu)])
def test_tiles_fit_consumer_gpus(architecture, pytestconfig):
    """Neither needs a GPU, but each takes half a minute, and they differ in little."""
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
    assert {name for name, _ in used} == {
        "_matmul",
        "_dequantize",
        "_attend",
        "_merge",
        "_reorder",
        "_expand",
    }
    assert [entry for entry in used if int(entry[1]) > CONSUMER_SHARED_MEMORY] == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="stages would use the GPU")
def test_without_a_compiler_a_cpu_falls_back_and_says_so(tiny):
    flags = ["--in-process", "--no-peers", "--prompt-tokens", 4, "--new-tokens", 2, "--batches", 1]
    result = run_command("bench", "--model", tiny, *flags, env=os.environ | {"CC": "/no/such/cc"})
    assert result.returncode == 0 and "decode" in result.stdout
    assert "uses the slower PyTorch kernels" in result.stderr
