import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from raysharded.models.gemma4 import Gemma4Model
from tests import support
from tests.models.conformance import Conformance, assert_matches, save_random
from tests.support import load_in_process
from tests.training import reference

SLIDING, FULL = "sliding_attention", "full_attention"
TEXT = {
    "model_type": "gemma4_text",
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 20,
    "max_position_embeddings": 512,
    "final_logit_softcapping": 4.0,
}
SMALL = TEXT | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 320,
}
MIXTURE = TEXT | {
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}


class TestGemma4(Conformance):
    """With every option at once, which no published model has."""

    settings = (
        MIXTURE
        | SMALL
        | {
            "layer_types": [FULL, SLIDING, SLIDING, FULL, SLIDING, FULL],
            "num_hidden_layers": 6,
            "top_k_experts": 5,  # With fewer, an int8 cache's rounding flips weighty choices.
        }
    )


def test_a_multimodal_mixture_in_the_published_spelling(tmp_path):
    settings = {"model_type": "gemma4", "text_config": MIXTURE}
    oracle = save_random(tmp_path, settings)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with load_in_process(tmp_path, stages=2) as model:
        assert not model._runtime.checkpoint.runs_on_transformers
        assert_matches(model, oracle)


def test_layers_that_share_keys_stay_together_and_ignore_their_own(tmp_path):
    oracle, file = save_random(tmp_path, SMALL | {"attention_bias": True}), "model.safetensors"
    unread = {"model.layers.3.self_attn.k_proj.weight": torch.ones(32, 64)}
    save_file(load_file(tmp_path / file) | unread, tmp_path / file)
    assert "must be on one stage" in support.refusal(tmp_path, stages=3)
    with load_in_process(tmp_path, stages=2) as model:
        assert model._runtime.checkpoint.spec.cuts == {1: 64 + 4 * 32, 5: 64}
        assert_matches(model, oracle)


@pytest.mark.parametrize(
    "option",
    [
        {"hidden_activation": "silu"},
        {"use_bidirectional_attention": "all"},
        {"per_layer_config": {"1": {"intermediate_size": 8}}},
        {"rope_parameters": {FULL: {"rope_type": "dynamic"}}},
    ],
)
def test_other_options_are_left_to_transformers(option):
    assert Gemma4Model.supports(MIXTURE) and not Gemma4Model.supports(MIXTURE | option)


def test_peft_loads_our_adapter_beside_a_vision_tower(tmp_path):
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "position_embedding_size"), 16)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    vision, out = sizes | heads | {"num_hidden_layers": 1}, tmp_path / "out"
    settings = {"model_type": "gemma4", "text_config": SMALL, "vision_config": vision}
    oracle = save_random(tmp_path, settings)
    with load_in_process(tmp_path) as model:
        model.finetune(reference.random_rows(2), out, steps=2, batch_size=1, lr=1e-2)
        adapted = reference.with_adapter(oracle, out)
        # peft passes over matrices for a layer that shares another's values.
        tensors = load_file(out / "adapter_model.safetensors")
        unread = {
            k.replace(".1.", ".3."): x.clone() for k, x in tensors.items() if "1.self_attn.v" in k
        }
        save_file(tensors | unread, out / "adapter_model.safetensors")
        model.load_adapter("a", out)
        assert_matches(model, adapted, "a")
