import json

import pytest

from raysharded.layers.moe import expert_reads
from tests.models.conformance import Conformance
from tests.support import greedy, load_in_process, random_prompt


class TestQwen3Moe(Conformance):
    settings = {
        "model_type": "qwen3_moe",
        "vocab_size": 320,
        "hidden_size": 64,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "intermediate_size": 96,
        "moe_intermediate_size": 32,
        "num_experts": 6,
        "num_experts_per_tok": 2,
    }


# A codebook's mean shows only in wide matrices.
WIDE = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "head_dim": 128,
    "moe_intermediate_size": 128,
}


@pytest.mark.parametrize(("quantize", "widths"), [("none", {}), ("nf4", WIDE)])
def test_random_weights_spread_a_prompt_over_the_experts(tmp_path, quantize, widths):
    layers, experts, top_k, tokens = 16, 32, 2, 24
    sizes = {"num_hidden_layers": layers, "num_experts": experts, "num_experts_per_tok": top_k}
    (tmp_path / "config.json").write_text(json.dumps(TestQwen3Moe.settings | sizes | widths))
    options = {"random_weights": True, "step_tokens": tokens, "quantize": quantize}
    with load_in_process(tmp_path, **options) as model:
        model.generate([random_prompt(4 * tokens, 0, 300)], greedy(1))
        reads = expert_reads(model._runtime.executor.stages[0].model)
    by_chance = experts * (1 - (1 - top_k / experts) ** tokens)
    assert reads.passes == 4 * layers
    assert reads.experts / reads.passes > 0.85 * by_chance
