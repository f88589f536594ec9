"""Between the front and its engine, and from the front to a client that is slow."""

import asyncio
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from raysharded import RayShardedError
from raysharded.serving import local_sockets, proxy_flow
from raysharded.serving.api_errors import ApiError
from raysharded.serving.channel import Channel
from raysharded.serving.parsing import completions
from raysharded.serving.request_context import RequestContext
from tests import support
from tests.serving import servers


class Handler:
    def __init__(self):
        self.notes, self.cancelled = [], asyncio.Event()

    def note(self, note):
        self.notes.append(note)

    async def echo(self, value):
        return value

    async def refuse(self):
        raise ApiError(429, "Full.", "queue_full", "n")

    async def hang(self):
        try:
            await asyncio.Event().wait()
        finally:
            self.cancelled.set()


def connect(near, far):
    far.handler = Handler()
    for channel, connection in zip((near, far), socket.socketpair(), strict=True):
        channel.open(connection)
    return far.handler


def test_messages_keep_their_order_past_a_full_socket_and_from_before_it_opens():
    async def run():
        near, far = Channel("Gone."), Channel("Gone.")
        notes = ["early", os.urandom(3 * 2**20), *range(100)]
        near.notify("note", notes[0])
        handler = connect(near, far)
        await asyncio.to_thread(lambda: [near.notify("note", note) for note in notes[1:]])
        assert await near.call("echo", notes[1]) == notes[1]
        assert handler.notes == notes

    asyncio.run(run())


def test_errors_cancellations_and_the_other_side_s_end_reach_a_call():
    async def run():
        near, far = Channel("Gone."), Channel("Gone.")
        handler = connect(near, far)
        with pytest.raises(ApiError, match="Full") as refused:
            await near.call("refuse")
        assert vars(refused.value) == {"status": 429, "code": "queue_full", "param": "n"}
        first, second = (asyncio.create_task(near.call("hang")) for _ in range(2))
        await asyncio.sleep(0)
        await near.call("echo", 1)
        first.cancel()
        await handler.cancelled.wait()
        far.close()
        for call in (second, near.call("echo", 1)):
            with pytest.raises(RayShardedError, match="Gone"):
                await call

    asyncio.run(run())


def test_neither_end_talks_to_another_user(monkeypatch):
    user = os.geteuid()
    with local_sockets.listen() as listener, ThreadPoolExecutor() as threads:
        monkeypatch.setattr(os, "geteuid", lambda: user + 1)
        with pytest.raises(RayShardedError, match="Another user"):
            local_sockets.connect(listener.getsockname())
        accepted = threads.submit(local_sockets.accept, listener)
        with socket.socket(socket.AF_UNIX) as stranger:
            stranger.connect(listener.getsockname())
            assert stranger.recv(1) == b""
        monkeypatch.undo()
        with local_sockets.connect(listener.getsockname()) as ours, accepted.result() as theirs:
            theirs.send(b"a")
            assert ours.recv(1) == b"a"


def test_a_step_is_one_message_and_a_slow_stream_gets_all_that_waits_in_one_chunk(
    server, monkeypatch
):
    service, sizes = server.service, []
    update = service.engine.update
    monkeypatch.setattr(
        service.engine, "update", lambda new, *rest: (sizes.append(len(new)), update(new, *rest))
    )
    body = b'{"prompt": [5], "max_tokens": 20, "ignore_eos": true, "n": 4}'

    async def run():
        async def flush(_):
            while any(each.completion_tokens < 20 for each in progress):
                await asyncio.sleep(0.01)

        with RequestContext(service, flush) as context:
            progress = await context.generate(await service.parse(completions.parse, body))
            return [await context.chunk_sent() or pieces async for pieces in context.stream()]

    chunks = server.run(run())
    assert len(chunks) <= 2 and sum(len(p.token_ids) for c in chunks for _, p in c) == 80
    assert sum(sizes) == 80 and sum(map(bool, sizes)) <= 40  # Two stages, so two batches.


def test_a_stream_waits_until_the_proxy_has_taken_its_chunk_and_holds_up_no_other(monkeypatch):
    from ray.serve import context
    from ray.serve._private.proxy_response_generator import ProxyResponseGenerator
    from ray.serve.handle import DeploymentResponseGenerator

    internals = proxy_flow.ray_internals
    # To undo the patch afterwards.
    monkeypatch.setattr(ProxyResponseGenerator, "__anext__", ProxyResponseGenerator.__anext__)
    monkeypatch.setattr(
        internals, "_counted_responses", cache(internals._counted_responses.__wrapped__)
    )
    call = SimpleNamespace(remote=lambda function: asyncio.sleep(0, function(None)))
    proxies = [SimpleNamespace(__ray_call__=call)]
    monkeypatch.setattr(internals, "serve_proxies", lambda: asyncio.sleep(0, proxies))

    async def within(request, awaitable):
        context._serve_request_context.set(context._RequestContext(_internal_request_id=request))
        return await awaitable

    async def run():
        flow, replica = proxy_flow.ProxyFlow(), Mock(DeploymentResponseGenerator)
        replica.__anext__ = AsyncMock()
        responses = {request: ProxyResponseGenerator(replica) for request in "ab"}
        assert await within("a", flow.flush(None)) is None
        for request, response in responses.items():
            await within(request, anext(response))
            assert await within(request, flow.flush(None)) == 0
            assert await within(request, flow.flush(0)) == 1
        stalled = asyncio.create_task(within("a", flow.flush(1)))
        for taken in range(1, 5):
            await within("b", anext(responses["b"]))
            assert await within("b", flow.flush(taken)) == taken + 1
        assert not stalled.done()
        await within("a", anext(responses["a"]))
        assert await stalled == 2

    asyncio.run(run())


def test_the_loss_of_the_engine_ends_streams_and_fails_health(tiny):
    with servers.in_process(tiny, stages=1) as server:
        body = {"prompt": [5], "max_tokens": 250, "ignore_eos": True, "stream": True}
        server.runtime.engine.after_delivery = lambda: None  # So that the stream cannot end first.
        response = server.send("/v1/completions", body).getresponse()

        async def hang_up():
            server.engine_channel.close()

        server.run(hang_up())
        assert b"The engine's process died." in response.read()
        support.wait_until(lambda: server.call("/health").status == 503)
        assert (server.call("/v1/completions", body).status, server.metrics()["up"]) == (503, 0)


def test_the_command_and_the_front_import_neither_pytorch_nor_transformers():
    code = "import sys, raysharded.serving.runner; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {*modules} & {"raysharded.serving.deployment", "torch", "transformers"} == {
        "raysharded.serving.deployment"
    }
