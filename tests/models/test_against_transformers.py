"""The decoder against transformers, in float32, with stages in this process."""

import pytest
from safetensors.torch import load_file, save_file

from tests import support
from tests.support import (
    assert_matches,
    greedy,
    load_in_process,
    oracle_greedy,
    oracle_logits,
    relative_error,
)

ORIGINAL = {"original_max_position_embeddings": 32}
SCALINGS = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "yarn": {"factor": 4.0} | ORIGINAL,
    "longrope": {"short_factor": [1.1] * 8, "long_factor": [1.0 + i for i in range(8)]} | ORIGINAL,
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL,
    "proportional": {"partial_rotary_factor": 0.5},
}


@pytest.mark.parametrize("stages", [1, 2, 3, 5])
@pytest.mark.parametrize("method", ["none", "nf4", "fp4"])
def test_any_split(tiny, method, stages):
    transform = None
    if method != "none":
        pytest.importorskip("bitsandbytes")
        transform = support.through_bitsandbytes(method)
    with load_in_process(tiny, quantize=method, stages=stages, step_tokens=16) as model:
        assert_matches(model, support.load_oracle(tiny, transform))


@pytest.mark.parametrize(("method", "group"), [("int4", 128), ("int4", 24), ("int8", 128)])
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_integer_weights(tiny, method, group, kernels):
    oracle = support.load_oracle(tiny, support.through_quantizing(method, group))
    with load_in_process(
        tiny, quantize=method, group_size=group, stages=2, kernels=kernels
    ) as model:
        assert_matches(model, oracle)


@pytest.mark.parametrize(
    "variant",
    [
        {"tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True},
        {"num_key_value_heads": 1, "head_dim": 24},
        {"num_key_value_heads": 4, "shard_size": "100KB"},
    ],
    ids=str,
)
@pytest.mark.parametrize("stages", [1, 2])
def test_variants(tmp_path, variant, stages):
    support.save_llama(tmp_path, **variant)
    with load_in_process(tmp_path, stages=stages) as model:
        assert_matches(model, support.load_oracle(tmp_path))


def test_a_stored_head_wins_over_the_tied_flag(tmp_path):
    oracle = support.load_oracle(support.save_llama(tmp_path))
    support.edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    with load_in_process(tmp_path) as model:
        assert_matches(model, oracle)


def test_a_tied_matrix_may_be_stored_as_the_head(tmp_path):
    oracle = support.load_oracle(support.save_llama(tmp_path, tie_word_embeddings=True))
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, tmp_path / "other.safetensors")
    with load_in_process(tmp_path, weights=tmp_path / "other.safetensors", stages=2) as model:
        assert_matches(model, oracle)


def test_every_scaling_is_covered():
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    assert set(ROPE_INIT_FUNCTIONS) <= set(SCALINGS)


@pytest.mark.parametrize("kind", SCALINGS)
@pytest.mark.parametrize("length", [26, 70], ids=["crossing while decoding", "long prompt"])
def test_rotary_scaling(tmp_path, kind, length):
    rope = {"rope_type": kind, "rope_theta": 500.0} | SCALINGS[kind]
    context = 32 if kind == "dynamic" else 128
    support.save_llama(tmp_path, rope_parameters=rope, max_position_embeddings=context)
    prompt = support.random_prompt(length)
    with load_in_process(tmp_path, stages=2, step_tokens=16) as model:
        # A fresh oracle each time: transformers keeps the longest length that it has seen.
        expected = oracle_logits(support.load_oracle(tmp_path), prompt)
        assert relative_error(model.logits(prompt), expected) < 1e-4
        expected = oracle_greedy(support.load_oracle(tmp_path), prompt, 12)
        assert model.generate([prompt], greedy(12))[0].token_ids == expected


def test_random_weights_do_not_depend_on_the_split(tiny):
    logits = []
    for stages in (1, 3):
        with load_in_process(tiny, random_weights=True, quantize="nf4", stages=stages) as model:
            logits.append(model.logits(support.random_prompt(9)))
    assert 0.3 < logits[0].std() < 3
    assert relative_error(*logits) < 1e-5


def test_an_int8_cache_holds_more_tokens_and_stays_close(tiny, oracle):
    prompt, options = support.random_prompt(90), {"stages": 2, "kv_memory": "400KiB"}
    with load_in_process(tiny, **options) as model:
        exact_blocks = model._runtime.plan.limits.pools.blocks
    with load_in_process(tiny, kv_dtype="int8", step_tokens=32, **options) as model:
        assert model._runtime.plan.limits.pools.blocks > 3 * exact_blocks
        assert 1e-4 < relative_error(model.logits(prompt), oracle_logits(oracle, prompt)) < 3e-2
