"""Current families and formats as other projects' code packed them, against transformers."""

import pytest
from safetensors.torch import load_file

from tests.support import CHECKPOINTS, greedy, load_in_process

MODERN = CHECKPOINTS.with_name("modern-checkpoints")
FOLDERS = sorted(path.parent for path in MODERN.glob("*/expected.safetensors"))
NEAR_TIES = {"qwen35moe-gguf-mixed"}
"""In a router, which float16 may decide either way."""
pytestmark = [
    pytest.mark.skipif(not FOLDERS, reason=f"{MODERN} is absent"),
    pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name),
]


def check(folder, tolerance, **options):
    expected = load_file(folder / "expected.safetensors")
    prompt = expected["input_ids"][0].tolist()
    with load_in_process(next(folder.glob("*.gguf"), folder), max_context=128, **options) as model:
        error = (model.logits(prompt) - expected["logits"][0]).abs().max().item()
        print(f"error: {error:.1e}")
        assert error < tolerance
        assert model.generate([prompt], greedy(16))[0].token_ids == expected["greedy"].tolist()
        return [stage.config for stage in model._runtime.plan.stages]


@pytest.mark.parametrize(("stages", "kernels"), [(1, "auto"), (2, "torch"), (3, "auto")])
def test_float32(folder, stages, kernels):
    check(folder, 1e-3, stages=stages, kernels=kernels, step_tokens=32 if stages > 1 else None)


@pytest.mark.gpu
@pytest.mark.parametrize("stages", [1, 2, 3])
def test_the_fast_path_in_float16(folder, stages):
    if folder.name in NEAR_TIES:
        pytest.skip("a router has a near tie")
    configs = check(folder, 0.15, stages=stages, dtype="float16", max_batch=2)
    assert all(config.kernels == "Triton" for config in configs)
