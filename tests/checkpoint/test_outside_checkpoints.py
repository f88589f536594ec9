"""Models that other projects' code packed, against the logits that transformers gave for them."""

import pytest
from safetensors.torch import load_file

from tests import support
from tests.support import CHECKPOINTS, greedy, relative_error

FOLDERS = sorted(path.parent for path in CHECKPOINTS.glob("*/expected.safetensors"))
pytestmark = [
    pytest.mark.skipif(not FOLDERS, reason=f"{CHECKPOINTS} is absent"),
    pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name),
]


def check(folder, tolerance, **options):
    adapters = {"lora": folder / "adapter"} if (folder / "adapter").is_dir() else {}
    with support.load_in_process(folder, adapter=adapters, **options) as model:
        for adapter in (None, *adapters):
            expected = load_file(folder / f"expected{'-lora' if adapter else ''}.safetensors")
            prompt = expected["input_ids"][0].tolist()
            error = relative_error(model.logits(prompt, adapter=adapter), expected["logits"][0])
            print(f"error: {error:.1e}")
            assert error < tolerance
            [output] = model.generate([prompt], greedy(16), adapter=adapter)
            assert output.token_ids == expected["greedy"].tolist()
        return [stage.config for stage in model._runtime.plan.stages]


@pytest.mark.parametrize(("stages", "kernels"), [(1, "auto"), (2, "torch"), (3, "auto")])
def test_float32(folder, stages, kernels):
    check(folder, 1e-4, stages=stages, kernels=kernels, step_tokens=40 if stages > 1 else None)


@pytest.mark.gpu
@pytest.mark.parametrize("stages", [1, 2, 3])
def test_the_fast_path_in_float16(folder, stages):
    configs = check(folder, 2e-2, stages=stages, dtype="float16", max_batch=2, max_context=128)
    assert all(config.kernels == "Triton" and config.graphs for config in configs)


@pytest.mark.gpu
def test_the_fallback_in_float16(folder):
    check(folder, 2e-2, stages=2, dtype="float16", kernels="torch", max_context=128)
