"""No request can stop the others. `tests.serving.abuse` measures the pauses and the memory."""

import asyncio
import gc
import json
import socket
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from raysharded import InputError, Sampling
from raysharded.engine.grammar import grammar_of, json_rule
from raysharded.isolation import run_cancellable
from raysharded.serving import admission
from raysharded.serving.api_errors import ApiError
from tests import support
from tests.serving import servers
from tests.serving.abuse import CHAT, HELLO, MIB, SLOW_SCHEMA, TEMPLATE, stalled_upload, status_on
from tests.tokenization.vocabularies import CHATML, save_chat_model

GROWING = "{{ 'a' * (letters or 0) }}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("admission")
    save_chat_model(folder / "model", TEMPLATE + GROWING + CHATML)
    with servers.in_process(folder / "model", stages=1, adapter_root=folder) as client:
        yield client


def test_stalled_uploads_are_refused_or_timed_out_within_the_budget(server, monkeypatch):
    monkeypatch.setattr(admission, "UPLOAD_SECONDS", 1)
    connections = [stalled_upload(server.port, 16 * MIB, 100) for _ in range(40)]
    assert server.call(CHAT, HELLO).status == 200
    assert server.service.bodies.used <= admission.BUDGET_BYTES
    statuses = Counter(map(status_on, connections))
    assert statuses.keys() == {408, 429} and statuses[408] >= 12
    support.wait_until(lambda: server.service.bodies.used == 0)


def test_a_full_queue_answers_before_the_body_comes(server, monkeypatch):
    monkeypatch.setattr(server.service, "preparing", server.service.options.max_queue)
    assert status_on(stalled_upload(server.port, 100, 0)) == 429


def test_a_chunked_body_is_charged_as_it_comes(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {servers.KEY}\r\n"
        connection.sendall(f"{head}Transfer-Encoding: chunked\r\n\r\n".encode())
        chunk = b"%x\r\n%s\r\n" % (MIB, bytes(MIB))
        connection.sendall(chunk * 3)
        support.wait_until(lambda: server.service.bodies.used == 3 * MIB)
        connection.sendall(chunk * 14)
        assert status_on(connection) == 413


def test_uploads_that_stall_or_drip_give_way_to_others(monkeypatch):
    monkeypatch.setattr(admission, "BUDGET_BYTES", 2 * MIB)
    monkeypatch.setattr(admission, "_STALLED_SECONDS", 0.05)
    budget = admission.BodyBudget()

    async def parts(count, pause):
        for _ in range(count):
            await asyncio.sleep(pause)
            yield b"a"

    async def upload(count, pause, after=0):
        await asyncio.sleep(after)
        try:
            with budget.admit(MIB) as admitted:
                return len(await admitted.read(parts(count, pause)))
        except ApiError as refusal:
            return refusal.status

    async def crowd():
        slow = (upload(1, 60), upload(6000, 0.01))
        return await asyncio.gather(*slow, upload(1, 0), upload(2, 0.1, 0.2), upload(3, 0, 0.2))

    assert asyncio.run(crowd()) == [408, 408, 429, 2, 3]
    assert budget.used == 0


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"rounds": 10**5}, "too long"), ({"letters": 2**32}, "too much memory")],
)
def test_a_template_past_its_budget_ends_only_that_request(server, monkeypatch, variables, cause):
    assert server.call(CHAT, HELLO).status == 200
    monkeypatch.setattr("raysharded.serving.parse_pool.PARSE_SECONDS", 2)
    with ThreadPoolExecutor() as threads:
        abusive = threads.submit(server.call, CHAT, HELLO | {"chat_template_kwargs": variables})
        assert server.call(CHAT, HELLO).status == 200
    assert abusive.result().status == 400 and cause in abusive.result().text


def test_no_body_is_parsed_in_the_server_s_own_process(server, monkeypatch):
    loads = json.loads

    def guarded(text, **settings):
        assert b"probe" not in (text if isinstance(text, bytes) else b"")
        return loads(text, **settings)

    monkeypatch.setattr(json, "loads", guarded)
    paths = ["completions", "chat/completions", "load_lora_adapter", "unload_lora_adapter"]
    for path in (*(f"/v1/{p}" for p in paths), "/v1/fine_tuning/jobs", "/tokenize", "/detokenize"):
        assert server.call(path, {"probe": 1}).status == 400


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (CHAT, lambda many: HELLO | {"stop": many}, "stop: should have at most 64 items"),
        (CHAT, lambda many: HELLO | {"stop_token_ids": many}, "at most 1024 items"),
        (CHAT, lambda many: HELLO | {"tools": many}, "at most 512 items"),
        (CHAT, lambda many: {"messages": many}, "at most 4096 items"),
        (CHAT, lambda many: HELLO | {"logit_bias": "a," * len(many)}, "logit_bias"),
        ("/detokenize", lambda many: {"tokens": many}, "tokens: input should be a valid integer"),
        ("/v1/fine_tuning/jobs", lambda many: {"target_modules": many}, "at most 4096 items"),
    ],
    ids=range(7),
)
def test_many_bad_items_are_one_fault(server, path, body, message):
    response = server.call(path, body([[]] * 10**5))
    assert response.status == 400 and message in response.text


def test_the_limit_on_a_list_is_checked_before_its_items():
    with pytest.raises(InputError, match=r"^stop: should have at most 64 items, not 65$"):
        Sampling(stop=[1] * 65)


def test_texts_to_count_and_large_bodies_leave_a_worker_for_short_prompts(tmp_path):
    """Each of these keeps its worker until the server is closed."""
    save_chat_model(tmp_path, TEMPLATE + CHATML)
    slow = {"messages": HELLO["messages"], "chat_template_kwargs": {"rounds": 10**5}}
    with servers.in_process(tmp_path, stages=1) as server:
        held = [server.send("/tokenize", slow) for _ in range(4)]
        held += [server.send(CHAT, slow | {"user": "a" * 2**17}) for _ in range(4)]
        support.wait_until(lambda: server.service.preparing == 4)
        assert server.call(CHAT, HELLO).status == 200
        assert server.service.preparing == 4


def test_slow_schemas_wait_in_a_queue_of_their_own(server, monkeypatch):
    monkeypatch.setattr("raysharded.engine.grammar._QUICK_SECONDS", 0.2)
    grammars = server.runtime.grammars
    monkeypatch.setattr(grammars, "_quick", ThreadPoolExecutor(1))

    def compiling(schema):
        lark = grammar_of(json_rule(schema))
        return asyncio.ensure_future(grammars.compile(lambda compiler: compiler.matcher(lark)))

    async def race():
        slow = compiling(SLOW_SCHEMA)
        await compiling({"type": "null"})
        return slow.cancel()

    assert asyncio.run(race())


def test_cancelled_work_does_not_keep_its_body_while_it_is_queued():
    class Body:
        pass

    async def leave(threads, body):
        waiting = asyncio.ensure_future(run_cancellable(threads, lambda _: body))
        await asyncio.sleep(0)
        waiting.cancel()

    with ThreadPoolExecutor(1) as threads:
        threads.submit((free := threading.Event()).wait)
        kept = weakref.ref(body := Body())
        asyncio.run(leave(threads, body))
        del body
        gc.collect()
        is_gone = kept() is None
        free.set()
    assert is_gone


def test_deep_nesting_and_endless_paths_are_refused(server):
    for depth in range(940, 1000, 3):
        body = b'{"messages": [{"role": "user", "content": [%s]}]}' % (b"[" * depth + b"]" * depth)
        assert server.call(CHAT, body).status == 400
    endless = {"lora_name": "a", "lora_path": "a/" * 10**6}
    assert "under the --adapter-root" in server.call("/v1/load_lora_adapter", endless).text
