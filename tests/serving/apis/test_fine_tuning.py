"""Fine-tuning jobs, through the `openai` client and `finetune --server`."""

import json

import pytest

from raysharded.cli import main
from raysharded.serving.backend import jobs
from tests import support
from tests.serving import servers
from tests.training.reference import assert_same_adapter, random_rows, with_adapter, write_rows

ROWS = random_rows(6)
JOBS = "/v1/fine_tuning/jobs"


@pytest.fixture(scope="module")
def trainer(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("jobs")
    with servers.in_process(tiny, adapter_root=root, max_adapters=8) as client:
        client.root = root
        yield client


def wait_for(client, job, *statuses):
    def reached():
        now = client.openai.fine_tuning.jobs.retrieve(job)
        return now.status in statuses and now

    return support.wait_until(reached)


def test_a_job_ends_in_a_served_adapter(trainer, tiny, tmp_path):
    made = trainer.openai.fine_tuning.jobs.create(
        model="tiny",
        training_file="inline",
        suffix="first",
        seed=3,
        hyperparameters={"n_epochs": 2, "batch_size": 4, "learning_rate_multiplier": 50},
        extra_body={"examples": ROWS, "lora_r": 4},
    )
    job = wait_for(trainer, made.id, "succeeded", "failed")
    assert (job.fine_tuned_model, job.trained_tokens) == (
        "first",
        2 * sum(len(r["input_ids"]) for r in ROWS),
    )
    expected = trainer.model.finetune(
        ROWS, tmp_path, epochs=2, batch_size=4, lr=1e-2, lora_r=4, seed=3
    )
    assert job.losses == pytest.approx(expected.losses)
    assert trainer.call(f"{JOBS}/{job.id}?after=3").json["losses"] == job.losses[3:]
    assert job.id in [each.id for each in trainer.openai.fine_tuning.jobs.list()]

    body = {
        "model": "first",
        "prompt": [5, 6],
        "max_tokens": 8,
        "temperature": 0,
        "ignore_eos": True,
    }
    tokens = support.oracle_greedy(with_adapter(tiny, trainer.root / "first"), [5, 6], 8)
    [answer] = trainer.model.generate([[5, 6]], support.greedy(8), adapter="first")
    assert (answer.token_ids, answer.text) == (
        tokens,
        trainer.call("/v1/completions", body).json["choices"][0]["text"],
    )

    further = trainer.call(JOBS, {"model": "first", "examples": ROWS, "steps": 1, "lr": 0}).json
    assert wait_for(trainer, further["id"], "succeeded", "failed").fine_tuned_model == further["id"]
    assert_same_adapter(trainer.root / further["id"], tmp_path)


def test_jobs_queue_and_a_cancelled_one_resumes(trainer, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_UNFINISHED_JOBS", 2)
    long, waiting = (
        trainer.call(JOBS, {"examples": ROWS, "name": name, "steps": 10**6}).json["id"]
        for name in "ab"
    )
    assert trainer.call(JOBS, {"examples": ROWS}).status == 429
    support.wait_until(lambda: trainer.call(f"{JOBS}/{long}").json["step"])
    assert trainer.call(f"{JOBS}/{waiting}").json["status"] == "queued"
    assert trainer.call("/v1/completions", {"prompt": "a"}).status == 200
    assert trainer.call(f"{JOBS}/{long}/files/adapter_config.json").status == 404
    never, stopped = (trainer.openai.fine_tuning.jobs.cancel(job) for job in (waiting, long))
    assert (never.status, never.step, stopped.status) == ("cancelled", 0, "cancelled")
    assert not (trainer.root / "b").exists()

    again = trainer.call(
        JOBS, {"examples": ROWS, "name": "a", "resume": True, "steps": stopped.step + 1}
    ).json
    assert again["resumed_step"] == stopped.step
    assert len(wait_for(trainer, again["id"], "succeeded").losses) == stopped.step + 1


def test_a_job_that_diverges_says_so(trainer):
    job = trainer.call(JOBS, {"examples": ROWS, "steps": 9, "lr": 1e30}).json
    assert "not finite" in wait_for(trainer, job["id"], "failed", "succeeded").error.message


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"examples": None, "training_file": "file-1"}, 400, "stores no files"),
        ({"examples": [*ROWS, {"prompt": "a"}]}, 400, "examples, row 7: the row has no completion"),
        ({"examples": [{"input_ids": [1, 10**20]}]}, 400, "outside the model's vocabulary"),
        ({"name": "../escape"}, 400, "name: "),
        ({"name": ".."}, 400, "name: "),
        ({"name": "𠀀" * 64}, 400, "name: "),
        ({"warmup_steps": 10**400}, 400, "warmup_steps: "),
        ({"name": "x\n"}, 400, "name: "),
        ({"name": "tiny"}, 400, "base model's name"),
        ({"name": "link", "overwrite": True}, 400, "is a link"),
        ({"output": "/tmp/elsewhere"}, 400, "'output' is not a known setting"),
        ({"lora_r": 1024}, 400, "--max-lora-rank"),
        ({"steps": True}, 400, "steps: takes a value"),
        ({"model": "other"}, 404, "not served here"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals_leave_nothing(trainer, tmp_path, changes, status, message):
    (link := trainer.root / "link").unlink(missing_ok=True)
    link.symlink_to(tmp_path)
    before = set(trainer.root.iterdir())
    answer = trainer.call(JOBS, {"examples": ROWS} | changes)
    assert (answer.status, message in answer.json["error"]["message"]) == (status, True), (
        answer.text
    )
    assert set(trainer.root.iterdir()) == before


def test_jobs_need_a_root_and_the_key(trainer, tiny):
    assert trainer.call(JOBS, {"examples": ROWS}, authorization="").status == 401
    assert (
        trainer.call(f"{JOBS}/ftjob-1").status == trainer.call(f"{JOBS}/1/cancel", {}).status == 404
    )
    with servers.in_process(tiny) as locked:
        assert locked.call(JOBS, {"examples": ROWS}).status == 403


def test_the_command_drives_a_job_and_fetches_its_adapter(trainer, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    data = write_rows(tmp_path / "data.jsonl", ROWS)
    line = f"finetune --server {trainer.url}/v1 --dataset {data} --steps 3 --json".split()
    line += ["--output", str(tmp_path / "remote")]
    assert main(line) == 2
    assert "API key is missing" in capsys.readouterr().err
    monkeypatch.setenv("RAYSHARDED_API_KEY", servers.KEY)
    assert main(line) == 0
    out, err = capsys.readouterr()
    assert (
        json.loads(out)["losses"]
        == trainer.model.finetune(ROWS, tmp_path / "local", steps=3).losses
    )
    assert "Step 3 of 3" in err
    assert "remote" in trainer.model.adapters
    assert_same_adapter(tmp_path / "remote", tmp_path / "local", tolerance=0)
    assert main(line) == 2
    assert main([*line, "--resume", "--name", "unknown"]) == 2
    assert main([*line, "--resume", "--output", str(tmp_path / "local")]) == 2
    trainer.model.unload_adapter("remote")
    assert main([*line, "--resume", "--steps", "4"]) == 0
    assert_same_adapter(tmp_path / "remote", trainer.root / "remote/checkpoint-4", tolerance=0)
    assert main([*line, "--overwrite", "--steps", "1", "--output", str(tmp_path / "local")]) == 0
    assert len(list((tmp_path / "local").iterdir())) == 3
    assert main([*line, "--overwrite", "--server", f"127.0.0.1:{support.free_port()}"]) == 1
    assert "No answer from" in capsys.readouterr().err
