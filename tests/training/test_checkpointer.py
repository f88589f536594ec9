"""What passes between the stages and a run's files: the reference, large adapters, the disk."""

import json
import os
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from raysharded import InputError, RayShardedError
from raysharded.stage import train_commands
from raysharded.training import checkpointer, disk, snapshots
from raysharded.training.objectives import OBJECTIVES
from raysharded.training.objectives.supervised import Supervised
from raysharded.training.row_source import READERS
from tests import flaky, support
from tests.models.families import FAMILIES
from tests.support import load_in_process, save_adapter, save_llama
from tests.training.reference import (
    assert_same_adapter,
    batch_loss,
    random_rows,
    read_adapter,
    read_log,
    with_adapter,
)

ROWS = random_rows(2, longest=12)
RUN = {"lr": 1e-2, "warmup_steps": 0, "schedule": "constant"}


class WithReference(Supervised):
    """Logs the reference's loss on the same rows at each step."""

    uses_reference = True

    def __init__(self, options):
        self.options = options

    def batch(self, items, step, pipeline):
        batch = super().batch(items, step, pipeline)
        frozen = batch.figures(pipeline.schedule.run(batch.micro_batches, None, reference=True))
        return batch._replace(figures=lambda x: batch.figures(x) | {"reference": frozen["loss"]})


@pytest.fixture(autouse=True)
def _objective(monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "dpo", WithReference)
    monkeypatch.setitem(READERS, "dpo", READERS["sft"])


@pytest.fixture(scope="module")
def model(tiny):
    with load_in_process(tiny, stages=2) as model:
        yield model


@pytest.fixture
def start(tiny, tmp_path):
    save_adapter(tiny, tmp_path / "start")
    return tmp_path / "start"


def without_links(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)


@pytest.mark.parametrize("links", [True, False])
def test_the_reference_outlives_its_folder_lost_stages_and_a_resume(
    tiny, start, tmp_path, monkeypatch, links
):
    flaky.hurry(monkeypatch)
    if not links:
        without_links(monkeypatch)
    expected, output = batch_loss(with_adapter(tiny, start), ROWS).item(), tmp_path / "out"
    with flaky.load_flaky(tiny, stages=2) as model:
        (workers, engine), due = flaky.parts(model), [2, 4]

        def hazard(post, _, order):
            if isinstance(order, train_commands.Optimize) and due[:1] == [order.count]:
                shutil.rmtree(start, ignore_errors=True)
                return due.pop(0) and "dies"
            return None

        workers.hazard, saving = hazard, {"save_steps": 2, "save_total_limit": 1}
        model.finetune(ROWS, output, adapter=start, objective="dpo", steps=4, **saving, **RUN)
        losses = model.finetune(ROWS, output, resume=True, steps=5).losses
        with pytest.raises(InputError, match="--objective dpo, which a run cannot change"):
            model.finetune(ROWS, output, resume=True, objective="sft")
        assert engine.losses == 2
    assert [e["reference"] for e in read_log(output)] == pytest.approx([expected] * 5, abs=1e-4)
    assert losses[0] == pytest.approx(expected, abs=1e-4) and losses[-1] < expected - 0.1
    (output / "checkpoint-5/reference.safetensors").unlink()
    with pytest.raises(InputError, match=r"reference\.safetensors is damaged"):
        snapshots.read_state(output / "checkpoint-5")


def test_a_starting_adapter_that_changes_before_it_is_read_is_refused(
    model, tiny, start, tmp_path, monkeypatch
):
    restore = checkpointer.Checkpointer.restore

    def replace_first(*arguments):
        save_adapter(tiny, start, lora_alpha=1)
        return restore(*arguments)

    monkeypatch.setattr(checkpointer.Checkpointer, "restore", replace_first)
    with pytest.raises(InputError, match="has changed since the run was set up"):
        model.finetune(ROWS, tmp_path / "out", adapter=start)


@pytest.mark.parametrize("error", [InputError("No reward."), KeyError("answer")])
def test_a_failing_objective_saves_the_last_whole_step(model, tmp_path, monkeypatch, error):
    unbroken, batch = model.finetune(ROWS, tmp_path / "whole", steps=4, **RUN), Supervised.batch

    def fail(self, items, step, pipeline):
        if step == 2:
            raise error
        return batch(self, items, step, pipeline)

    with monkeypatch.context() as patch, pytest.raises(type(error), match="checkpoint-2 is intact"):
        patch.setattr(Supervised, "batch", fail)
        model.finetune(ROWS, tmp_path / "out", steps=4, **RUN)
    assert model.finetune(ROWS, tmp_path / "out", resume=True).losses == unbroken.losses


def test_a_run_that_fails_in_its_first_step_resumes_without_its_start(
    model, start, tmp_path, monkeypatch
):
    unbroken = model.finetune(ROWS, tmp_path / "whole", adapter=start, steps=2, **RUN)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Supervised, "batch", lambda *_: 1 / 0)
        model.finetune(ROWS, tmp_path / "out", adapter=start, steps=2, **RUN)
    shutil.rmtree(start)
    assert model.finetune(ROWS, tmp_path / "out", resume=True).losses == unbroken.losses
    assert [path.name for path in (tmp_path / "out").glob("checkpoint-*")] == ["checkpoint-2"]


def test_a_run_without_a_step_resumes_with_other_rows_and_batches(
    model, start, tmp_path, monkeypatch
):
    run, other = RUN | {"adapter": start, "steps": 1}, {"batch_size": 1, "seed": 1}
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Supervised, "batch", Mock(side_effect=MemoryError))
        model.finetune(ROWS[:1], tmp_path / "out", resume=True, **run)
    resumed = model.finetune(ROWS, tmp_path / "out", resume=True, **run, **other)
    assert resumed.losses == model.finetune(ROWS, tmp_path / "anew", **run, **other).losses


def test_an_adapter_that_diverged_is_not_saved(model, tmp_path):
    run = RUN | {"lr": 1e30, "weight_decay": 1e3, "save_steps": 1, "lora_alpha": 1e-60}
    with pytest.raises(RayShardedError, match=r"adapter is not finite at step 2.*checkpoint-1 is"):
        model.finetune(ROWS, tmp_path, steps=3, **run)


def test_an_adapter_on_experts_moves_in_small_calls_and_resumes(tmp_path, monkeypatch):
    folder = save_llama(tmp_path / "model", num_hidden_layers=3, **FAMILIES["qwen3_moe"])
    run, sizes = RUN | {"target_modules": "all", "lora_r": 2}, []
    flaky.hurry(monkeypatch)
    with flaky.load_flaky(folder, stages=2) as model:

        def measure(post, _, order):
            if isinstance(order, train_commands.Read | train_commands.Write):
                names = order.names if isinstance(order, train_commands.Read) else order.matrices
                sizes.append(len(names))

        flaky.parts(model)[0].hazard = measure
        unbroken = model.finetune(ROWS, tmp_path / "whole", steps=4, **run)
        assert (
            len(sizes) == 2 * 5
        )  # The first weights, a checkpoint and the adapter, on each stage.
        sizes.clear()
        monkeypatch.setattr(checkpointer, "_VALUES_AT_ONCE", 2000)
        model.finetune(ROWS, tmp_path / "out", steps=2, **run)
        resumed = model.finetune(ROWS, tmp_path / "out", resume=True, steps=4, name="new")
        assert (resumed.losses, max(sizes)) == (unbroken.losses, 4)
        assert_same_adapter(tmp_path / "out", tmp_path / "whole", tolerance=0)
        support.assert_matches(model, with_adapter(folder, tmp_path / "out"), adapter="new")
    trained = [m for key, m in read_adapter(tmp_path / "out").items() if ".experts." in key]
    assert len(trained) == 3 * 4 and all(matrix.any() for matrix in trained)


@pytest.mark.parametrize(
    ("settings", "links"),
    [
        ({"save_steps": 0}, True),
        ({"save_steps": 1, "save_total_limit": 2}, True),
        ({"save_steps": 2, "objective": "dpo"}, True),
        ({"save_steps": 1, "objective": "dpo", "save_total_limit": 1}, False),
        ({"save_steps": 1, "keep_best": True, "eval_steps": 1, "save_total_limit": 1}, True),
    ],
)
def test_the_disk_must_hold_the_most_that_a_run_has_at_once(
    model, start, tmp_path, monkeypatch, settings, links
):
    """That is measured on one run, and asked for by another that replaces it."""
    if not links:
        without_links(monkeypatch)
    output, held, run = tmp_path / "out", [], RUN | settings | {"adapter": start, "steps": 4}
    if "keep_best" in settings:  # The worst case: the best is neither the first nor the last.
        figures = iter([2, 1, 3, 3, 3] * 2)
        monkeypatch.setattr(Supervised, "validate", lambda *_: {"loss": next(figures)})
        run |= {"eval_dataset": ROWS}
    values = sum(matrix.nbytes for matrix in read_adapter(start).values())

    def on_disk():
        return len({path.stat().st_ino for path in output.rglob("*.safetensors")}) * values

    write_json = snapshots.write_json
    monkeypatch.setattr(
        snapshots, "write_json", lambda *x, **k: held.append(on_disk()) or write_json(*x, **k)
    )
    model.finetune(ROWS, output, **run)
    most = max(*held, on_disk())
    (output / "adapter_model.safetensors").unlink()
    replaced = disk._bytes_in(output.glob("checkpoint-*"))

    def have(room):
        usage = SimpleNamespace(total=10**9, free=room - replaced)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    have(most - 1)
    with pytest.raises(InputError, match=r"needs .* KiB in .*checkpoint\(s\) of .*--lora-r"):
        model.finetune(ROWS, output, overwrite=True, **run)
    assert json.loads((output / "checkpoint-4/state.json").read_text())["version"] == 3
    have(most)
    model.finetune(ROWS, output, overwrite=True, **run)
