"""A job's method, validation rows and events, through the `openai` client and the command."""

import json
import shutil
import time
from pathlib import Path

import openai
import pytest
from openai.types.fine_tuning import FineTuningJob, FineTuningJobEvent

from raysharded.cli import main
from tests import support
from tests.serving import servers
from tests.serving.apis.test_fine_tuning import JOBS, wait_for
from tests.training.reference import assert_same_adapter, random_rows, write_rows
from tests.training.test_dpo import HELD_OUT, ROWS

OLD_RECORD = next(Path(__file__).with_name("job-version-1").iterdir())


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("methods")
    shutil.copytree(OLD_RECORD.parent, root / ".raysharded/jobs")
    with servers.in_process(tiny, adapter_root=root, max_adapters=8, stages=1) as client:
        yield client


def checked(job):
    """The client builds its objects without validating them."""
    return FineTuningJob.model_validate(job.to_dict())


def test_a_dpo_job_with_validation_and_events(server, tmp_path):
    jobs, began = server.openai.fine_tuning.jobs, int(time.time())
    given = {"beta": 0.25, "n_epochs": 2, "batch_size": 6, "learning_rate_multiplier": 500}
    rows = [*ROWS, {"prompt": "a", "chosen": "b", "rejected": "b"}]
    made = jobs.create(
        model="tiny",
        training_file="pairs",
        validation_file="held-out",
        method={"type": "dpo", "dpo": {"hyperparameters": given}},
        extra_body={"examples": rows, "validation_examples": HELD_OUT},
    )
    job = checked(wait_for(server, made.id, "succeeded", "failed"))
    same = {"objective": "dpo", "beta": 0.25, "epochs": 2, "batch_size": 6, "lr": 5e-3}
    expected = server.model.finetune(ROWS, tmp_path, eval_dataset=HELD_OUT, **same)
    assert job.losses == pytest.approx(expected.losses)
    assert (job.method.type, job.method.dpo.hyperparameters.to_dict()) == ("dpo", given)
    assert (job.validation_file, job.estimated_finish, job.skipped) == ("held-out", None, 1)

    paged = jobs.list_events(job.id, limit=3)
    assert (len(paged.data), paged.has_more) == (3, True)
    events = [FineTuningJobEvent.model_validate(event.to_dict()) for event in paged]
    assert events == [*map(FineTuningJobEvent.model_validate, events_of(server, job.id))]
    end, *steps, skipped, created = events
    assert ("succeeded" in end.message, skipped.level, created.type) == (True, "warn", "message")
    assert [(step.type, step.data["train_loss"]) for step in reversed(steps)] == [
        ("metrics", loss) for loss in job.losses
    ]
    assert steps[0].data["valid_loss"] == pytest.approx(expected.val_losses[4])
    assert steps[0].data["val_reward_accuracy"] == expected.validations[4]["reward_accuracy"]
    assert all(began <= event.created_at <= job.finished_at for event in events)
    for query in ("after=ftevent-1", f"after={end.id}0", "limit=0", "limit=1001"):
        assert server.call(f"{JOBS}/{job.id}/events?{query}").status == 400


def events_of(server, identity):
    return server.call(f"{JOBS}/{identity}/events").json["data"]


def test_a_running_job_has_a_finish_and_resumes_with_its_method(server):
    jobs, body = server.openai.fine_tuning.jobs, {"examples": ROWS, "name": "long"}
    made = server.call(JOBS, body | {"method": {"type": "dpo"}, "steps": 10**6}).json
    estimate = support.wait_until(lambda: checked(jobs.retrieve(made["id"])).estimated_finish)
    assert estimate > made["created_at"] + 100
    stopped = jobs.cancel(made["id"])
    assert stopped.estimated_finish is None
    assert "cancelled" in events_of(server, stopped.id)[0]["message"]

    body |= {"resume": True, "steps": stopped.step + 1}
    other = server.call(JOBS, body | {"hyperparameters": {"learning_rate_multiplier": 2}})
    assert other.status == 400
    job = checked(wait_for(server, server.call(JOBS, body).json["id"], "succeeded", "failed"))
    assert (job.status, job.resumed_step) == ("succeeded", stopped.step)
    assert (job.method.dpo.hyperparameters.beta, job.settings["lr"]) == (0.1, 1e-5)


def test_the_supervised_method_wins_over_the_older_field(server):
    job = server.openai.fine_tuning.jobs.create(
        model="tiny",
        training_file="",
        hyperparameters={"batch_size": 1, "learning_rate_multiplier": 2},
        method={"type": "supervised", "supervised": {"hyperparameters": {"batch_size": 3}}},
        extra_body={"examples": random_rows(6)},
    )
    assert (job.steps, job.settings["lr"], checked(job).method.type) == (2, 4e-4, "supervised")
    wait_for(server, job.id, "succeeded")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": {"type": "reinforcement", "reinforcement": {"grader": {}}}}, "never runs"),
        ({"method": None, "objective": "grpo"}, "never runs"),
        ({"reward": "evil.py:reward"}, "'reward' is not a known setting"),
        ({"method": None}, "examples, row 1: .*--objective dpo"),
        ({"objective": "sft"}, "the method is dpo"),
        ({"method": {"type": "supervised", "dpo": {}}}, "its type is supervised"),
        ({"method": {"type": "dpo", "dpo": {"hyperparameters": {"beta": 0}}}}, "beta"),
        ({"method": {"type": "kto"}}, "type"),
        ({"validation_file": "file-1"}, "validation_examples.*stores no files"),
        ({"validation_examples": [{"prompt": "a"}]}, "validation_examples, row 1: "),
        ({"validation_examples": HELD_OUT, "val_set_size": 2}, "exclude each other"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_refusals(server, changes, message):
    body = {"examples": ROWS, "method": {"type": "dpo"}} | changes
    with pytest.raises(openai.BadRequestError, match=message):
        server.openai.fine_tuning.jobs.create(model="tiny", training_file="", extra_body=body)


def test_a_record_of_version_1_opens_whole(server):
    created, *steps, end = map(json.loads, OLD_RECORD.read_text().splitlines())
    job = checked(server.openai.fine_tuning.jobs.retrieve(OLD_RECORD.stem))
    assert job.to_dict().items() >= (created["job"] | end["end"]).items()
    assert (job.log, job.method.type) == ([step["step"] for step in steps], "supervised")
    assert len(events_of(server, job.id)) == len(steps) + 2


def test_the_command_sends_pairs_and_validation_rows(server, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setenv("RAYSHARDED_API_KEY", servers.KEY)
    data, held_out = write_rows(tmp_path / "a.jsonl", ROWS), write_rows(tmp_path / "b", HELD_OUT)
    line = f"finetune --server {server.url} --dataset {data} --eval-dataset {held_out} --steps 3"
    line = [*line.split(), "--json", "--output", str(tmp_path / "remote"), "--objective"]
    assert main([*line, "grpo"]) == main([*line, "dpo", "--reward", "a.py:b"]) == 2
    assert capsys.readouterr().err.count("never sent to a server") == 2
    assert main([*line, "dpo"]) == 0
    out, err = capsys.readouterr()
    run = {"objective": "dpo", "steps": 3, "eval_dataset": held_out}
    local = server.model.finetune(data, tmp_path / "local", **run)
    assert json.loads(out)["losses"] == local.losses
    assert json.loads(out)["val_losses"]["3"] == local.val_losses[3]
    assert "validation reward accuracy" in err
    assert_same_adapter(tmp_path / "remote", tmp_path / "local", tolerance=0)
