"""Adapters on routed experts: choosing them, holding them, and training them as peft does."""

import json

import numpy as np
import pytest
import torch

from raysharded import InputError
from raysharded.config import LoadOptions, TrainOptions
from raysharded.kernels.interface import GpuTraits
from raysharded.launch import Launcher
from raysharded.layers.expert_cache import ExpertCache
from raysharded.layers.lora import Target, TrainableAdapter
from raysharded.training.lora import choose_targets, first_weights, peft_config
from tests import support
from tests.models import test_gpt_oss
from tests.models.conformance import peft_adapter, save_random
from tests.offload import cache_counts, offload_experts
from tests.support import DEVICE, load_in_process
from tests.training import reference
from tests.training.reference import random_rows, read_adapter, read_log, with_adapter

ON_GPU = DEVICE.type == "cuda"
MIXTURE = {
    "model_type": "qwen3_moe",
    "vocab_size": 320,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}
UP, DOWN = "experts.gate_up_proj", "experts.down_proj"
ROWS, RUN = random_rows(6), {"steps": 3, "batch_size": 3, "lr": 3e-3}


def spec_of(folder, settings):
    (folder / "config.json").write_text(json.dumps(settings))
    launcher = Launcher(LoadOptions(model=folder, random_weights=True))
    launcher.preflight()
    return launcher.checkpoint.spec


def test_targets_name_experts_only_on_request(tmp_path):
    spec = spec_of(tmp_path, MIXTURE | {"mlp_only_layers": [0]})

    def chosen(*modules):
        return set(choose_targets(spec, TrainOptions(target_modules=modules)))

    ups, downs = ({f"model.layers.{i}.mlp.{name}" for i in (1, 2)} for name in (UP, DOWN))
    assert (chosen(UP), chosen(DOWN), chosen("experts")) == (ups, downs, ups | downs)
    assert chosen("all") - chosen("all-linear") == ups | downs
    assert chosen("down_proj") == {"model.layers.0.mlp.down_proj"}
    assert chosen(f"2.mlp.{UP}") == {f"model.layers.2.mlp.{UP}"}
    with pytest.raises(InputError, match=f"experts, {UP}, {DOWN}. Routers cannot be trained"):
        chosen("gate")

    some = dict.fromkeys((*downs, f"model.layers.2.mlp.{UP}"), Target(2, 1.0))
    assert set(peft_config(spec, some, "", 0)["target_parameters"]) == some.keys()


def test_a_part_of_an_adapter_is_read_and_written_in_stored_row_order(tmp_path):
    spec = spec_of(tmp_path, test_gpt_oss.TestGptOss.settings)
    targets = choose_targets(spec, TrainOptions(target_modules=["all"], lora_r=2, lora_alpha=3))
    first, name = first_weights(spec, targets, 1), f"model.layers.1.mlp.{UP}"
    lora_a, lora_b = first_weights(spec, {name: targets[name]}, 1)[name]
    assert np.array_equal(lora_a, first[name][0]) and lora_a.shape == (5, 2, 64)
    assert 0.12 < np.abs(lora_a).max() <= 64**-0.5 and not lora_b.any()

    adapter = TrainableAdapter(spec.linears(), targets, DEVICE, torch.bfloat16)
    adapter.write("weights", first)
    lora_b = np.random.default_rng(0).normal(size=(5, 128, 2)).astype(np.float32)
    adapter.write("weights", {name: (-lora_a, lora_b)})
    np.testing.assert_equal(adapter.read("weights", [name, "other"]), {name: (-lora_a, lora_b)})
    np.testing.assert_equal(adapter.read("weights"), first | {name: (-lora_a, lora_b)})

    loras = dict(adapter.loras())
    assert loras.keys() == targets.keys()
    for ours, given in zip(loras[name], (-lora_a, 1.5 * lora_b), strict=True):
        assert ours.equal(torch.tensor(given).to(DEVICE, torch.bfloat16))


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (MIXTURE, {}),
        (test_gpt_oss.TestGptOss.settings, {}),
        (test_gpt_oss.TestGptOss.settings, {"model_impl": "transformers"}),
    ],
    ids=["qwen3", "gpt-oss", "transformers' layers"],
)
def test_experts_alone_train_on_from_pefts_adapter_as_in_peft(tmp_path, settings, options):
    base, start = save_random(tmp_path / "model", settings), tmp_path / "start"
    patterns = {"rank_pattern": {DOWN: 2}, "alpha_pattern": {DOWN: 5}}
    peft_adapter(base, start, target_modules=[], target_parameters=[UP, DOWN], **patterns)
    oracle = with_adapter(support.load_oracle(tmp_path / "model"), start, trainable=True)
    losses, norms = reference.train(oracle, ROWS, **RUN)
    with load_in_process(tmp_path / "model", stages=2, **options) as model:
        result = model.finetune(ROWS, tmp_path / "end", adapter=start, **RUN)
    assert result.losses == pytest.approx(losses, abs=1e-4)
    ours = [entry["grad_norm"] for entry in read_log(tmp_path / "end") if "grad_norm" in entry]
    assert ours == pytest.approx(norms, 1e-3)
    prompt, loaded = support.random_prompt(20), with_adapter(base, tmp_path / "end")
    logits = (support.oracle_logits(each, prompt).detach() for each in (loaded, oracle))
    assert support.relative_error(*logits) < 1e-3


def test_peft_loads_what_was_trained_with_dropout_which_packing_does_not_change(tmp_path):
    base = save_random(tmp_path / "model", MIXTURE | {"mlp_only_layers": [0]})
    run = RUN | {"target_modules": ["all"], "lora_dropout": 0.3, "lr": 2e-2}
    with load_in_process(tmp_path / "model") as model:
        together = model.finetune(ROWS, tmp_path / "together", name="new", **run).losses
        apart = model.finetune(ROWS, tmp_path / "apart", micro_batch_size=1, **run).losses
        support.assert_matches(model, with_adapter(base, tmp_path / "together"), adapter="new")
    assert apart == pytest.approx(together, abs=1e-4)
    assert all(matrix.any() for matrix in read_adapter(tmp_path / "together").values())


def test_offloaded_experts_are_fetched_ahead_in_both_directions(tmp_path, monkeypatch):
    pytest.importorskip("triton", minversion="3.6" if ON_GPU else "3.8")
    if not ON_GPU:  # In the interpreter.
        from raysharded.kernels.cuda import TritonKernels
        from raysharded.kernels.reference import TorchKernels

        kernels = TorchKernels()
        kernels.moe = TritonKernels(DEVICE, GpuTraits(8, 99 * 1024), slab_bytes=2**27).moe
        monkeypatch.setattr("raysharded.stage.model_runner._kernels", lambda *_: kernels)
        monkeypatch.setattr("raysharded.layers.expert_cache.STREAMED_PAIRS", 1)
    wide = {"hidden_size": 512, "moe_intermediate_size": 512}
    shape = wide if ON_GPU else {"hidden_size": 32, "num_experts": 2, "num_experts_per_tok": 1}
    (tmp_path / "config.json").write_text(json.dumps(MIXTURE | shape))
    options = {"random_weights": True, "quantize": "int4", "group_size": 32, "dtype": "float16"}
    tokens = support.random_prompt(400 if ON_GPU else 3)
    rows, run = (
        [{"input_ids": tokens, "labels": tokens}],
        {"steps": 1 + 2 * ON_GPU, "batch_size": 1},
    )
    run |= {"target_modules": [UP], "lr": 1e-2, "warmup_steps": 0}
    adapters, streamed, stream = [], [], ExpertCache._stream

    def record(cache, layer, following):
        streamed.append((layer, cache._ahead == layer))
        stream(cache, layer, following)

    monkeypatch.setattr(ExpertCache, "_stream", record)
    for output in (tmp_path / "resident", tmp_path / "offloaded"):
        with load_in_process(tmp_path, cuda_graphs=False, **options) as model:
            streamed.clear()
            model.finetune(rows, output, **run)
            assert not adapters or cache_counts(model)[2] > 0
        adapters.append(read_adapter(output))
        offload_experts(monkeypatch, 2)
    # The last layer is still there when the backward pass begins.
    assert streamed[:6] == [(0, False), (1, True), (2, True), (2, False), (1, True), (0, True)]
    for key, matrix in adapters[0].items():
        assert matrix.any() and matrix.equal(adapters[1][key])
