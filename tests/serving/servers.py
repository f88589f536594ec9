"""Servers for tests: the command itself, and its HTTP routes alone on stages in this process."""

import asyncio
import http.client
import json
import os
import socket
import threading
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests import support

pytest.importorskip("ray")
openai = pytest.importorskip("openai")

KEY = "sesame"


class Client:
    def __init__(self, port, grpc_port=None, key=KEY):
        self.port, self.grpc_port, self.key = port, grpc_port, key
        self.url = f"http://127.0.0.1:{port}"
        self.settings = {"base_url": f"{self.url}/v1", "api_key": key, "max_retries": 0}
        self.openai = openai.OpenAI(**self.settings)
        self.metadata = [("authorization", f"Bearer {key}")]

    def send(self, path, body=None, **headers):
        """The connection, before anything is read from it."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        raw = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {"authorization": f"Bearer {self.key}"} | headers
        connection.request("GET" if body is None else "POST", path, raw, headers)
        return connection

    def call(self, path, body=None, **headers):
        """The response, with its body in `text` and, if it is JSON, in `json`."""
        connection = self.send(path, body, **headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        if response.headers["content-type"] == "application/json":
            response.json = json.loads(response.text)
        connection.close()
        return response

    def events(self, path, body):
        *events, done, rest = self.call(path, body | {"stream": True}).text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events if event[0] != ":"]

    def status(self):
        return self.call("/status").json

    def metrics(self):
        from prometheus_client.parser import text_string_to_metric_families as parse

        samples = (
            sample for family in parse(self.call("/metrics").text) for sample in family.samples
        )
        return {
            " ".join(
                (sample.name.removeprefix("raysharded_"), *sample.labels.values())
            ): sample.value
            for sample in samples
        }

    def wait_until_idle(self):
        fields = ("running", "waiting", "kv_blocks_used")
        support.wait_until(lambda: not any(map(self.status().get, fields)))


@contextmanager
def command(folder, *flags, **environment):
    """`raysharded serve`, once it serves."""
    with started(folder, *flags, **environment) as client:
        support.wait_until(lambda: has_settled(client), 200)
        assert client.process.poll() is None, client.log.read_text()
        yield client


def has_settled(client):
    return "Serving" in client.log.read_text() or client.process.poll() is not None


@contextmanager
def started(folder, *flags, ports=None, **environment):
    """`raysharded serve`, with `folder` as its home and its log in there."""
    client = Client(*ports or (support.free_port(), support.free_port()))
    client.home, client.log = folder / "home", folder / "log"
    client.home.mkdir(parents=True)
    flags = [*flags, "--port", client.port, "--grpc-port", client.grpc_port]
    # Without the settings that an earlier test's cluster left in this process.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with client.log.open("w") as output:
        client.process = process = psutil.Popen(
            [*support.COMMAND, "serve", *map(str, flags)],
            env=inherited | {"HOME": str(client.home)} | environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield client
    finally:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
        process.wait(90)


class MemoryNotes:
    def __init__(self):
        self._notes = {}
        self.read, self.write = self._notes.get, self._notes.__setitem__

    def write_once(self, key, note):
        return self._notes.setdefault(key, note) is note


@contextmanager
def event_loop():
    """On a thread. Yields it, and a function that runs a coroutine there."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    async def cancel_all():
        for task in (tasks := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    try:
        yield loop, run
    finally:
        run(cancel_all())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def in_process(model, **options):
    """A front and its engine, with the channel between them, but without Ray."""
    from raysharded import ShardedModel
    from raysharded.config import ServeOptions
    from raysharded.launch import Launcher
    from raysharded.serving import ingress, routes
    from raysharded.serving.backend.server import EngineServer
    from raysharded.serving.channel import Channel
    from raysharded.serving.service import Service

    usual = {"served_name": "tiny", "api_key": KEY, "dtype": "float32", "quantize": "none"}
    service = Service(ServeOptions(model=model, **usual | {"stages": 2} | options))
    runtime, channel = Launcher(service.options).start(in_process=True), Channel("No front.")
    listener = ingress.listen("127.0.0.1", 0)
    client = Client(listener.getsockname()[1])
    client.service, client.runtime, client.notes = service, runtime, MemoryNotes()

    client.engine_channel = channel

    async def start():
        for end, connection in zip(
            (service.engine.channel, channel), socket.socketpair(), strict=True
        ):
            end.open(connection)
        await service.load()
        return ingress.Ingress(routes.build(service), "raysharded", listener)

    async def stop():
        await front.close()
        await engine.close()
        channel.close()
        service.engine.channel.close()
        service.parse_pool.close()

    with event_loop() as (loop, client.run), ShardedModel(runtime) as client.model:
        channel.notify("planned", runtime.prompts)
        engine = EngineServer(runtime, service.options, client.notes, channel, loop)
        front = client.run(start())
        try:
            yield client
        finally:
            client.run(stop())


def descendants(client, title):
    found = []
    for child in client.process.children(recursive=True):
        with suppress(psutil.Error):
            found += [child] if title in "".join(child.cmdline()[:1]) else []
    return support.alive(found)
