"""Adapters that come and go in a stage's slots, against peft."""

import mmap
import random
from dataclasses import replace

import psutil
import pytest
import torch

from raysharded import InputError
from raysharded.layers import packed_loras
from raysharded.layers.context import PagedContext
from raysharded.layers.linear import Linear, Lora
from raysharded.layers.moe import ExpertLinear
from raysharded.layers.packed_loras import pack_in_batches
from raysharded.stage import lora_slots
from raysharded.stage.config import AdapterRoom
from raysharded.stage.lora_slots import LoraSlots
from tests import support
from tests.support import DEVICE, greedy, load_in_process, oracle_logits, relative_error

PROMPT = support.random_prompt(7)
KINDS = {
    "small": {"r": 2, "target_modules": "all-linear"},
    "full": {"r": 4, "target_modules": "all-linear"},
    "deep": {"r": 20, "target_modules": ["v_proj"]},
    "head": {"r": 3, "target_modules": ["lm_head", "down_proj"]},
    "first layer": {"r": 17, "target_modules": ["up_proj"], "layers_to_transform": [0]},
}
QUERY, HEAD = "model.layers.0.self_attn.q_proj", "lm_head"
EXPERT = "model.layers.0.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("adapter") for name in KINDS}
    return {x: (folders[x], support.save_adapter(tiny, folders[x], **KINDS[x])) for x in KINDS}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    shape = {"model_type": "mixtral", "num_local_experts": 3, "num_hidden_layers": 1}
    return support.save_llama(tmp_path_factory.mktemp("mixture"), **shape)


@pytest.fixture
def stage(mixture):
    with load_in_process(mixture, stages=1, max_adapters=0) as model:
        yield model._runtime.executor.stages[0].model, model._runtime.plan.stages[0].config


def random_loras(spec, ranks):
    loras = {}
    for linear in spec.linears():
        experts = [linear.num_experts] * bool(linear.num_experts)
        for name, outputs in zip(linear.lora_names, linear.lora_parts, strict=True):
            if rank := ranks.get(name):
                shapes = (*experts, rank, linear.inputs), (*experts, outputs, rank)
                loras[name] = Lora(*(torch.randn(shape) / 20 for shape in shapes))
    return loras


def packed(config, ranks):
    return pack(config, random_loras(config.spec, ranks))


def pack(config, loras):
    [whole] = pack_in_batches(config.spec.linears(), loras, config.dtype)
    return whole


def changed(model):
    linears = (each for each in model.modules() if isinstance(each, Linear | ExpertLinear))
    return {linear.spec.lora_names[0] for linear in linears if linear.lora}


def test_loading_and_unloading_in_any_order(tiny, adapters, monkeypatch):
    for module in (packed_loras, lora_slots):
        monkeypatch.setattr(module, "PIECE_BYTES", 6000)
    moves, move = [], LoraSlots._move
    monkeypatch.setattr(LoraSlots, "_move", lambda *given: moves.append(move(*given)))
    expected = {name: oracle_logits(peft, PROMPT) for name, (_, peft) in adapters.items()}
    chance, refusals = random.Random(0), 0
    with load_in_process(tiny, stages=2, max_adapters=4, max_lora_rank=2) as model:
        # The first four leave two gaps that are both too small.
        for name in ("small", "full", "small", "first layer", *chance.choices(list(KINDS), k=30)):
            if name in model.adapters:
                model.unload_adapter(name)
                continue
            try:
                model.load_adapter(name, adapters[name][0])
            except InputError:
                refusals += 1
            for each in model.adapters:
                assert relative_error(model.logits(PROMPT, adapter=each), expected[each]) < 1e-4
    assert moves and refusals


def test_only_an_adapter_that_exceeds_a_slot_needs_new_graphs(stage):
    model, config = stage
    slots = LoraSlots(
        model, replace(config, graphs=True, adapters=AdapterRoom(4, 2**20, 8)), DEVICE
    )
    assert slots.graphed
    with slots.capturing():
        assert QUERY in changed(model) and not changed(model) & {HEAD, EXPERT}
    assert not changed(model)

    for adapter, ranks, fits in (
        (11, {QUERY: 16}, True),
        (12, {QUERY: 17}, False),
        (13, {HEAD: 1}, False),
        (14, {QUERY: 1, EXPERT: 1}, False),
    ):
        loras = packed(config, ranks)
        assert slots.fits(adapter, loras) == fits
        slots.set(adapter, loras)
    assert [slots.index(adapter) for adapter in (0, 11, 14, 99)] == [0, 1, 4, 0]
    with slots.capturing():
        assert changed(model) > {QUERY, HEAD, EXPERT}
    assert changed(model) == {QUERY, HEAD, EXPERT}
    assert slots.fits(15, packed(config, {QUERY: 32, HEAD: 16, EXPERT: 16}))

    with pytest.raises(ValueError, match="no room"):
        slots.set(15, packed(config, {QUERY: 1}))
    assert slots.fits(13, None)
    slots.set(13, None)
    assert changed(model) == {QUERY, EXPERT} and slots.fits(15, packed(config, {HEAD: 2}))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="it is about the host's memory")
def test_only_slots_in_use_are_resident(stage):
    (model, config), size = stage, 2**28 + 3 * mmap.PAGESIZE
    loras, process = packed(config, {HEAD: 2**14}), psutil.Process()
    before = process.memory_info().rss
    slots = LoraSlots(model, replace(config, adapters=AdapterRoom(3, size, 16)), DEVICE)
    assert process.memory_info().rss - before < len(loras.data) / 4
    slots.set(1, loras)
    loaded = process.memory_info().rss
    slots.set(1, None)
    assert loaded - process.memory_info().rss > 0.9 * len(loras.data)


@pytest.mark.gpu
def test_loading_captures_nothing_and_steps_stay_in_graphs(tiny, oracle, adapters, monkeypatch):
    def check(name):
        [output] = model.generate([PROMPT], greedy(5, logprobs=0), adapter=name)
        logits = oracle_logits(adapters[name][1] if name else oracle, PROMPT + output.token_ids)
        expected = logits[-6:-1].log_softmax(-1)[range(5), output.token_ids].tolist()
        assert [entry.logprob for entry in output.logprobs] == pytest.approx(expected, abs=3e-2)

    with load_in_process(tiny, dtype="float16", stages=1, max_batch=8) as model:
        with monkeypatch.context() as patch:
            patch.setattr(PagedContext, "attend", None)  # Capturing and eager steps need it.
            for name in ("small", "full"):
                model.load_adapter(name, adapters[name][0])
            check("small")
            model.unload_adapter("small")
            check("full")
            check(None)
        for name in ("deep", "head"):
            model.load_adapter(name, adapters[name][0])
        monkeypatch.setattr(PagedContext, "attend", None)
        for name in ("deep", "head", "full"):
            check(name)


def test_overwriting_gives_what_loading_gives(stage):
    (model, config), others = stage, {QUERY: 1, EXPERT: 2}
    ranks = {QUERY: 3, QUERY.replace("q_", "v_"): 2, EXPERT.replace("down", "gate_up"): 2, HEAD: 1}
    config, loras = (
        replace(config, adapters=AdapterRoom(2, 2**17, 0)),
        random_loras(config.spec, ranks),
    )
    loaded, overwritten = LoraSlots(model, config, DEVICE), LoraSlots(model, config, DEVICE)
    first = packed(config, others)
    for slots in (loaded, overwritten):
        slots._bytes.zero_()
        slots.set(1, first)
    loaded.set(2, pack(config, loras))
    overwritten.set(2, packed(config, ranks))
    assert not overwritten._bytes.equal(loaded._bytes)
    on_device = ((name, Lora(*(x.to(DEVICE) for x in lora))) for name, lora in loras.items())
    overwritten.overwrite(2, on_device)
    assert overwritten._bytes.equal(loaded._bytes)
