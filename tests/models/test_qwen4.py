import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from raysharded import InputError
from raysharded.checkpoint.formats.gptq import Gptq
from raysharded.config import GIB, LoadOptions
from raysharded.launch import Launcher
from raysharded.planning.planner import make_plan
from raysharded.stage.device import Host
from tests.models import test_qwen3_5
from tests.models.conformance import (
    TOLERANCE,
    Conformance,
    assert_matches,
    logprob_errors,
    save_random,
)
from tests.planning.plans import gpus
from tests.support import load_in_process, refusal

# With fewer index heads, whole groups would often tie at a score of 0.
TEXT = test_qwen3_5.TEXT | {
    "hc_count": 3,
    "hc_lowrank": 32,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
    "rope_parameters": test_qwen3_5.TEXT["rope_parameters"] | {"partial_rotary_factor": 0.25},
}
MIXTURE = (TEXT | test_qwen3_5.EXPERTS) | {
    "ple_layer_ids": [3],
    "ple_embed_dim": 32,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 4,
    "eos_token_id": 9,
}


class TestQwen4(Conformance):
    settings = {
        "model_type": "qwen4_moe",
        "text_config": MIXTURE,
        "vision_config": test_qwen3_5.VISION | {"out_hidden_size": 64},
    }

    def test_ngrams_stop_at_an_end_token(self, saved):
        with load_in_process(saved[0], step_tokens=3, max_batch=2) as model:
            prompts = [[5, 6, 9, 7, 8, 9, 9, 4, 9], [9]]
            assert logprob_errors(model, saved[1], prompts=prompts).max() < TOLERANCE

    def test_a_damaged_table_is_refused(self, saved, tmp_path):
        (tmp_path / "config.json").write_text((saved[0] / "config.json").read_text())
        tensors = load_file(saved[0] / "model.safetensors")
        [shard] = (name for name in tensors if ".shard_3." in name)
        [offsets] = (name for name in tensors if name.endswith("offsets"))
        save_file({k: x for k, x in tensors.items() if k != shard}, tmp_path / "model.safetensors")
        assert "ngram_embedding.weight as [" in refusal(tmp_path)
        save_file(tensors | {offsets: torch.full((4,), 999)}, tmp_path / "model.safetensors")
        assert "does not describe the table" in refusal(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        TEXT | {"model_type": "qwen4_text", "intermediate_size": 96, "indexer_compress_ratio": 2},
        MIXTURE
        | {"model_type": "qwen4_exp_text", "ple_layer_ids": [1, 4], "output_gate_type": "sigmoid"},
    ],
    ids=lambda settings: settings["model_type"],
)
def test_the_other_types(tmp_path, settings):
    oracle = save_random(tmp_path, settings)
    with load_in_process(tmp_path, stages=2, step_tokens=25) as model:
        assert not model._runtime.checkpoint.runs_on_transformers
        assert_matches(model, oracle)


def test_the_ngram_table_is_planned_in_host_memory(tmp_path):
    table = {"model_type": "qwen4_moe_text", "ngram_vocab_size_base": 2**27}
    (tmp_path / "config.json").write_text(json.dumps(MIXTURE | table))
    options = LoadOptions(model=tmp_path, random_weights=True, quantize="none", layers=(2, 2))
    checkpoint = Launcher(options).checkpoint

    def plan(host_gib):
        devices = gpus(2, 2, host=Host("node-1", host_gib * GIB, 0))
        return make_plan(checkpoint.spec, checkpoint.storage, options, devices)

    assert [each.host_bytes / GIB for each in plan(9).stages] == pytest.approx([0, 8], abs=1e-3)
    mapped = [(each.config.maps_tables, each.host_bytes) for each in plan(7).stages]
    assert mapped == [(False, 0), (True, 0)]
    table = next(each for each in checkpoint.spec.tensors() if each.on_host)
    checkpoint.storage.formats[table.matrix_name] = Gptq(None)
    with pytest.raises(InputError, match=r"8\.00 GiB .* host memory, and node-1 has 7\.00 GiB"):
        plan(7)
