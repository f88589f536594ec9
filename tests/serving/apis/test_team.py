"""A server with several keys, several names and a web front end."""

import asyncio
import json
import logging
from types import SimpleNamespace

import pytest
from grpc import StatusCode

from raysharded import RayShardedError
from raysharded.config import ServeOptions
from raysharded.serving import access, routes
from raysharded.serving.rpc import Inference
from raysharded.v1 import inference_pb2 as pb
from tests import support
from tests.serving import servers
from tests.training.reference import random_rows

ALICE, BOB, ADMIN = "al,ice", "al,ice-and-bob", servers.KEY
FRONT_END = "https://chat.test"
ASK = {"prompt": [5], "max_tokens": 1}
CHAT = {"messages": [{"role": "user", "content": "the"}], "max_tokens": 1}
JOBS = "/v1/fine_tuning/jobs"
ADMIN_ROUTES = {
    "POST /v1/load_lora_adapter",
    "POST /v1/unload_lora_adapter",
    f"POST {JOBS}",
    f"GET {JOBS}",
    f"GET {JOBS}/{{job}}",
    f"GET {JOBS}/{{job}}/events",
    f"POST {JOBS}/{{job}}/cancel",
    f"GET {JOBS}/{{job}}/files/{{name}}",
}


@pytest.fixture(scope="module")
def team(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("team")
    support.save_adapter(tiny, root / "one")
    settings = {"api_key": [ALICE, BOB], "admin_key": ADMIN, "cors_origins": FRONT_END}
    settings |= {"served_name": ["tiny", "org/alias"], "adapter": {"tuned": root / "one"}}
    with servers.in_process(tiny, stages=1, adapter_root=root, **settings) as client:
        yield client


@pytest.fixture
def restart(team, monkeypatch):
    """Give the running server other settings."""

    def change(**settings):
        usual = {"model": "tiny", "api_key": None, "admin_key": None}
        options = ServeOptions(adapter_root=team.service.options.adapter_root, **usual | settings)
        monkeypatch.setattr(team.service, "options", options)
        return options

    return change


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def rpc(server, method, request, headers):
    """The response, or the code of the refusal."""
    face, codes = Inference(), []
    face.service = server.service
    context = SimpleNamespace(peer=lambda: "ipv4:127.0.0.1:5", invocation_metadata=headers.items)
    context.set_code, context.set_details = codes.append, str
    try:
        return server.run(getattr(face, method)(request, context))
    except RayShardedError:
        return codes[0]


def refused_routes(server, key):
    refused = set()
    for route in routes.build(server.service).routes:
        method = "POST" if "POST" in route.methods else "GET"
        response = server.call(route.path, {} if method == "POST" else None, **bearer(key))
        assert response.status != 401
        if response.status == 403:
            assert response.json["error"]["code"] == "admin_key_required"
            refused.add(f"{method} {route.path}")
    return refused


def test_only_an_admin_may_train_and_change_adapters(team):
    assert refused_routes(team, ALICE) == refused_routes(team, BOB) == ADMIN_ROUTES
    assert refused_routes(team, ADMIN) == set()
    body = {"lora_name": "new", "lora_path": "one"}
    for path, before in (("/v1/load_lora_adapter", False), ("/v1/unload_lora_adapter", True)):
        assert "need an admin key" in team.call(path, body, **bearer(ALICE)).text
        assert ("new" in team.status()["adapters"]) == before
        assert team.call(path, body).status == 200


@pytest.mark.parametrize(
    ("settings", "statuses"),
    [
        ({}, [200, 200, 200]),
        ({"api_key": "a"}, [200, 401, 401]),
        ({"api_key": ["a", "a"]}, [200, 401, 401]),
        ({"admin_key": "a"}, [200, 401, 401]),
        ({"admin_key": ["a", "b"]}, [200, 200, 401]),
        ({"api_key": "a", "admin_key": "b"}, [403, 200, 401]),
        ({"api_key": ["a", "b"], "admin_key": "b"}, [403, 200, 401]),
        ({"api_key": ["a", "b"]}, [403, 403, 401]),
    ],
    ids=str,
)
def test_who_is_an_admin(team, restart, logged, settings, statuses):
    access.warn_if_no_admin(restart(**settings))
    assert ("no admin key" in logged.text) == (200 not in statuses)
    responses = [team.call(JOBS, **bearer(key)) for key in ("a", "b", "")]
    assert [response.status for response in responses] == statuses
    assert ("RAYSHARDED_ADMIN_KEY" in responses[0].text) == (200 not in statuses)


@pytest.mark.parametrize(
    ("authorization", "key", "status"),
    [
        ("", ADMIN, 200),
        ("Bearer dummy", ADMIN, 200),
        (f"bearer {ADMIN}", "dummy", 200),
        (f"Bearer {ALICE}", ADMIN, 403),
        ("", ALICE, 403),
        ("Bearer dummy", "dummy", 401),
        (f"Basic {ADMIN}", "", 401),
        ("Bearer al", "ice", 401),
        (f"Bearer {ADMIN}é", ADMIN[:-1], 401),
    ],
)
def test_either_header_may_hold_the_key(team, authorization, key, status):
    headers = {"authorization": authorization, "x-api-key": key}
    assert team.call(JOBS, **headers).status == status
    answer = rpc(team, "ListModels", pb.ListModelsRequest(), headers)
    assert (answer is StatusCode.UNAUTHENTICATED) == (status == 401)


def test_keys_share_no_cached_prompt_over_either_protocol(team):
    def over_http(prompt, headers):
        usage = team.call("/v1/completions", ASK | {"prompt": prompt}, **headers).json["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def over_grpc(prompt, headers):
        request = pb.GenerateRequest(prompt_token_ids=prompt, sampling={"max_tokens": 1})
        return rpc(team, "Generate", request, headers).usage.cached_tokens

    for seed, (one, other) in enumerate([(over_http, over_grpc), (over_grpc, over_http)]):
        prompt = support.random_prompt(40, seed)
        assert [one(prompt, bearer(key)) for key in (ALICE, BOB, ADMIN)] == [0, 0, 0]
        assert other(prompt, {"authorization": "Bearer dummy", "x-api-key": ALICE}) == 32


def test_no_key_is_shown(team, logged):
    logged.set_level(logging.DEBUG, "raysharded.serving")
    team.call(f"/{ALICE}/{BOB}/{ADMIN}")
    support.wait_until(lambda: "'GET /***/***/***'" in logged.text, 5)
    shown = [team.call(path).text for path in ("/status", "/metrics", "/v1/models", "/")]
    shown += [logged.text, repr(team.service.options), str(team.service.options)]
    assert not any(key in text for key in (ALICE, BOB, ADMIN) for text in shown)


def test_every_name_is_listed_as_the_base_model(team):
    expected = [("tiny", None), ("org/alias", None), ("tuned", "tiny")]
    assert [(model.id, model.parent) for model in team.openai.models.list()] == expected
    listed = rpc(team, "ListModels", pb.ListModelsRequest(), bearer(BOB)).models
    assert [(model.id, model.parent or None) for model in listed] == expected
    assert team.call("/v1/models/org/alias").json["id"] == "org/alias"
    assert team.status()["model"] == "tiny"


@pytest.mark.parametrize(("asked", "echoed"), [("org/alias", "org/alias"), (None, "tiny")])
def test_every_name_is_answered_and_echoed(team, asked, echoed):
    named = {"model": asked}
    for path, body in (("/v1/completions", ASK), ("/v1/chat/completions", CHAT)):
        assert team.call(path, body | named).json["model"] == echoed
        assert {event["model"] for event in team.events(path, body | named)} == {echoed}
    assert team.call("/tokenize", {"prompt": "the"} | named).status == 200
    request = pb.GenerateRequest(model=asked, prompt="the", sampling={"max_tokens": 1})
    assert len(rpc(team, "Generate", request, bearer(BOB)).token_ids) == 1


def test_a_job_starts_from_any_name_and_no_adapter_takes_one(team):
    job = {"model": "org/alias", "examples": random_rows(1), "steps": 1}
    made = team.call(JOBS, job | {"name": "trained"}).json
    assert made["model"] == "org/alias"
    support.wait_until(lambda: team.call(f"{JOBS}/{made['id']}").json["status"] == "succeeded")
    assert team.call("/v1/unload_lora_adapter", {"lora_name": "trained"}).status == 200
    taken = team.call("/v1/load_lora_adapter", {"lora_name": "org/alias", "lora_path": "one"})
    assert (taken.status, "base model's name" in taken.text) == (400, True)


def from_page(server, origin, method, path="/v1/completions", **headers):
    """The status, and the origin that is allowed to read the answer."""
    headers |= {"origin": origin, "sec-fetch-site": "cross-site", "host": "localhost"} | headers
    if method == "OPTIONS":
        headers |= {"access-control-request-method": "POST"}
    scope = {"type": "http", "method": method, "path": path, "query_string": b""}
    scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]
    scope["server"], sent = ("127.0.0.1", 8000), asyncio.Queue()

    async def receive():
        return {"type": "http.request", "body": json.dumps(ASK).encode()}

    server.run(routes.build(server.service)(scope, receive, sent.put))
    start = sent.get_nowait()
    allowed = dict(start["headers"]).get(b"access-control-allow-origin")
    return start["status"], allowed and allowed.decode()


def test_a_front_end_can_read_answers_streams_and_errors(team):
    page = {"origin": FRONT_END, "sec-fetch-site": "cross-site"}
    responses = [
        team.call("/v1/completions", ASK, **page),
        team.call("/v1/completions", ASK | {"stream": True}, **page),
        team.call("/v1/completions", b"{", **page),
        team.call("/v1/completions", ASK, **page | bearer("wrong")),
        team.call(JOBS, **page | bearer(BOB)),
        team.call("/absent", **page),
    ]
    assert [response.status for response in responses] == [200, 200, 400, 401, 403, 404]
    assert {r.headers["access-control-allow-origin"] for r in responses} == {FRONT_END}
    assert not any(r.headers["access-control-allow-credentials"] for r in responses)
    asked = {"access-control-request-headers": "authorization,x-api-key,x-stainless-os"}
    assert from_page(team, FRONT_END, "OPTIONS", **asked) == (200, FRONT_END)


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize(
    "origin", ["http://chat.test", "https://chat.test:444", "https://chat.test.example", "null"]
)
def test_only_the_exact_origin_is_admitted(team, restart, key, origin):
    restart(api_key=key, cors_origins=FRONT_END)
    assert from_page(team, FRONT_END, "POST", **bearer(key)) == (200, FRONT_END)
    assert from_page(team, origin, "POST", **bearer(key)) == (403, None)
    assert from_page(team, origin, "OPTIONS") == (400, None)


def test_an_origin_admits_no_host_name(team, restart):
    restart(cors_origins=FRONT_END)
    assert from_page(team, FRONT_END, "POST", host="chat.test")[0] == 403


def test_any_origin_still_needs_the_key(team, restart):
    restart(api_key="k", cors_origins="*")
    assert from_page(team, FRONT_END, "OPTIONS") == (200, "*")
    assert from_page(team, FRONT_END, "POST", **bearer("k")) == (200, "*")
    assert from_page(team, FRONT_END, "POST") == (401, "*")


def test_by_default_no_page_is_admitted(team, restart):
    restart(api_key="k")
    assert from_page(team, FRONT_END, "OPTIONS") == (401, None)
    assert from_page(team, FRONT_END, "POST", **bearer("k")) == (403, None)
