"""An int8 cache under keys with a few very large channels, as Qwen's have."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import support
from tests.planning import test_memory

SIZE = 64
LARGE = [9, 30, 31, 52]
"""Channels of fast and of slow rotary pairs."""
PROMPT = support.random_prompt(120)
SHAPE = {"hidden_size": 4 * SIZE, "num_hidden_layers": 2, "initializer_range": 0.06}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
ON_DEVICE = ["float32", pytest.param("float16", marks=pytest.mark.gpu)]


def add_key_biases(name, tensor):
    if name.endswith("k_proj.bias"):
        tensor.view(-1, SIZE)[:, LARGE] += 100
    if name.endswith("query_key_value.bias"):
        tensor.view(-1, SIZE)[-2, LARGE] += 100


def move_gain_to_keys(name, tensor):
    """Of whole rotary pairs, so that the model stays the same."""
    if name.endswith(("k_norm.weight", "q_norm.weight")):
        pairs = tensor.view(2, -1)
        pairs[:, [channel % (SIZE // 2) for channel in LARGE]] *= 100 if "k_norm" in name else 0.01


CASES = {
    "qwen2": ({"model_type": "qwen2"}, add_key_biases),
    "falcon": ({"model_type": "falcon", "bias": True}, add_key_biases),
    "llama, angles by length": (
        {"attention_bias": True, "rope_parameters": DYNAMIC, "max_position_embeddings": 48},
        add_key_biases,
    ),
    "qwen3": ({"model_type": "qwen3", "head_dim": SIZE}, move_gain_to_keys),
}


def int8_error(folder, dtype):
    """Over a prompt in chunks, and then the best log-probability of each decode step."""
    oracle = support.load_oracle(folder)
    options = {"kv_dtype": "int8", "dtype": dtype, "stages": 2, "step_tokens": 48}
    with support.load_in_process(folder, quantize="none", **options) as model:
        logits = model.logits(PROMPT)
        [answer] = model.generate([PROMPT[:30]], support.greedy(12, logprobs=0))
    tokens = PROMPT[:30] + answer.token_ids
    exact = support.oracle_logits(oracle, tokens)[29:-1].log_softmax(-1)
    decoded = torch.tensor([each.logprob for each in answer.logprobs])
    assert (decoded - exact[range(12), answer.token_ids]).abs().max() < 0.1
    return support.relative_error(logits, support.oracle_logits(oracle, PROMPT))


@pytest.mark.parametrize("dtype", ON_DEVICE)
@pytest.mark.parametrize("case", CASES)
def test_large_key_channels_cost_no_accuracy(tmp_path, case, dtype):
    config, enlarge = CASES[case]
    usual = int8_error(support.save_llama(tmp_path, **SHAPE, **config), dtype)
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    for name, tensor in tensors.items():
        enlarge(name, tensor)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    large = int8_error(tmp_path, dtype)
    print(f"{case}, {dtype}: {usual:.2%} as it was, {large:.2%} with large channels")
    assert 1e-4 < large < 2 * usual < 0.04


def test_its_angles_are_in_the_plan(tmp_path):
    shape = test_memory.SHAPE | {"model_type": "qwen2", "num_hidden_layers": 2}
    test_memory.check_stages(
        support.save_llama(tmp_path, **shape), quantize="none", kv_dtype="int8"
    )
