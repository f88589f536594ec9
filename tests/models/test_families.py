"""Every family against transformers, with the options that change its arithmetic."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from raysharded.layers.linear import Linear
from tests import support
from tests.models.families import FAMILIES
from tests.support import assert_matches, load_in_process, load_oracle, save_llama


@pytest.mark.parametrize("family", FAMILIES)
def test_dense(tmp_path, family):
    save_llama(tmp_path, **FAMILIES[family])
    with load_in_process(tmp_path, stages=2, step_tokens=16) as model:
        assert_matches(model, load_oracle(tmp_path))


def quantized_oracle(folder):
    transform = support.through_quantizing("int4", 32)
    oracle = load_oracle(folder, transform)
    for name, parameter in oracle.named_parameters():
        if ".experts." in name:
            parameter.copy_(torch.stack([transform(expert) for expert in parameter]))
    return oracle


@pytest.mark.parametrize("family", ["falcon 40b", "mixtral", "qwen3_moe, some dense"])
def test_quantized_while_loading(tmp_path, family):
    save_llama(tmp_path, **FAMILIES[family])
    with load_in_process(tmp_path, stages=3, quantize="int4", group_size=32) as model:
        assert_matches(model, quantized_oracle(tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_the_fast_path(tmp_path, family):
    save_llama(tmp_path, **FAMILIES[family], initializer_range=0.05)
    oracle, prompts = (
        quantized_oracle(tmp_path),
        [support.random_prompt(n, n) for n in (150, 3, 40)],
    )
    options = {"quantize": "int4", "group_size": 32, "dtype": "float16", "max_batch": 2}
    with load_in_process(tmp_path, stages=2, **options) as model:
        assert all(stage._graphs for stage in model._runtime.executor.stages)
        outputs = model.generate(prompts, support.greedy(30, logprobs=0))
    for prompt, output in zip(prompts, outputs, strict=True):
        logits = support.oracle_logits(oracle, prompt + output.token_ids)[len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(30), output.token_ids]
        errors = torch.tensor([entry.logprob for entry in output.logprobs]) - expected
        assert errors.abs().median() < 5e-3  # A near tie in a router may go either way.


def test_only_routed_experts_are_computed(tmp_path, monkeypatch):
    save_llama(tmp_path, **FAMILIES["qwen3_moe"])
    rows, forward = [], Linear.forward

    def counting(linear, x, *others):
        rows.extend([len(x)] if linear.spec.stack else [])
        return forward(linear, x, *others)

    with load_in_process(tmp_path, quantize="int4") as model:
        monkeypatch.setattr(Linear, "forward", counting)
        model.logits([5])
    assert rows == [1] * 3 * 2 * 5


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_saved_as_one_tensor(tmp_path, family):
    oracle = load_oracle(save_llama(tmp_path, **FAMILIES[family]))
    assert "model.layers.0.mlp.experts.gate_up_proj" in oracle.state_dict()
    save_file(oracle.state_dict(), tmp_path / "model.safetensors")
    with load_in_process(tmp_path, stages=2) as model:
        assert_matches(model, oracle)


@pytest.mark.parametrize(
    ("family", "legacy"),
    [
        (
            "falcon 7b",
            {"model_type": "RefinedWebModel", "multi_query": True, "parallel_attn": True},
        ),
        ("falcon, sequential", {"model_type": "RefinedWebModel"}),
        (
            "falcon 40b",
            {"model_type": "RefinedWeb", "n_head_kv": 2, "bias": True, "parallel_attn": True},
        ),
    ],
)
def test_refined_web_configs(tmp_path, family, legacy):
    oracle = load_oracle(save_llama(tmp_path, **FAMILIES[family]))
    sizes = {"n_embed": 64, "n_layer": 5, "n_head": 4, "vocab_size": len(support.VOCABULARY)}
    remote = {"architectures": ["RWForCausalLM"], "auto_map": {"AutoConfig": "absent.RWConfig"}}
    (tmp_path / "config.json").write_text(json.dumps(sizes | remote | legacy))
    with load_in_process(tmp_path, stages=2) as model:
        assert_matches(model, oracle)


def test_awq_s_activation_scales(tmp_path):
    oracle = load_oracle(save_llama(tmp_path, **FAMILIES["falcon 7b"]))
    tensors = load_file(tmp_path / "model.safetensors")
    for layer in range(5):
        mlp = f"transformer.h.{layer}.mlp"
        tensors[f"{mlp}.act.scales"] = torch.rand(256) + 0.5
        tensors[f"{mlp}.dense_4h_to_h.weight"] *= tensors[f"{mlp}.act.scales"]
    save_file(tensors, tmp_path / "model.safetensors")
    with load_in_process(tmp_path) as model:
        assert_matches(model, oracle)
