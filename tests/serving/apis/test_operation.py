"""The key, the queue, adapters that come and go, and what the server tells of itself."""

import json
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from raysharded.engine import core
from raysharded.stage.model_runner import ModelRunner
from tests import flaky, support
from tests.serving import servers

ASK = {"prompt": support.random_prompt(50), "max_tokens": 12, "temperature": 0, "logprobs": 0}
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture
def steps(monkeypatch):
    """Steps wait for this semaphore."""
    gate, forward = threading.Semaphore(0), ModelRunner.forward

    def gated(stage, batch):
        if stage.config.is_first:
            assert gate.acquire(timeout=60)
        return forward(stage, batch)

    monkeypatch.setattr(ModelRunner, "forward", gated)
    yield gate
    gate.release(1000)


def next_event(response):
    line, _ = response.readline(), response.readline()
    return json.loads(line.removeprefix(b"data: "))


def test_the_key_guards_everything_but_health(server):
    from raysharded.serving import routes

    paths = {route.path: route.methods for route in routes.build(server.service).routes}
    assert len(paths) > 10
    for path, methods in (paths | {"/absent": ["GET"]}).items():
        for wrong in ("", "Bearer", "Bearer sesam", "Bearer sesame1", "Basic sesame", "Bearer é"):
            response = server.call(path, {} if "POST" in methods else None, authorization=wrong)
            assert response.status == (200 if path == "/health" else 401), path
            assert "tiny" not in response.text
    assert server.call("/status", authorization="bearer  sesame").status == 200
    with pytest.raises(servers.openai.AuthenticationError):
        servers.Client(server.port, key="other").openai.models.list()


def test_unknown_routes_and_other_sites_are_refused(server):
    assert server.call("/v1/embeddings", {}).json["error"]["message"].startswith("There is no POST")
    wrong_method = server.call("/v1/completions")
    assert (wrong_method.status, wrong_method.headers["allow"]) == (405, "POST")
    assert server.call("/v1/completions", ASK, **{"sec-fetch-site": "cross-site"}).status == 403


def test_a_full_queue_refuses_at_once_and_cheap_routes_go_on(tiny, steps):
    with servers.in_process(tiny, max_queue=2) as server:
        held = []
        for _ in range(3):
            held.append(server.send("/v1/completions", ASK | {"stream": True}).getresponse())
            support.wait_until(lambda: server.status()["running"] == 1)
        refused = server.call("/v1/completions", ASK)
        assert (refused.status, refused.headers["retry-after"]) == (429, "1")
        assert server.status()["waiting"] == server.metrics()["waiting"] == 2
        assert server.call("/health").status == 200
        steps.release(1000)
        assert all(response.read().endswith(b"[DONE]\n\n") for response in held)
        assert server.call("/v1/completions", ASK).status == 200


def test_each_of_a_request_s_answers_takes_a_place(tiny, steps):
    with servers.in_process(tiny, max_queue=4, max_batch=1, stages=1) as server:
        assert "at most 5 answers" in server.call("/v1/completions", ASK | {"n": 6}).text
        held = server.send("/v1/completions", ASK | {"n": 3})
        support.wait_until(lambda: server.status()["running"] == 1)
        assert server.call("/v1/completions", ASK | {"n": 3}).status == 429
        steps.release(1000)
        assert held.getresponse().status == 200


def test_each_step_s_token_leaves_at_once(server, steps):
    body = ASK | {"stream": True, "max_tokens": 12, "ignore_eos": True}
    response = server.send("/v1/completions", body).getresponse()
    steps.release()  # A token is sent once the next step is launched, which here means run.
    for _ in range(5):
        steps.release()
        assert len(next_event(response)["choices"][0]["logprobs"]["tokens"]) == 1
    steps.release(1000)
    assert response.read().endswith(b"data: [DONE]\n\n")


def test_draining_waits_for_answers_and_refuses_new_ones(tiny, steps):
    with servers.in_process(tiny) as server:
        response = server.send("/v1/completions", ASK | {"stream": True}).getresponse()
        assert server.run(server.service.drain(0.1)) == 1
        assert [server.call(*a).status for a in (["/health"], ["/v1/completions", ASK])] == [
            503
        ] * 2
        assert server.status()["state"] == "draining"
        steps.release(1000)
        assert server.run(server.service.drain(60)) == 0
        assert b'"finish_reason": "length"' in response.read()


def test_a_stalled_stage_fails_health_but_idleness_does_not(tiny, monkeypatch):
    monkeypatch.setattr(core, "_HEARTBEAT_SECONDS", 0.02)
    with servers.in_process(tiny, step_timeout=0.2, prefix_cache=False) as server:
        expected = server.call("/v1/completions", ASK).json["choices"][0]["text"]
        threading.Event().wait(0.5)
        assert (server.call("/health").status, server.metrics()["up"]) == (200, 1)
        runtime = server.runtime
        executor, submit = runtime.executor, runtime.executor.submit
        executor.submit = lambda step: submit(step) if step.is_empty else Future()
        executor.silent_stage = lambda: 1
        with runtime.adapters.changing:  # Recovery waits for that.
            answer = server.send("/v1/completions", ASK)
            support.wait_until(lambda: server.call("/health").status == 503)
            assert "Stage 1 gave no answer in 0.2 s" in server.call("/health").text
            assert server.metrics()["up"] == 0
        assert json.load(answer.getresponse())["choices"][0]["text"] == expected
        assert server.call("/health").status == 200


def test_an_unexpected_error_is_logged_and_not_shown(server, monkeypatch, logged):
    monkeypatch.setattr(server.runtime, "starter", lambda *_, **__: {}["a secret"])
    response = server.call("/v1/completions", ASK)
    assert response.status == 500 and "secret" not in response.text and "secret" in logged.text


def test_status_and_metrics_count_what_happened(tiny):
    with servers.in_process(tiny) as server:
        for _ in range(2):
            server.call("/v1/completions", ASK | {"ignore_eos": True})
        server.call("/v1/completions", {"model": 'a"}\n'} | ASK)
        server.wait_until_idle()
        status, metrics = server.status(), server.metrics()
    assert [tuple(stage["layers"]) for stage in status["stages"]] == [
        stage.layers for stage in server.model.stages
    ]
    assert all(0 < stage["busy_share"] <= 1 for stage in status["stages"])
    assert all(min(stage["memory"].values()) > 0 for stage in status["stages"])
    expected = {
        "prompt_tokens_total": 100,
        "prefix_cache_hit_tokens_total": 48,
        "generated_tokens_total": 24,
        "time_to_first_token_seconds_count": 2,
        "kv_blocks_cached": 3,
        "kv_blocks_total": status["kv_blocks_total"],
        "requests_total /v1/completions 200": 2,
        "requests_total /v1/completions 404": 1,
    }
    assert {name: metrics[name] for name in expected} == expected
    assert metrics["time_per_token_seconds_sum"] > 0 < metrics["stage_busy_seconds_total 1"]
    assert not any("offload" in stage for stage in status["stages"])
    assert not any("expert" in name or "host" in name for name in metrics)


def test_status_and_metrics_count_offloaded_experts_through_a_recovery(tmp_path, monkeypatch):
    config = {"model_type": "qwen3_moe", "vocab_size": 320, "num_hidden_layers": 6}
    config |= {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    config |= {"intermediate_size": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    support.save_tokenizer(tmp_path)
    flaky.hurry(monkeypatch)
    budgets = {"gpu_memory": ["20MiB"] * 2, "cpu_memory": 1, "max_context": 128}
    with servers.in_process(tmp_path, random_weights=True, **budgets) as server:
        assert [x["offload"]["hit_rate"] for x in server.status()["stages"]] == [None, None]
        server.call("/v1/completions", ASK | {"ignore_eos": True})
        server.wait_until_idle()
        workers, _ = flaky.parts(server.model)
        lost = server.runtime.executor.stages[1].offloaded.cache
        workers.kill(1)
        assert server.call("/v1/completions", ASK | {"ignore_eos": True}).status == 200
        server.wait_until_idle()
        stages, metrics = server.status()["stages"], server.metrics()
        caches = [stage.offloaded.cache for stage in server.runtime.executor.stages]
    assert metrics["pipeline_losses_total"] == 1 and caches[1] is not lost
    hits, misses, ahead = (lost.tables.counts + caches[1].tables.counts).sum(0).tolist()
    record_bytes, offload = 3 * 128 * 256 * 4, stages[1]["offload"]
    counted = {"hits": hits, "misses": misses, "fetched_bytes": (misses + ahead) * record_bytes}
    assert offload == counted | {
        "hit_rate": hits / (hits + misses),
        "resident_share": pytest.approx(len(lost.slots) / (3 * 16)),
        "cache_bytes": pytest.approx(lost.slots.nbytes, rel=0.01),
        "host_bytes": 3 * 16 * record_bytes,
    }
    assert {name: metrics[f"stage_expert_{name}_total 1"] for name in counted} == counted
    assert metrics["stage_expert_resident_share 1"] == offload["resident_share"]
    assert metrics["stage_host_memory_bytes 1"] == offload["host_bytes"]


def test_an_adapter_replaced_under_its_name_gets_no_stale_prefix(server, tiny, root):
    from peft import PeftModel

    name = "team/<mine> 中"
    for folder in ("one", "two"):
        assert server.call(LOAD, {"lora_name": name, "lora_path": folder}).status == 200
        assert server.openai.models.retrieve(name).parent == "tiny"
        peft = PeftModel.from_pretrained(support.load_oracle(tiny), root / folder)
        expected = support.oracle_logits(peft, ASK["prompt"])[-1].log_softmax(-1).max().item()
        for cached in (0, 48):
            answer = server.call("/v1/completions", ASK | {"model": name}).json
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
            first = answer["choices"][0]["logprobs"]["token_logprobs"][0]
            assert first == pytest.approx(expected, abs=1e-4)
        assert server.call(UNLOAD, {"lora_name": name}).status == 200
        assert server.call("/v1/completions", ASK | {"model": name}).status == 404
    assert [model.id for model in server.openai.models.list()] == ["tiny", "tuned"]


def test_an_unload_lets_answers_end_and_then_frees_its_room(server, root, steps):
    def load(name):
        return server.call(LOAD, {"lora_name": name, "lora_path": str(root / "two")})

    assert [load(name).status for name in "ab"] == [200, 200]
    steps.release(12)
    body = ASK | {"ignore_eos": True, "logprobs": None}
    expected = server.call("/v1/completions", body | {"model": "b"}).json["choices"]
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.call, "/v1/completions", body | {"model": "a"})
        support.wait_until(lambda: server.status()["running"])
        unloading = pool.submit(server.call, UNLOAD, {"lora_name": "a"})
        support.wait_until(lambda: "a" not in server.status()["adapters"])
        assert "none is left" in load("c").text and not unloading.done()
        steps.release(12)
        assert answer.result().json["choices"] == expected and unloading.result().status == 200
    assert load("c").status == 200
    assert [server.call(UNLOAD, {"lora_name": name}).status for name in "bca"] == [200, 200, 404]


def test_an_adapter_that_this_replica_cannot_load_is_explained_and_can_be_unloaded(tiny, root):
    with servers.in_process(tiny, adapter_root=root) as server:
        note = json.dumps(["theirs", str(root / "removed")]).encode()
        server.notes.write_once("adapters/0", note)
        refused = server.call("/v1/completions", ASK | {"model": "theirs"})
        assert refused.status == 503 and "removed" in refused.text
        assert server.call(UNLOAD, {"lora_name": "theirs"}).status == 200
        assert server.call("/v1/completions", ASK | {"model": "theirs"}).status == 404


def test_adapters_come_only_from_under_the_root(server, root, tiny, tmp_path):
    support.save_adapter(tiny, outside := tmp_path / "outside")
    (root / "link").symlink_to(outside)
    (root / "empty").mkdir()
    for path in (
        str(outside),
        f"../{tmp_path.name}/outside",
        "link",
        "some/hub-id",
        "\0",
        "a" * 9999,
    ):
        response = server.call(LOAD, {"lora_name": "x", "lora_path": path})
        assert response.status == 400 and "under the --adapter-root" in response.text
    for name, path, message in [
        ("x", "empty", "has no adapter_config.json"),
        ("tiny", "one", "base model's name"),
        ("tuned", "one", "loaded already"),
        ("a\nb", "one", "printable"),
    ]:
        response = server.call(LOAD, {"lora_name": name, "lora_path": path})
        assert response.status == 400 and message in response.text


def test_without_a_root_adapters_stay_as_they_are(server, monkeypatch):
    fixed = server.service.options.model_copy(update={"adapter_root": None})
    monkeypatch.setattr(server.service, "options", fixed)
    for path in (LOAD, UNLOAD):
        assert server.call(path, {"lora_name": "tuned", "lora_path": "one"}).status == 403
