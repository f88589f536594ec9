"""Who may use a server that has no key."""

import asyncio
import socket
from types import SimpleNamespace

import pytest
from grpc import StatusCode

from raysharded import RayShardedError
from raysharded.config import ServeOptions
from raysharded.serving import routes
from raysharded.serving.rpc import Inference
from raysharded.v1 import inference_pb2 as pb
from tests.serving import servers

ASK = {"prompt": [5], "max_tokens": 1}


@pytest.fixture(scope="module")
def keyless(tiny):
    with servers.in_process(tiny, api_key=None, stages=1) as client:
        yield client


def change(monkeypatch, server, **settings):
    monkeypatch.setattr(
        server.service, "options", server.service.options.model_copy(update=settings)
    )


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://evil.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1", "sec-fetch-site": "same-site"},
        {"host": "evil.example:8000"},
        {"host": "evil.example:8000", "origin": "http://evil.example:8000"},
        {"host": "localhost.evil.example", "sec-fetch-site": "same-origin"},
        {"host": "127.0.0.1.evil.example"},
        {"host": "[bad"},
    ],
    ids=str,
)
def test_no_route_answers_another_site_s_page(keyless, headers):
    paths = {route.path: route.methods for route in routes.build(keyless.service).routes}
    for path, methods in (paths | {"/absent": ["GET"]}).items():
        response = keyless.call(path, ASK if "POST" in methods else None, **headers)
        assert (response.status, "--allowed-hosts" in response.text) == (403, True), path


@pytest.mark.parametrize(
    "host",
    [
        "127.0.0.1:8000",
        "LocalHost",
        "[::1]:80",
        "0.0.0.0:8000",
        "a.localhost:1",
        socket.gethostname(),
    ],
    ids=range(6),
)
def test_programs_and_the_server_s_own_page_are_answered(keyless, host):
    assert keyless.call("/v1/completions", ASK, host=host).status == 200
    assert keyless.call("/v1/completions", ASK, host=host, origin=f"http://{host}").status == 200
    link = {"accept": "text/html", "sec-fetch-site": "cross-site"}
    assert keyless.call("/", host=host, **link).status == 200


def test_a_proxy_s_name_is_answered_once_it_is_allowed(keyless, monkeypatch):
    passed_on = {"host": "llm.example", "origin": "https://llm.example"}
    rewritten = {"origin": "http://llm.example:8080"}
    front_end = {
        "host": "llm.example",
        "origin": "https://chat.test",
        "sec-fetch-site": "cross-site",
    }

    def statuses():
        kinds = (passed_on, rewritten, front_end, {"host": "evil.example"})
        return [keyless.call("/v1/completions", ASK, **headers).status for headers in kinds]

    assert statuses() == [403] * 4
    change(monkeypatch, keyless, allowed_hosts=("LLM.example", "https://chat.test"))
    assert statuses() == [200, 200, 200, 403]


def test_a_key_needs_no_names(server):
    for headers in ({"host": "llm.example"}, {"origin": "http://llm.example"}):
        assert server.call("/v1/completions", ASK, **headers).status == 200


@pytest.mark.parametrize(("allowed", "status"), [((), 200), (("llm.example",), 403)])
def test_beyond_loopback_names_are_checked_only_if_some_are_given(
    keyless, monkeypatch, allowed, status
):
    change(monkeypatch, keyless, host="0.0.0.0", allowed_hosts=allowed)
    scope = {"type": "http", "method": "GET", "path": "/health", "query_string": b""}
    scope |= {"headers": [(b"host", b"service.cluster")], "server": ("192.0.2.1", 8000)}
    sent = asyncio.Queue()
    keyless.run(routes.build(keyless.service)(scope, None, sent.put))
    assert sent.get_nowait()["status"] == status


@pytest.mark.parametrize(
    ("peer", "settings", "answered"),
    [
        ("ipv4:127.0.0.1:5", {}, True),
        ("ipv6:%5B::1%5D:5", {}, True),
        ("ipv6:%5B::ffff:127.0.0.1%5D:5", {}, True),
        ("ipv4:192.0.2.7:5", {}, False),
        ("ipv6:%5B2001:db8::1%5D:5", {"host": "localhost"}, False),
        ("ipv4:192.0.2.7:5", {"host": "0.0.0.0"}, True),
        ("ipv4:192.0.2.7:5", {"api_key": (servers.KEY,)}, True),
    ],
)
def test_grpc_refuses_other_hosts_unless_it_is_opened(
    keyless, monkeypatch, peer, settings, answered
):
    change(monkeypatch, keyless, **settings)
    face, codes = Inference(), []
    face.service = keyless.service
    context = SimpleNamespace(peer=lambda: peer, invocation_metadata=lambda: keyless.metadata)
    context.set_code, context.set_details = codes.append, str
    call = face.ListModels(pb.ListModelsRequest(), context)
    if answered:
        assert keyless.run(call).models[0].id == "tiny"
    else:
        with pytest.raises(RayShardedError):
            keyless.run(call)
        assert codes == [StatusCode.PERMISSION_DENIED]


@pytest.mark.parametrize(
    ("host", "key", "warned"),
    [("127.0.0.2", None, False), ("::1", None, False), ("0.0.0.0", None, True), ("::", "k", False)],
)
def test_an_open_server_is_warned_of(logged, host, key, warned):
    from raysharded.serving.access import warn_if_open

    warn_if_open(ServeOptions(model="m", host=host, api_key=key))
    assert ("Anyone who can reach" in logged.text) == warned
