import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import LoadOptions
from raysharded.errors import InputError
from raysharded.planning.footprint import Footprint
from tests.models.conformance import (
    MODERN,
    Conformance,
    assert_matches,
    assert_matches_published,
    peft_adapter,
)
from tests.support import load_in_process
from tests.training import reference

PUBLISHED = MODERN / "gptoss-mxfp4"
SHAPES = Path(__file__).parents[2] / "configs" / "shapes"
GATE_UP = "model.layers.1.mlp.experts.gate_up_proj"
needs_published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason=f"{MODERN} is absent")


class TestGptOss(Conformance):
    settings = {
        "model_type": "gpt_oss",
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 64,  # As in the real models, where a missed transpose has no error.
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "sliding_window": 12,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
            "truncate": False,
        },
    }

    def test_adapters_on_the_router_and_the_experts(self, saved, tmp_path):
        down, others = "experts.down_proj", ["experts.gate_up_proj", "router.weight"]
        settings = {"target_modules": ["q_proj"]}
        adapted = peft_adapter(saved[1], tmp_path, target_parameters=[down, *others], **settings)
        peft_adapter(saved[1], tmp_path / "square", target_parameters=[down], **settings)
        with load_in_process(saved[0], stages=2, adapter={"a": tmp_path}) as model:
            assert_matches(model, adapted, "a")
            with pytest.raises(InputError, match="leaves open which way"):
                model.load_adapter("square", tmp_path / "square")


def test_the_published_layout_matches_and_stays_packed():
    checkpoint = assert_matches_published(PUBLISHED.name)
    assert not checkpoint.runs_on_transformers
    assert checkpoint.storage.label == "MXFP4 4-bit in groups of 32"
    declared = Checkpoint(LoadOptions(model=PUBLISHED, random_weights=True))
    encodings = (
        {name: each.encoding for name, each in one.storage.formats.items()}
        for one in (checkpoint, declared)
    )
    assert next(encodings) == next(encodings)


@needs_published
def test_mxfp4_has_transformers_values_and_trains_like_them(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    dense, tensors = tmp_path / "dense", load_file(PUBLISHED / "model.safetensors")
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        packed = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        tensors[name] = convert_moe_packed_tensors(*packed, dtype=torch.float32).cpu()
    dense.mkdir()
    save_file(tensors, dense / "model.safetensors")
    shutil.copy(PUBLISHED / "config.json", dense)
    matrices, norms = [], []
    for folder in (PUBLISHED, dense):
        with load_in_process(folder, max_context=128) as model:
            experts = model._runtime.executor.stages[0].model.layers["1"].mlp.experts
            matrices.append(experts.up_proj.stacks[0][3])
            run = tmp_path / "runs" / folder.name
            model.finetune(reference.random_rows(2), run, steps=1, batch_size=2)
            norms.append(reference.read_log(run)[0]["grad_norm"])
    assert matrices[0].dequantize().equal(matrices[1])
    assert norms[0] == pytest.approx(norms[1], 1e-3)


@needs_published
@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("scales", lambda x: x.fill_(255), "not finite. The file is damaged"),
        ("scales", lambda x: x.half(), "gate_up_proj_scales as float16"),
        ("scales", lambda x: None, "lack .*gate_up_proj_scales"),
        ("blocks", lambda x: x[1:], r"gate_up_proj_blocks as \[5, 192, 4, 16\]"),
        ("bias", lambda x: None, "lack .*gate_up_proj_bias"),
    ],
)
def test_damaged_experts_are_refused(tmp_path, suffix, change, message):
    tensors, name = load_file(PUBLISHED / "model.safetensors"), f"{GATE_UP}_{suffix}"
    if (changed := change(tensors.pop(name).clone())) is not None:
        tensors[name] = changed
    save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(PUBLISHED / "config.json", tmp_path)
    with pytest.raises(InputError, match=message):
        load_in_process(tmp_path, max_context=128)


@pytest.mark.parametrize(("size", "count"), [("20b", 20_914_757_184), ("120b", 116_829_156_672)])
def test_the_shapes_have_the_published_counts(size, count):
    checkpoint = Checkpoint(LoadOptions(model=SHAPES / f"gpt-oss-{size}", random_weights=True))
    spec, linears = checkpoint.spec, checkpoint.spec.linears()
    routed = sum(x.num_experts * x.outputs * x.inputs for x in linears)
    others = sum(x.outputs * x.inputs for x in linears if not x.num_experts)
    others += sum(math.prod(tensor.shape) for tensor in spec.tensors())
    assert routed + others == count
    footprint = Footprint(spec, checkpoint.storage, torch.bfloat16)
    assert footprint.weights(range(spec.num_layers)) == routed * 4.25 / 8 + others * 2
    assert footprint.routable
    assert [cache.window for cache in spec.paged_caches[:2]] == [128, None]


def test_random_mxfp4_weights_have_the_usual_size(tmp_path):
    config = TestGptOss.settings | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with load_in_process(tmp_path, random_weights=True) as model:
        [stack] = model._runtime.executor.stages[0].model.layers["0"].mlp.experts.up_proj.stacks
        assert 0.5 < stack[0].dequantize().std() * stack.inputs**0.5 < 2
        assert model.logits([1, 2, 3]).isfinite().all()
