"""Adapters on stacks of experts: reading and writing peft's files, and serving them."""

import copy
from itertools import product

import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.numpy import load_file, save_file

from raysharded import InputError
from raysharded.checkpoint.adapter import (
    WEIGHTS_FILE,
    Adapter,
    matrix_key,
    stored_matrices,
    stored_shapes,
)
from raysharded.checkpoint.adapter_notes import NOTES_FILE
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.config import LoadOptions
from raysharded.engine import streams
from raysharded.layers import packed_loras
from raysharded.layers.context import PagedContext
from raysharded.layers.moe import Experts
from tests.models.conformance import PROMPTS, logprobs_of, peft_adapter, save_random
from tests.offload import offload_experts
from tests.support import greedy, load_in_process, oracle_logits

COMMON = {
    "vocab_size": 320,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "num_experts_per_tok": 2,
}
FAMILIES = {
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 48},
    "gpt_oss": {"num_local_experts": 5, "intermediate_size": 64},  # Transposed, and square.
}
GATE_UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    folder, family = tmp_path_factory.mktemp("model"), request.param
    oracle = save_random(folder, {"model_type": family, **COMMON, **FAMILIES[family]})
    return folder, oracle, Checkpoint(LoadOptions(model=folder)).spec


def assert_serves(folder, adapter, oracle):
    with load_in_process(folder, stages=2, adapter={"a": adapter}) as model:
        logits = model.logits(PROMPTS[1], adapter="a")
        assert (logits - model.logits(PROMPTS[1])).abs().max() > 0.02
    assert (logits - oracle_logits(oracle, PROMPTS[1])).abs().max() < 1e-3


@pytest.mark.parametrize(
    "stacks", [[GATE_UP, DOWN], [GATE_UP], [DOWN], [f"0.{GATE_UP}", DOWN]], ids=range(4)
)
def test_we_store_what_peft_stores_and_serve_its_logits(saved, tmp_path, stacks):
    folder, base, spec = saved
    oracle = peft_adapter(base, tmp_path, target_modules=["q_proj"], target_parameters=stacks)
    (tmp_path / NOTES_FILE).write_text('{"version": 2}')
    adapter, theirs, ours = Adapter.open(str(tmp_path), spec, None), tmp_path / WEIGHTS_FILE, {}
    for name, lora in adapter.read(adapter.targets, torch.float32, scaled=False).items():
        ours |= stored_matrices(spec, adapter.targets, name, *(each.numpy() for each in lora))
    expected = load_file(theirs)
    assert stored_shapes(spec, adapter.ranks) == {key: x.shape for key, x in expected.items()}
    assert all((ours[key] == matrix).all() for key, matrix in expected.items())
    assert_serves(folder, tmp_path, oracle)


def test_one_name_is_read_without_the_others(saved, tmp_path, monkeypatch):
    _, base, spec = saved
    peft_adapter(base, tmp_path, target_modules=[], target_parameters=[GATE_UP, DOWN])
    adapter, keys, read = Adapter.open(str(tmp_path), spec, None), [], TensorFiles.read
    monkeypatch.setattr(
        TensorFiles, "read", lambda files, key: keys.append(key) or read(files, key)
    )
    [(lora_a, lora_b)] = adapter.read([f"model.layers.1.{DOWN}"], torch.float16).values()
    assert lora_a.shape[:2] == (5, 4) and lora_b.shape == (5, 64, 4)
    assert keys == [matrix_key("model.layers.1.mlp.experts", letter) for letter in "AB"]


@pytest.mark.parametrize("saved", ["qwen3_moe"], indirect=True)
def test_experts_that_are_named_singly_become_a_stack(saved, tmp_path):
    """Some of them, with ranks and scales of their own. peft can load what we would store."""
    folder, base, spec = saved
    ranks = {"0.gate_proj": 2, "0.up_proj": 3, "2.up_proj": 2, "4.gate_proj": 3, "3.down_proj": 2}
    merged, tensors, experts = copy.deepcopy(base), {}, "model.layers.1.mlp.experts"
    for name, rank in ranks.items():
        (expert, part), shape = name.split("."), spec.matrix_shapes()[f"{experts}.{name}"]
        lora_a, lora_b = torch.randn(rank, shape[1]) / 8, torch.randn(shape[0], rank) / 8
        tensors[matrix_key(f"{experts}.{name}", "A")] = lora_a.numpy()
        tensors[matrix_key(f"{experts}.{name}", "B")] = lora_b.numpy()
        stack = merged.get_parameter(f"model.layers.1.{DOWN if part == 'down_proj' else GATE_UP}")
        stack[int(expert)].split(shape[0])[part == "up_proj"].add_(6 / rank * lora_b @ lora_a)
    modules, pattern = [f"experts.{x}" for x in ranks], {"0.up_proj": 3, "4.gate_proj": 3}
    config = LoraConfig(r=2, lora_alpha=6, target_modules=modules, rank_pattern=pattern)
    config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / WEIGHTS_FILE)
    assert_serves(folder, tmp_path, merged)

    adapter, stacked = Adapter.open(str(tmp_path), spec, None), {}
    whole = {name: target.rank for name, target in adapter.targets.items()}
    assert whole == {f"{experts}.gate_up_proj": 5, f"{experts}.down_proj": 2}
    for name, lora in adapter.read(adapter.targets, torch.float32).items():
        stacked |= stored_matrices(spec, adapter.targets, name, *(each.numpy() for each in lora))
    patterns = {"rank_pattern": whole, "alpha_pattern": whole}
    config = LoraConfig(target_modules=[], target_parameters=list(whole), **patterns)
    config.save_pretrained(tmp_path / "stacked")
    save_file(stacked, tmp_path / "stacked" / WEIGHTS_FILE)
    theirs = PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "stacked")
    assert (
        oracle_logits(theirs, PROMPTS[1]) - oracle_logits(merged, PROMPTS[1])
    ).abs().max() < 1e-3

    down = {key: matrix for key, matrix in tensors.items() if "down_proj" in key}
    save_file(stacked | down, tmp_path / "stacked" / WEIGHTS_FILE)
    config.r = 2
    config.save_pretrained(tmp_path / "stacked")
    with pytest.raises(InputError, match="down_proj both as a whole and expert by expert"):
        Adapter.open(str(tmp_path / "stacked"), spec, None)


def test_a_few_single_experts_fit_the_room_that_is_kept_by_default(tmp_path):
    """As a whole stack they would not."""
    settings = {"model_type": "qwen3_moe", **COMMON, "num_experts": 24, "moe_intermediate_size": 16}
    merged = save_random(tmp_path / "model", settings | {"num_experts_per_tok": 12})
    stacked = peft_adapter(merged, tmp_path / "stack", target_modules=[], target_parameters=[DOWN])
    tensors, names = {}, []
    for layer, expert, part in product((0, 1), (3, 23), (0, 1)):
        names.append(f"model.layers.{layer}.mlp.experts.{expert}.{('gate', 'up')[part]}_proj")
        lora_a, lora_b = torch.randn(16, 64) / 8, torch.randn(16, 16) / 4
        tensors[matrix_key(names[-1], "A")] = lora_a.numpy()
        tensors[matrix_key(names[-1], "B")] = lora_b.numpy()
        stack = merged.get_parameter(f"model.layers.{layer}.{GATE_UP}")
        stack[expert].split(16)[part].add_(lora_b @ lora_a)
    LoraConfig(r=16, lora_alpha=16, target_modules=names).save_pretrained(tmp_path / "few")
    save_file(tensors, tmp_path / "few" / WEIGHTS_FILE)
    with load_in_process(tmp_path / "model", stages=2) as model:
        for name in ("stack", "few"):
            model.load_adapter(name, tmp_path / name)
        for name, oracle in (("stack", stacked), ("few", merged)):
            logits = model.logits(PROMPTS[1], adapter=name)
            assert (logits - model.logits(PROMPTS[1])).abs().max() > 0.02
            assert (logits - oracle_logits(oracle, PROMPTS[1])).abs().max() < 1e-3
            model.unload_adapter(name)


def test_room_is_kept_when_asked_for_and_is_filled_in_batches(saved, tmp_path, monkeypatch):
    folder, base, _ = saved
    oracle = peft_adapter(
        base, tmp_path, target_modules=["q_proj"], target_parameters=[GATE_UP, DOWN]
    )
    with (
        load_in_process(folder, max_adapters=1, max_lora_rank=4) as model,
        pytest.raises(InputError, match="--max-expert-lora-rank 4, since it changes experts"),
    ):
        model.load_adapter("a", tmp_path)
    monkeypatch.setattr(packed_loras, "BATCH_BYTES", 5000)
    monkeypatch.setattr(packed_loras, "PIECE_BYTES", 3000)
    with load_in_process(folder, max_lora_rank=4, max_expert_lora_rank=4) as model:
        model.load_adapter("a", tmp_path)
        logits = model.logits(PROMPTS[1], adapter="a")
    assert (logits - oracle_logits(oracle, PROMPTS[1])).abs().max() < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("offloaded", [False, True])
def test_steps_that_mix_adapters_stay_in_graphs(saved, tmp_path, monkeypatch, offloaded):
    (folder, base, _), stacks = saved, {"a": [GATE_UP, DOWN], "b": [GATE_UP]}
    oracles = {None: base} | {
        name: peft_adapter(base, tmp_path / name, target_modules=["q_proj"], target_parameters=own)
        for name, own in stacks.items()
    }
    if offloaded:
        offload_experts(monkeypatch)
    monkeypatch.setattr(Experts, "one_by_one", None)
    options = {"max_batch": 4, "max_context": 64, "step_tokens": 64, "max_expert_lora_rank": 4}
    with load_in_process(folder, dtype="float16", max_adapters=2, **options) as model:
        monkeypatch.setattr(PagedContext, "attend", None)  # Capturing and eager steps need it.
        for name in stacks:
            model.load_adapter(name, tmp_path / name)
        runtime, prompt = model._runtime, PROMPTS[2][:1]
        starters = [runtime.starter(prompt, greedy(12, logprobs=0), name) for name in oracles]
        outputs = streams.gather(list(streams.stream(runtime.engine, starters)))
    for oracle, (_, output) in zip(oracles.values(), outputs, strict=True):
        expected = logprobs_of(oracle, prompt, output.token_ids)[range(12), output.token_ids]
        errors = (torch.tensor([entry.logprob for entry in output.logprobs]) - expected).abs()
        assert errors.median() < 0.01  # A near tie in a router may go either way.
