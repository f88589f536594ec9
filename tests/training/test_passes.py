"""However a stage holds a pass, it gives the losses and gradients of recomputing every layer."""

import gc
import re
import weakref
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from raysharded import InputError
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import GIB, LoadOptions, TrainOptions
from raysharded.planning.planner import make_plan
from raysharded.planning.training import plan_training
from raysharded.planning.training_memory import Needs
from raysharded.planning.training_room import make_room
from raysharded.stage import trainer
from raysharded.stage.device import DeviceInfo, Host
from raysharded.stage.model_runner import ModelRunner
from raysharded.stage.train_commands import Begin, Forward, MicroBatch, Work
from raysharded.training.lora import choose_targets
from tests.models.families import FAMILIES
from tests.support import load_in_process, save_llama
from tests.training.reference import random_rows, read_log

SHAPES = Path(__file__).parents[2] / "configs/shapes"
RECOMPUTED = {"kept_rows": 0, "host_tokens": 0, "graph_tokens": 0, "graph_kept_rows": 0}


def figures(model, output, rows, room, **run):
    """Losses, validation losses and gradient norms, with those changes to every stage's room."""
    train = ModelRunner.train

    def with_room(stage, command, carried):
        if isinstance(command, Begin):
            command = replace(command, room=command.room._replace(**RECOMPUTED | room))
        return train(stage, command, carried)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelRunner, "train", with_room)
        result = model.finetune(rows, output, overwrite=True, val_set_size=2, **{"lr": 3e-3} | run)
    norms = [entry["grad_norm"] for entry in read_log(output)]
    return [*result.losses, *result.val_losses.values(), *norms]


@pytest.mark.parametrize("family", ["qwen3", "falcon 7b", "mixtral"])
def test_keeping_slicing_padding_and_waiting_on_the_host_change_nothing(
    tmp_path, monkeypatch, family
):
    folder = save_llama(tmp_path / "model", num_hidden_layers=4, **FAMILIES[family])
    run = {"steps": 3, "batch_size": 4, "micro_batch_size": 1, "lora_dropout": 0.1}
    eagerly = SimpleNamespace(find=lambda *_: None)
    monkeypatch.setattr(trainer, "PassGraphs", lambda *_: eagerly)
    with load_in_process(folder, stages=2) as model:
        given = (model, tmp_path / "out", random_rows(6))
        expected = figures(*given, {}, **run)
        for room in ({"kept_rows": 40}, {"host_tokens": 40}, {"graph_tokens": 64}):
            assert figures(*given, room, **run) == pytest.approx(expected, 1e-4), room
        for module in ("autograd", "training_context"):
            monkeypatch.setattr(f"raysharded.layers.{module}.SLICED_ROWS", 9)
        assert figures(*given, {"kept_rows": 30}, **run) == pytest.approx(expected, 1e-4)


def test_a_run_that_ends_within_a_pass_frees_its_memory_at_once(tiny):
    """The KV pool then takes that memory back."""
    with load_in_process(tiny) as model:
        [stage], ids = model._runtime.executor.stages, np.arange(9)
        stage.train(Begin(choose_targets(stage.config.spec, TrainOptions()), 0), None)
        progress, _ = stage.train(Work(Forward(0, MicroBatch(ids, ids, [9], None), 1), 0), None)
        gradients = weakref.ref(stage._trainer._adapter._gradients)
        gc.disable()
        try:
            stage.reset()
            assert not progress.finished and gradients() is None
        finally:
            gc.enable()


def test_host_memory_that_cannot_be_had_is_explained(tiny, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("CUDA answered no")

    monkeypatch.setattr(trainer, "host_memory", refuse)
    with load_in_process(tiny) as model:
        for available, cause in ((1024, r"only 1\.0 KiB"), (GIB, "CUDA answered no.*ulimit")):
            monkeypatch.setattr(trainer, "available_host_memory", lambda size=available: size)
            with pytest.raises(InputError, match=f"layers' inputs.*{cause}.*--cutoff-len"):
                figures(model, tmp_path, random_rows(4), {"host_tokens": 200})
        assert figures(model, tmp_path, random_rows(4), {}, steps=1)


@pytest.mark.gpu
@pytest.mark.parametrize(("stages", "dropout"), [(1, 0), (3, 0.1)])
def test_captured_passes_follow_eager_ones(tmp_path, monkeypatch, stages, dropout):
    shape = {"hidden_size": 256, "initializer_range": 0.05, "max_position_embeddings": 512}
    folder = save_llama(tmp_path / "model", num_hidden_layers=6, **shape)
    with load_in_process(folder, stages=stages, dtype="float16", quantize="int4") as model:
        check_captured(model, tmp_path / "out", monkeypatch, lora_dropout=dropout)


def check_captured(model, output, monkeypatch, **run):
    run |= {"steps": 10, "batch_size": 6, "micro_batch_size": 2, "eval_steps": 2}
    given, replays, replay = (
        (model, output, random_rows(20, longest=120)),
        [],
        torch.cuda.CUDAGraph.replay,
    )
    expected = figures(*given, {}, **run)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda own: replays.append(replay(own)))
    for room in ({"graph_tokens": 256}, {"graph_tokens": 256, "graph_kept_rows": 256}):
        replays.clear()
        assert figures(*given, room, **run) == pytest.approx(expected, 2e-2), room
        assert len(replays) > 60
    assert figures(*given, {"host_tokens": 256}, **run) == pytest.approx(expected, 2e-2)


def planned(shape, budgets, longest, examples=1, host=None, planner=plan_training, **options):
    options = LoadOptions(model=SHAPES / shape, random_weights=True, gpu_memory=budgets, **options)
    checkpoint, host = Checkpoint(options, "nf4"), host and Host("node", host * GIB, host * GIB)
    devices = [
        DeviceInfo("cuda", "GPU", str(i), 2**40, 3e12, host=host) for i in range(len(budgets))
    ]
    needs = Needs(
        choose_targets(checkpoint.spec, TrainOptions()), False, longest, longest * examples
    )
    given = (checkpoint.spec, checkpoint.storage, options, devices)
    plan = make_room(make_plan(*given), needs) if planner is make_plan else planner(*given, needs)
    assert all(stage.peak_bytes <= stage.budget_bytes for stage in plan.stages)
    assert make_room(plan, needs).stages == plan.stages or planner is make_plan
    return plan


def test_spare_memory_goes_to_graphs_and_kept_activations():
    [short] = planned("llama-3-8b", [24], 256).stages
    assert short.pass_room == (1, 0, 0, 256, 256 * 32)
    [eager] = planned("llama-3-8b", [24], 256, cuda_graphs=False).stages
    assert eager.pass_room == (1, 256 * 32, 0, 0, 0)
    plans = [planned("llama-3-8b", [budget], 2048, 4) for budget in (9.2, 16, 78)]
    rooms = [(plan.stages[0].pass_room, plan.training_tokens) for plan in plans]
    kept = [max(room.kept_rows, room.graph_kept_rows) // tokens for room, tokens in rooms]
    assert kept[0] < kept[1] < kept[2] == 32
    assert planned("llama-3-8b", [24], 256, planner=make_plan).stages[0].pass_room.graph_tokens


def test_heads_that_train_an_example_at_a_time_are_not_captured():
    heads = {"head_dim": 1024, "num_attention_heads": 4, "num_key_value_heads": 1}
    assert not planned("llama-3-8b", [24], 256, hf_overrides=heads).stages[0].pass_room.graph_tokens
    assert planned("glm-4.7-flash", [40], 256).stages[0].pass_room.graph_tokens


def test_long_examples_wait_in_host_memory_if_it_has_room():
    assert not planned("llama-3-8b", [16, 16], 8000, host=64).stages[0].host_bytes
    plan = planned("llama-3-8b", [6.5, 6.5], 8000, host=64)
    assert [stage.pass_room.host_tokens for stage in plan.stages] == [8000, 8000]
    assert [stage.host_bytes for stage in plan.stages] == [
        in_flight * len(stage.config.layers) * 8000 * 4096 * 2
        for in_flight, stage in zip((2, 1), plan.stages, strict=True)
    ]
    for lacking in ({"host": 1}, {"host": 64, "cpu_memory": [0]}):
        with pytest.raises(InputError, match="does not fit") as refusal:
            planned("llama-3-8b", [6.5, 6.5], 8000, **lacking)
        shorter = int(re.search(r"--cutoff-len (\d+)", str(refusal.value))[1])
        assert planned("llama-3-8b", [6.5, 6.5], shorter, **lacking)
