"""The memory model against what CPU stages really allocate. tests/stage does so on a GPU."""

import gc

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.profiler import ProfilerActivity, profile

from raysharded import InputError
from raysharded.checkpoint import loader
from raysharded.checkpoint.formats import ggml
from raysharded.checkpoint.formats.base import Matrix
from raysharded.checkpoint.locate import Source
from raysharded.checkpoint.quantize import REST, Quantization, Rounded
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.config import GIB, LoadOptions, TrainOptions
from raysharded.kernels.reference import matmul
from raysharded.launch import Launcher
from raysharded.planning.planner import make_plan
from raysharded.planning.training import plan_training
from raysharded.planning.training_memory import Needs
from raysharded.stage import train_commands
from raysharded.stage.device import describe_cpu
from raysharded.stage.model_runner import ModelRunner
from raysharded.training.lora import choose_targets
from tests import support
from tests.checkpoint.packers import Packing, pack_folder
from tests.steps import run_step, step_of

SHAPE = {"hidden_size": 128, "max_position_embeddings": 16384}


def traced(action):
    """The result, the bytes that PyTorch still holds afterwards, and the most that it held."""
    gc.disable()  # A collection would count what earlier tests left as freed by this action.
    try:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            result = action()
    finally:
        gc.enable()
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = np.cumsum([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())])
    return result, held[-1], held.max()


def check_stages(folder, slack=1024, stages=2, steps=True, **options):
    """Returns the planned bytes of all weights."""
    launcher = Launcher(LoadOptions(model=folder, max_batch=20, step_tokens=160, **options))
    launcher.preflight()
    checkpoint, cpus = launcher.checkpoint, [describe_cpu(1)] * stages
    plan = make_plan(checkpoint.spec, checkpoint.storage, launcher.options, cpus)

    for planned in plan.stages:
        stage = ModelRunner(planned.config, torch.device("cpu"))
        _, held, peak = traced(lambda s=stage: list(s.load(checkpoint.files)))
        kept = planned.weight_bytes + planned.table_bytes
        assert 0 <= held - kept - planned.kv_bytes < slack
        assert peak <= kept + max(planned.kv_bytes, planned.workspace_bytes) + slack
        if not steps:
            continue

        peaks = [
            traced(lambda s=stage, spans=spans: run_step(s, step_of(spans)))[2]
            for spans in ([(2000, 160)], [(16000, 160)], [(500, 1)] * 19 + [(0, 141)])
        ]
        assert max(peaks) <= planned.workspace_bytes
        assert peaks[1] < 1.02 * peaks[0]
    return sum(planned.weight_bytes for planned in plan.stages)


@pytest.mark.parametrize("method", ["none", "int4", "int8", "nf4"])
@pytest.mark.parametrize("vocabulary", [300, 32000])
def test_stages_stay_within_their_plan(tmp_path, method, vocabulary):
    if method == "nf4":
        pytest.importorskip("bitsandbytes")
        Quantization(method, 0).unpacked(torch.ones(1, 64))  # Its first use caches some tables.
    shape = {"vocab_size": vocabulary, "tie_word_embeddings": True, "mlp_bias": True}
    check_stages(
        support.save_llama(tmp_path, intermediate_size=352, **SHAPE, **shape), quantize=method
    )


@pytest.mark.parametrize("packing", [None, Packing("gptq", group=32, order="own")], ids=range(2))
def test_budgets_reach_every_size_of_cache_and_stages_keep_to_them(tmp_path, packing):
    shape = {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 64}
    folder = support.save_llama(tmp_path, num_hidden_layers=4, **SHAPE, **shape)
    if packing:
        pack_folder(folder, packing)
    fixed = {"max_batch": 1, "step_tokens": 160, "max_context": 512, "max_adapters": 0}
    launcher = Launcher(LoadOptions(model=folder, quantize=None if packing else "none", **fixed))
    launcher.preflight()
    checkpoint = launcher.checkpoint

    def planned(budget, cpu_memory=1):
        changes = {"gpu_memory": (budget / GIB,), "cpu_memory": (cpu_memory,)}
        options = launcher.options.model_copy(update=changes)
        [stage] = make_plan(checkpoint.spec, checkpoint.storage, options, [describe_cpu(1)]).stages
        return stage

    resident = planned(GIB)
    least = resident.peak_bytes - resident.kv_bytes + resident.pool_costs.full * 512 // 16
    barely = planned(least - 1).placement
    size = barely.slot_bytes
    largest = planned(least - barely.embedding_bytes - size)
    slots = largest.config.offload.slots
    assert slots >= 30
    full = largest.budget_bytes + (32 - slots) * size
    by_slots = {n: planned(full - (32 - n) * size) for n in (8, 9, 16, slots)}
    assert [stage.config.offload.slots for stage in by_slots.values()] == [*by_slots]
    with pytest.raises(InputError, match="does not fit"):
        planned(full - 32 * size)
    frugal = planned(largest.budget_bytes, cpu_memory=0.9 * largest.host_bytes / GIB)
    assert frugal.config.offload.layers.start > 0

    for own in (by_slots[8], frugal):
        stage = ModelRunner(own.config, torch.device("cpu"))
        _, held, _ = traced(lambda s=stage: list(s.load(checkpoint.files)))
        kept = own.weight_bytes + own.cache_bytes + own.table_bytes + own.kv_bytes
        assert 0 <= held - kept < 1024
        # Host memory is mapped, and so is not among what PyTorch allocates.
        places = stage.offloaded.places.values()
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in places}
        assert sum(storages.values()) == own.host_bytes
        *_, peak = traced(lambda s=stage: run_step(s, step_of([(300, 160)])))
        assert peak <= own.workspace_bytes


def test_so_does_an_int8_cache(tmp_path):
    check_stages(support.save_llama(tmp_path, **SHAPE), quantize="none", kv_dtype="int8")


@pytest.mark.parametrize(
    ("family", "packing"),
    [
        ({}, Packing("gptq", bits=3, group=32, order="own")),
        ({}, Packing("early")),
        ({"model_type": "falcon", "bias": True}, Packing("int8")),
        ({"model_type": "mixtral", "num_local_experts": 4}, Packing("gptq", group=32, order="own")),
        (
            {"model_type": "qwen3_moe", "num_experts": 16, "moe_intermediate_size": 64},
            Packing("awq", group=32),
        ),
    ],
    ids=range(5),
)
def test_so_do_other_families_and_formats(tmp_path, family, packing):
    pack_folder(support.save_llama(tmp_path, num_hidden_layers=2, **SHAPE, **family), packing)
    check_stages(tmp_path)


@pytest.mark.parametrize(
    ("family", "packing", "options"),
    [
        ({"vocab_size": 32000}, Packing("gptq", group=32), {}),
        (
            {"intermediate_size": 1024},
            Packing("gptq", group=32, order="own"),
            {"dtype": "bfloat16"},
        ),
        ({"model_type": "falcon"}, Packing("int8"), {}),
        ({"model_type": "qwen3", "head_dim": 128}, Packing("awq", group=32), {}),
        ({"model_type": "mixtral", "sliding_window": 100}, Packing("early"), {}),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_training_stays_within_its_plan(tmp_path, family, packing, options, dropout):
    pack_folder(support.save_llama(tmp_path, num_hidden_layers=4, **SHAPE, **family), packing)
    launcher = Launcher(LoadOptions(model=tmp_path, **options))
    launcher.preflight()
    checkpoint, tokens = launcher.checkpoint, np.arange(600, dtype=np.int32) % 200
    targets = choose_targets(checkpoint.spec, TrainOptions())
    given = (checkpoint.spec, checkpoint.storage, launcher.options, [describe_cpu(1)] * 2)
    plan = plan_training(*given, Needs(targets, bool(dropout), 600, 600))
    batch = train_commands.MicroBatch(tokens, tokens, [600], tokens | 1 if dropout else None)
    carried = np.zeros((600, 128 * plan.dtype.itemsize), np.uint8)
    forward, backward = (lambda i: train_commands.Forward(i, batch, 1.0)), train_commands.Backward
    passes = [[forward(0), forward(1), backward(0), forward(2), backward(1)], [forward(0)] * 2]

    for planned, own in zip(plan.stages, passes, strict=True):
        stage = ModelRunner(planned.config, torch.device("cpu"))
        list(stage.load(checkpoint.files))
        work = [train_commands.Work(each, 1e9) for each in own]
        run = [
            train_commands.Begin(targets, dropout, room=planned.pass_room),
            *work,
            train_commands.Optimize(1, 0, 0, 1),
            train_commands.End(),
        ]
        _, left, peak = traced(lambda s=stage, run=run: [s.train(o, carried)[0] for o in run])
        scratch = matmul.scratch_bytes(plan.footprint.largest_packed, "cpu")
        assert 0.4 * planned.training_bytes < peak <= planned.training_bytes + scratch
        assert left < 2**13


@pytest.mark.parametrize("kind", [*ggml.ENCODINGS, "rest"])
def test_loading_stays_within_its_scratch(tmp_path, kind):
    """Also where each piece is dequantized, as a table is for transformers' layers."""
    outputs, inputs = 128, 512
    if kind == "rest":
        stored, tensors = Rounded.by(REST, inputs), {"x.weight": torch.ones(outputs, inputs)}
    else:
        block, size = ggml.BLOCKS[kind]
        stored = ggml.Ggml(ggml.ENCODINGS[kind], kind=kind)
        tensors = {f"x.ggml_{kind}": torch.ones(outputs, inputs // block * size).byte()}
    save_file(tensors, tmp_path / "x.safetensors")
    matrix = Matrix(
        TensorFiles.open(Source("x", tmp_path), ["x.safetensors"]), "x", outputs, inputs
    )
    pieces = loader.read_packed(matrix, stored, torch.device("cpu"))
    *_, peak = traced(lambda: [packed.dequantize().isfinite() for _, packed in pieces])
    # While a piece is made, the one before it is still held.
    assert peak + 2 * outputs * inputs <= loader.scratch_bytes(outputs * inputs)
