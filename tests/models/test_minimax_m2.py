import json

import torch
from safetensors.torch import save_file

from tests.models.conformance import Conformance, assert_matches, save_random
from tests.support import load_in_process


class TestMiniMaxM2(Conformance):
    settings = {
        "model_type": "minimax_m2",
        "vocab_size": 320,
        "hidden_size": 64,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "rotary_dim": 16,
        "max_position_embeddings": 512,
        "intermediate_size": 32,
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "bos_token_id": None,
        "eos_token_id": None,
    }


def test_the_published_config_with_transformers_names_and_an_mtp_layer(tmp_path):
    settings = TestMiniMaxM2.settings | {"num_mtp_modules": 2}
    oracle, mtp = save_random(tmp_path, settings), {"model.layers.4.enorm.weight": torch.ones(64)}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    save_file(oracle.state_dict() | mtp, tmp_path / "model.safetensors")
    with load_in_process(tmp_path) as model:
        assert_matches(model, oracle)
