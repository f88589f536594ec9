import asyncio
import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests import support
from tests.models.conformance import (
    PROMPTS,
    TOLERANCE,
    Conformance,
    assert_matches,
    logprobs_of,
    save_random,
)
from tests.support import greedy, load_in_process

SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "max_position_embeddings": 512,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
}


class TestDeepseekV3(Conformance):
    settings = SIZES | {
        "model_type": "deepseek_v3",
        "first_k_dense_replace": 1,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 1.5,
        "rope_scaling": {
            "type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 128,
            "mscale": 0.7,
            "mscale_all_dim": 1.0,
        },
    }

    def test_the_cache_holds_a_latent_and_a_rotary_key(self, saved):
        for kv_dtype, size in (("auto", 4 * (64 + 8)), ("int8", 64 + 4 + 4 * 8)):
            with load_in_process(saved[0], kv_dtype=kv_dtype) as model:
                plan, [stage] = model._runtime.engine.active.plan, model._runtime.executor.stages
                caches = [layer.latent_cache for layer in stage.model.attention_layers()]
                held = sum(x.nbytes for cache in caches for x in cache if x is not None)
                assert held == plan.stages[0].kv_bytes == 3 * size * 16 * plan.limits.pools.full

    def test_a_batch_that_mixes_adapters_on_every_linear(self, saved, tmp_path):
        oracles = {None: saved[1]}
        for name, rank in (("a", 2), ("b", 5)):
            modules = r".*(self_attn\..*_proj.*|shared_experts\..*_proj)"
            config = LoraConfig(r=rank, init_lora_weights=False, target_modules=modules)
            oracles[name] = get_peft_model(copy.deepcopy(saved[1]), config).requires_grad_(False)
            oracles[name].peft_config["default"].init_lora_weights = True
            oracles[name].save_pretrained(tmp_path / name)
        with load_in_process(saved[0], adapter={name: tmp_path / name for name in "ab"}) as model:

            async def together():
                own = zip(PROMPTS, oracles, strict=True)
                sampling = greedy(6, logprobs=0)
                return await asyncio.gather(
                    *(model.agenerate([p], sampling, adapter=a) for p, a in own)
                )

            outputs = asyncio.run(together())
        for prompt, [output], oracle in zip(PROMPTS, outputs, oracles.values(), strict=True):
            expected = logprobs_of(oracle, prompt, output.token_ids).amax(-1)
            ours = torch.tensor([entry.logprob for entry in output.logprobs])
            assert (ours - expected).abs().max() < TOLERANCE


def test_direct_queries_biases_and_rotated_halves(tmp_path):
    options = {"q_lora_rank": None, "attention_bias": True, "rope_interleave": False}
    oracle = save_random(tmp_path, TestDeepseekV3.settings | options | {"n_shared_experts": 2})
    with load_in_process(tmp_path) as model:
        assert_matches(model, oracle)


@pytest.mark.parametrize(
    ("option", "cause"),
    [({"n_group": 3}, "cannot be routed in 2 of 3 groups"), ({"kv_lora_rank": 0}, "'kv_rank': 0")],
)
def test_impossible_sizes_are_refused(tmp_path, option, cause):
    (tmp_path / "config.json").write_text(json.dumps(TestDeepseekV3.settings | option))
    assert cause in support.refusal(tmp_path, random_weights=True)
