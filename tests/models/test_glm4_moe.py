from tests.models.conformance import (
    Conformance,
    assert_matches,
    assert_matches_published,
    save_random,
)
from tests.support import load_in_process


class TestGlm4Moe(Conformance):
    settings = {
        "model_type": "glm4_moe",
        "vocab_size": 320,
        "hidden_size": 64,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "attention_bias": True,
        "max_position_embeddings": 512,
        "intermediate_size": 96,
        "moe_intermediate_size": 32,
        "n_routed_experts": 6,
        "num_experts_per_tok": 3,
        "routed_scaling_factor": 1.5,
    }


def test_as_published_with_normed_heads_and_an_mtp_layer():
    assert not assert_matches_published("glm4moe-awq").runs_on_transformers


def test_yarn_and_weights_that_do_not_sum_to_one(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    options = {"rope_scaling": scaling, "use_qk_norm": True, "norm_topk_prob": False}
    oracle = save_random(tmp_path, TestGlm4Moe.settings | options)
    with load_in_process(tmp_path) as model:
        assert_matches(model, oracle)
