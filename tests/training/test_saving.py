"""Checkpoints, resuming, and what a failure leaves behind."""

import asyncio
import errno
import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from raysharded import InputError, RayShardedError, folders
from raysharded.training import journal, snapshots
from raysharded.training import output as output_module
from raysharded.training.output import Output
from tests.support import edit_json, load_in_process, save_adapter, wait_until
from tests.training.reference import assert_same_adapter, random_rows, read_log

ROWS = random_rows(11)
RUN = {
    "steps": 6,
    "batch_size": 3,
    "lr": 1e-2,
    "lora_dropout": 0.2,
    "warmup_steps": 2,
    "val_set_size": 1,
}
RUN |= {"save_steps": 1, "save_total_limit": 2, "target_modules": ["v_proj", "down_proj"]}


@pytest.fixture(scope="module")
def model(tiny):
    with load_in_process(tiny, stages=2) as model:
        yield model


@pytest.fixture(scope="module")
def unbroken(model, tmp_path_factory):
    return model.finetune(ROWS, tmp_path_factory.mktemp("unbroken"), **RUN)


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_what_a_run_leaves(unbroken):
    folder = Path(unbroken.output)
    assert names(folder) == [
        *("adapter_config.json", "adapter_model.safetensors", "checkpoint-5", "checkpoint-6"),
        *("log.jsonl", "raysharded.json"),
    ]
    assert len({path.stat().st_mode for path in contents(folder)}) == 1
    log = read_log(folder)
    assert [entry["loss"] for entry in log] == unbroken.losses
    assert [entry["lr"] for entry in log] == pytest.approx([0, 5e-3, 1e-2, 7.5e-3, 5e-3, 2.5e-3])


@pytest.mark.parametrize("stages", [2, 3])
def test_an_interrupt_saves_and_resuming_changes_nothing(tiny, model, unbroken, tmp_path, stages):
    """Field case 21. The settings need not be given again."""

    def interrupt(entry):
        if entry["step"] == 3:
            os.kill(os.getpid(), signal.SIGINT)
            assert model._runtime.tunings[0]._stop.wait(10)

    with pytest.raises(KeyboardInterrupt):
        model.finetune(
            ROWS, tmp_path, on_step=interrupt, **RUN | {"save_steps": 0, "eval_steps": 1}
        )
    assert names(tmp_path) == [".unfinished", "checkpoint-3", "log.jsonl"]
    with load_in_process(tiny, stages=stages) as other:
        resumed = other.finetune(ROWS, tmp_path, resume=True)
    assert resumed.losses == pytest.approx(unbroken.losses, abs=0 if stages == 2 else 1e-5)
    assert resumed.val_losses == pytest.approx(unbroken.val_losses, abs=1e-5)
    assert_same_adapter(tmp_path, Path(unbroken.output))


def test_a_callbacks_error_and_closing_the_model_save_too(tiny, unbroken, tmp_path):
    with load_in_process(tiny, stages=2) as model, ThreadPoolExecutor() as threads:
        with pytest.raises(ZeroDivisionError):
            model.finetune(
                ROWS, tmp_path, on_step=lambda e: 1 / (2 - e["step"]), **RUN | {"save_steps": 0}
            )
        assert "checkpoint-2" in names(tmp_path)
        steps = []
        run = threads.submit(
            model.finetune, ROWS, tmp_path, resume=True, steps=10**6, on_step=steps.append
        )
        wait_until(lambda: steps)
        model.close()
        with pytest.raises(RayShardedError, match="closed"):
            run.result()
    assert f"checkpoint-{steps[-1]['step']}" in names(tmp_path)


def test_a_resumed_run_keeps_its_first_day_and_its_adapters_shape(model, tiny, tmp_path, logged):
    save_adapter(tiny, tmp_path / "start")
    settings = {"adapter": tmp_path / "start", "lora_r": 9, "resume": True}
    model.finetune(ROWS, tmp_path / "out", steps=1, **settings)
    edit_json(tmp_path / "out/checkpoint-1/state.json", began="2020-01-02T03:04:05", model="other")
    model.finetune(ROWS, tmp_path / "out", steps=2, **settings)
    model.finetune(ROWS, tmp_path / "out", steps=3, resume=True, lora_r=4)
    state = json.loads((tmp_path / "out/checkpoint-3/state.json").read_text())
    assert (state["began"], state["settings"]["lora_r"]) == ("2020-01-02T03:04:05", 4)
    assert "was trained on other, not on" in logged.text


def test_cancelling_the_async_twin_saves_too(model, tmp_path):
    async def cancel():
        steps = []
        task = asyncio.create_task(
            model.afinetune(ROWS, tmp_path, steps=10**6, on_step=steps.append)
        )
        while not steps:
            await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return len(steps)

    taken = asyncio.run(cancel())
    result = asyncio.run(model.afinetune(ROWS, tmp_path, steps=taken + 1, resume=True))
    assert (len(result.losses), f"checkpoint-{taken}" in names(tmp_path)) == (taken + 1, True)


def test_a_run_resumes_from_its_folder_as_it_was_at_any_moment(model, tmp_path):
    """A kill leaves the folder as it is, so it is copied whenever the run has changed it."""
    run, source, states = (
        RUN | {"steps": 2, "save_total_limit": 1, "val_set_size": 0},
        tmp_path / "run",
        {},
    )
    watched = {each.__file__ for each in (output_module, snapshots, folders, shutil, journal)}

    def on_line(frame, *_):
        if frame.f_code.co_filename not in watched:
            return None
        state = tuple((path, path.stat().st_size) for path in sorted(source.rglob("*")))
        began = (source / ".unfinished").exists() and not (source / "checkpoint-1/old").exists()
        if (began or states) and state not in states:
            states[state] = shutil.copytree(source, tmp_path / f"killed-{len(states)}")
        return on_line

    model.finetune(ROWS, source, steps=1, lora_r=1)
    (source / "checkpoint-1/old").touch()  # Until that is gone, --resume means the earlier run.
    threading.settrace(on_line)
    try:
        expected = model.finetune(ROWS, source, overwrite=True, **run)
    finally:
        threading.settrace(None)
    assert len(states) > 25
    for folder in states.values():
        assert model.finetune(ROWS, folder, resume=True, **run).losses == expected.losses
        assert_same_adapter(folder, source, tolerance=0)
        assert [entry["step"] for entry in read_log(folder)] == [1, 2]
        assert ".partial" not in names(folder)


@pytest.mark.parametrize("writer", ["write_moment", "write_state", "write_json"])
def test_a_full_disk_leaves_the_last_checkpoint(model, unbroken, tmp_path, monkeypatch, writer):
    before = {}

    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill(entry):
        if entry["step"] == 2:
            before.update(contents(tmp_path / "checkpoint-2"))
            monkeypatch.setattr(snapshots, writer, full)

    with pytest.raises(RayShardedError, match=r"No space left.*checkpoint-2 is intact"):
        model.finetune(ROWS, tmp_path, on_step=fill, **RUN | {"save_total_limit": 1})
    monkeypatch.undo()
    assert (names(tmp_path), contents(tmp_path / "checkpoint-2")) == (
        [".unfinished", "checkpoint-2", "log.jsonl"],
        before,
    )
    assert model.finetune(ROWS, tmp_path, resume=True).losses == unbroken.losses


def test_a_loss_that_is_not_finite_stops_the_run_and_spoils_nothing(model, unbroken, tmp_path):
    shutil.copytree(unbroken.output, tmp_path, dirs_exist_ok=True)
    with pytest.raises(RayShardedError, match=r"not finite at step 8. Lower --lr.*checkpoint-6 is"):
        model.finetune(ROWS, tmp_path, resume=True, steps=12, lr=1e30, save_steps=5, eval_steps=5)
    assert_same_adapter(tmp_path, Path(unbroken.output), tolerance=0)
    assert len(model.finetune(ROWS, tmp_path, resume=True, steps=8).losses) == 8


def test_nothing_is_overwritten_unasked(model, unbroken, tmp_path):
    shutil.copytree(unbroken.output, tmp_path, dirs_exist_ok=True)
    before = contents(tmp_path)
    for settings, message in (
        ({}, "already exists.*--resume.*--overwrite"),
        ({"resume": True, "lora_r": 4}, "--lora-r 16"),
        ({"resume": True, "seed": 1}, "--seed 42"),
        ({"resume": True, "cutoff_len": 9}, "other examples"),
        ({"resume": True, "steps": 2}, "past the 2"),
        ({"overwrite": True, "adapter": tmp_path / "checkpoint-5"}, "would replace it"),
        ({"overwrite": True, "cutoff_len": 257}, "longer than the model's"),
    ):
        with pytest.raises(InputError, match=message):
            model.finetune(ROWS, tmp_path, **settings)
    for where, message in (
        ("log.jsonl", "is a file"),
        ("log.jsonl/a", "Cannot make"),
        ("checkpoint-5", "no checkpoint"),
    ):
        with pytest.raises(InputError, match=message):
            model.finetune(ROWS, tmp_path / where, resume=True)
    with Output(tmp_path, True, False), pytest.raises(InputError, match="Another run"):
        model.finetune(ROWS, tmp_path, overwrite=True)
    assert contents(tmp_path) == before

    (tmp_path / "notes.txt").touch()
    model.finetune(ROWS, tmp_path, overwrite=True, steps=1)
    assert [name for name in names(tmp_path) if name.startswith(("check", "notes"))] == [
        "checkpoint-1",
        "notes.txt",
    ]


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("state.json", {"version": 4}, "version 4; this release reads up to 3"),
        ("raysharded.json", {"version": 3}, "version 3; this release reads up to 2"),
        ("state.json", {"log": [{"step": 2, "loss": 1}]}, "damaged"),
        ("second_moment.safetensors", None, "damaged.*the one before"),
        ("adapter_model.safetensors", None, "damaged.*the one before"),
    ],
)
def test_a_checkpoint_that_cannot_be_read_is_named(
    model, unbroken, tmp_path, file, change, message
):
    shutil.copytree(unbroken.output, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "checkpoint-6" / file
    edit_json(path, **change) if change else os.truncate(path, 100)
    with pytest.raises(InputError, match=f"checkpoint-6/{file}.*{message}"):
        model.finetune(ROWS, tmp_path, resume=True)


def test_tensorboard_gets_the_losses(model, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    result = model.finetune(ROWS, tmp_path, steps=2, tensorboard=True, val_set_size=1)
    board = reader.EventAccumulator(str(tmp_path / "runs")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(result.losses)
    assert [event.step for event in board.Scalars("val_loss")] == [0, 2]


def test_what_format_version_1_stored_still_resumes(model, tmp_path, logged):
    """`version-1` is never written again: a later format must go on reading it."""
    shutil.copytree(Path(__file__).with_name("version-1"), tmp_path, dirs_exist_ok=True)
    rows = [{"input_ids": [5, 6, 7, 8]}, {"input_ids": [9, 8, 7]}]
    logged.set_level("INFO", "raysharded")
    result = model.finetune(rows, tmp_path, resume=True, steps=3, lr=0)
    assert "with other settings for steps, lr.\n" in logged.text
    stored = json.loads((tmp_path / "checkpoint-2/state.json").read_text())
    assert result.losses[:2] == [entry["loss"] for entry in stored["log"]]
    assert_same_adapter(tmp_path, tmp_path / "checkpoint-2", tolerance=0)
