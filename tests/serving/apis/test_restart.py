"""Jobs and their adapters are found again under the adapter root."""

import json
import shutil

import pytest

from tests import support
from tests.serving import servers
from tests.training.reference import random_rows

ROWS = random_rows(4)
JOBS, LOAD, UNLOAD = "/v1/fine_tuning/jobs", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
ASK = {"prompt": [5, 6], "max_tokens": 4, "temperature": 0, "logprobs": 0, "ignore_eos": True}


def serve(tiny, root, room=4):
    return servers.in_process(tiny, adapter_root=root, max_adapters=room, stages=1)


def create(server, name, **settings):
    body = {"examples": ROWS, "name": name, "steps": 2, "lr": 0.05} | settings
    return f"{JOBS}/{server.call(JOBS, body).json['id']}"


def ended(server, job):
    support.wait_until(lambda: server.call(job).json["finished_at"])
    return server.call(job).json


def ask(server, model):
    return server.call("/v1/completions", ASK | {"model": model})


def listed(server):
    return {model.id for model in server.openai.models.list()} - {"tiny"}


@pytest.fixture(scope="module")
def first_run(tiny, tmp_path_factory):
    """The root as a kill would leave it, while the job `cut` runs."""
    live, left = tmp_path_factory.mktemp("live"), tmp_path_factory.mktemp("left")
    with serve(tiny, live) as server:
        names = ("old", "new", "unloaded")
        jobs = {n: ended(server, create(server, n, seed=seed)) for seed, n in enumerate(names)}
        jobs["diverged"] = ended(server, create(server, "diverged", lr=1e30, steps=9))
        answers = {name: ask(server, name).json["choices"] for name in names}
        assert server.call(UNLOAD, {"lora_name": "unloaded"}).status == 200
        cut = create(server, "cut", steps=10**6, lr=1e-4)
        support.wait_until(lambda: server.call(cut).json["step"] >= 2)
        shutil.copytree(live, left, dirs_exist_ok=True)
        with serve(tiny, live) as beside:
            seen_beside = beside.call(cut).json
    return {"root": left, "jobs": jobs, "answers": answers, "cut": cut, "beside": seen_beside}


@pytest.fixture
def root(first_run, tmp_path):
    return shutil.copytree(first_run["root"], tmp_path / "moved")


def test_jobs_and_their_adapters_come_back(tiny, root, first_run):
    with serve(tiny, root) as server:
        for job in first_run["jobs"].values():
            assert server.call(f"{JOBS}/{job['id']}").json == job
            assert server.call(f"{JOBS}/{job['id']}/cancel", {}).json["status"] == job["status"]
        assert len(server.call(JOBS).json["data"]) == len(server.call(JOBS).json["data"]) == 5
        file = server.call(f"{JOBS}/{first_run['jobs']['old']['id']}/files/adapter_config.json")
        assert file.text == (root / "old/adapter_config.json").read_text()
        assert set(server.status()["adapters"]) == listed(server) == {"old", "new"}
        for name in ("old", "new"):
            assert ask(server, name).json["choices"] == first_run["answers"][name]
        assert ask(server, "unloaded").status == 404

        # As a client does that loads its adapters after each restart.
        assert server.call(LOAD, {"lora_name": "old", "lora_path": "new"}).status == 200
        assert ask(server, "old").json["choices"] == first_run["answers"]["new"]
        assert server.call(LOAD, {"lora_name": "unloaded", "lora_path": "unloaded"}).status == 200
    with serve(tiny, root) as server:
        assert listed(server) == {"new", "unloaded"}


def test_a_job_that_was_running_has_failed_and_can_be_resumed(tiny, root, first_run):
    assert first_run["beside"].get("status") == "running"
    with serve(tiny, root) as server:
        job = server.call(first_run["cut"]).json
        assert (job["status"], job["error"]["code"]) == ("failed", "interrupted")
        assert len(job["losses"]) >= 2 and "resume" in job["error"]["message"]
        assert ended(server, create(server, "cut", resume=True))["status"] == "succeeded"


def test_adapters_beyond_the_room_wait_for_it(tiny, root, first_run, logged):
    with serve(tiny, root, room=1) as server:
        assert server.status()["adapters"] == ["new"] and "'old'" in logged.text
        refused = ask(server, "old")
        assert refused.status == 400 and "--max-adapters" in refused.text
        assert server.call(UNLOAD, {"lora_name": "new"}).status == 200
        assert ask(server, "old").json["choices"] == first_run["answers"]["old"]


def test_without_records_an_adapter_is_loaded_when_it_is_asked_for(tiny, root, first_run):
    shutil.rmtree(root / ".raysharded", ignore_errors=True)
    (root / "link").symlink_to(root / "old")
    config = shutil.copytree(root / "old", root / "foreign") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "x"}))
    with serve(tiny, root) as server:
        assert (listed(server), server.status()["adapters"]) == ({"old", "new", "unloaded"}, [])
        assert ask(server, "old").json["choices"] == first_run["answers"]["old"]
        assert server.call(UNLOAD, {"lora_name": "unloaded"}).status == 200
        assert [ask(server, name).status for name in ("unloaded", "link", "foreign")] == [404] * 3
        assert server.call(JOBS).json["data"] == []


def test_damage_loses_only_what_is_damaged(tiny, root, first_run, logged):
    jobs = first_run["jobs"]
    records = {name: root / f".raysharded/jobs/{job['id']}.jsonl" for name, job in jobs.items()}
    for name, before, after in (
        ("old", '"name": "old"', '"name": "../old"'),
        ("unloaded", '"version": 2', '"version": 9'),
        ("diverged", '{"step"', "\0"),
    ):
        records[name].write_text(records[name].read_text().replace(before, after))
    with records["new"].open("a") as record:
        record.write('{"torn')
    (root / ".raysharded/adapters/new.json").write_text("{")
    (root / "old/adapter_model.safetensors").write_bytes(b"short")
    with serve(tiny, root) as server:
        statuses = {name: server.call(f"{JOBS}/{job['id']}").status for name, job in jobs.items()}
        assert statuses == {"old": 404, "new": 200, "unloaded": 404, "diverged": 404}
        assert len(server.call(JOBS).json["data"]) == 2
        assert ask(server, "new").json["choices"] == first_run["answers"]["new"]
        assert ask(server, "old").status == 400
    assert logged.text.count("is left out") == 3
