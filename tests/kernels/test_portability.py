import os
import subprocess
import sys

import pytest
import torch

from raysharded.kernels.interface import GpuTraits
from raysharded.kernels.moe import Activation
from raysharded.kernels.x86 import library
from tests.kernels.cases import FORMATS, random_weight
from tests.support import DEVICE, relative_error, run_command

CONSUMER_SHARED_MEMORY = 99 * 1024


def compile_for(root, architecture, *steps):
    pytest.importorskip("triton")
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_for", str(architecture), *steps],
        env=os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""},
        cwd=root,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return [line.split() for line in result.stdout.splitlines()]


@pytest.mark.gpu
@pytest.mark.parametrize(("architecture", "kib"), [(86, 99), (89, 99), (90, 227)])
def test_all_other_kernels_fit_in_shared_memory(architecture, kib, pytestconfig):
    """It needs no GPU, but takes too long for every run."""
    steps = ("linears", "large_heads", "gemma4", "minimax_m2", "mla", "moe", "gated_delta", "qwen4")
    steps += ("formats", "expert_cache", "moe_adapters", "moe_training", "packed")
    used = compile_for(pytestconfig.rootpath, architecture, *steps)
    assert {name for name, _ in used} > {
        *("_attend", "_attend_absorbed", "_attend_expanded", "_grouped_matmul"),
        *("_delta_steps", "_solve_chunks", "_score_groups", "_look_up", "_add_to_experts"),
        *("_scan_packed", "_scan_backward", "_attend_packed", "_key_and_value_gradients"),
    }
    assert [entry for entry in used if int(entry[1]) > kib * 1024] == []


@pytest.mark.parametrize("architecture", [86, pytest.param(89, marks=pytest.mark.gpu)])
def test_tiles_fit_consumer_gpus(architecture, pytestconfig):
    """Neither needs a GPU, but each takes half a minute, and they differ in little."""
    used = compile_for(pytestconfig.rootpath, architecture)
    assert {name for name, _ in used} == {
        "_matmul",
        "_dequantize",
        "_attend",
        "_merge",
        "_reorder",
        "_rotate_heads",
        "_store_kv",
        "_shrink",
        "_expand",
    }
    assert [entry for entry in used if int(entry[1]) > CONSUMER_SHARED_MEMORY] == []


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [(8, 6), (8, 9)])
def test_the_cuda_matmuls_compile_for_consumer_gpus(capability):
    from raysharded.kernels.cuda import gemv, gemv_experts, nvrtc

    tiling, silu = gemv.Tiling(2, 2, 16, 1), Activation("silu")
    for method in FORMATS:
        weight = random_weight(method, 128, 64, 256, DEVICE)
        dense = gemv.Variant.of("gemv", tiling, weight, torch.float16)
        for variant in (dense, gemv_experts.variant(tiling, weight, torch.bfloat16, silu, True)):
            assert nvrtc.compile_for(variant.source(), capability).startswith(b"\x7fELF")


@pytest.mark.gpu
def test_without_nvrtc_triton_multiplies(monkeypatch, logged):
    from raysharded.kernels.cuda import TritonKernels

    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    weight, x = random_weight("int4", 192, 64, 192, DEVICE), torch.randn(1, 192).to(DEVICE).half()
    out = TritonKernels(DEVICE, GpuTraits.of(DEVICE), 2**20).linear(x, weight)
    assert relative_error(out, x.float() @ weight.dequantize().T) < 2e-3
    assert "slower Triton matmul" in logged.text


@pytest.mark.skipif(torch.cuda.is_available(), reason="stages would use the GPU")
def test_without_a_compiler_a_cpu_falls_back_and_says_so(tiny):
    flags = ["--in-process", "--no-peers", "--prompt-tokens", 4, "--new-tokens", 2, "--batches", 1]
    result = run_command("bench", "--model", tiny, *flags, env=os.environ | {"CC": "/no/such/cc"})
    assert result.returncode == 0 and "decode" in result.stdout
    assert "uses the slower PyTorch kernels" in result.stderr


def test_a_compiled_library_is_kept_and_no_cache_is_needed(tmp_path, monkeypatch):
    if reason := library.obstacle():
        pytest.skip(reason)
    source, command = tmp_path / "answer.c", [os.environ.get("CC", "gcc"), "-shared", "-fPIC"]

    def answer(number, cache):
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
        source.write_text(f"int answer(void) {{ return {number}; }}")
        return library._load(command, [source]).answer()

    assert answer(1, source / "not a folder") == answer(1, tmp_path) == 1
    [kept] = (tmp_path / "raysharded").iterdir()
    kept.write_text("damaged")
    assert (answer(1, tmp_path), answer(2, tmp_path)) == (1, 2)
    monkeypatch.setattr(subprocess, "run", None)
    assert (answer(1, tmp_path), answer(2, tmp_path)) == (1, 2)
