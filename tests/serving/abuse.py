"""Send abusive requests to a real server, and measure what another client notices.

python -m tests.serving.abuse [CASE...]
"""

import argparse
import json
import socket
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import psutil

from tests.serving import servers
from tests.tokenization.vocabularies import WITH_TOOLS, save_chat_model

MIB = 2**20
CHAT, COMPLETIONS, JOBS = "/v1/chat/completions", "/v1/completions", "/v1/fine_tuning/jobs"
HELLO = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4}
# As if its author had not thought of long conversations.
TEMPLATE = "{% for _ in range(rounds or 0) %}{% for _ in range(rounds) %}{% endfor %}{% endfor %}"


def with_schema(schema):
    named = {"name": "x", "schema": schema}
    return HELLO | {"response_format": {"type": "json_schema", "json_schema": named}}


def chained_definitions(count):
    def link(n):
        return {"properties": {"next": {"$ref": f"#/$defs/d{n + 1}"}}, "required": ["next"]}

    links = {f"d{n}": {"type": "object"} | link(n) for n in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {"type": "null"}}}


def stalled_upload(port, size, sent):
    """A connection on which a request has begun."""
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n"
    with suppress(ConnectionError):
        connection.sendall(f"{head}Authorization: Bearer {servers.KEY}\r\n\r\n".encode())
        connection.sendall(bytes(sent))
    return connection


def status_on(connection):
    with connection, connection.makefile("rb") as answer:
        return int(answer.readline().split()[1])


def posts(path, make, count=1):
    def prepare():
        body = json.dumps(make(), separators=(",", ":")).encode()

        def post(server):
            # Decoding a large answer would hold the GIL that the bystander needs.
            with server.send(path, body).getresponse() as response:
                response.read()
                return response.status

        return [post] * count

    return prepare


def stalls():
    return [lambda server: status_on(stalled_upload(server.port, 16 * MIB, 16 * MIB - 1))] * 40


def grpc_messages():
    def call(server):
        with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
            try:
                generate = channel.unary_unary("/raysharded.v1.Inference/Generate")
                generate(b"\x22\x00" * (7 * MIB), metadata=server.metadata)  # Empty `messages`.
            except grpc.RpcError as error:
                return error.code().name

    return [call] * 8


ECHO = {"prompt": [[5] * 1000] * 48, "echo": True, "logprobs": 20, "max_tokens": 0}
SLOW_SCHEMA = {"type": "integer", "multipleOf": 2**30}
ROW = {"instruction": "a", "output": "b"}
CASES = {
    "nothing": lambda: [lambda server: time.sleep(5)],
    "chained-defs": posts(CHAT, lambda: with_schema(chained_definitions(1000))),
    "multiple-of": posts(CHAT, lambda: with_schema(SLOW_SCHEMA)),
    "multiple-of-16": posts(CHAT, lambda: with_schema(SLOW_SCHEMA), 16),
    "million-stops": posts(CHAT, lambda: HELLO | {"stop": [1] * 10**6}),
    "large-metadata": posts(CHAT, lambda: HELLO | {"metadata": [[]] * (14 * MIB // 3)}),
    "large-metadata-12": posts(CHAT, lambda: HELLO | {"metadata": [[]] * (14 * MIB // 3)}, 12),
    "stalled-uploads": stalls,
    "slow-template": posts(CHAT, lambda: HELLO | {"chat_template_kwargs": {"rounds": 10**5}}),
    "long-text": posts("/tokenize", lambda: {"prompt": "é" * MIB, "return_token_strs": True}, 8),
    "echo": posts(COMPLETIONS, lambda: ECHO),
    "large-job": posts(JOBS, lambda: {"examples": [ROW] * 50_000, "steps": 1, "lora_r": 1}),
    "grpc-messages": grpc_messages,
}


class Bystander:
    """Streams one answer after another, asks for `/health`, and watches the memory."""

    def __init__(self, server):
        self._server, self._stop = server, threading.Event()
        self.pause = self.health = self.memory = 0
        self._threads = ThreadPoolExecutor()
        self._tasks = list(map(self._threads.submit, (self._stream, self._ask, self._watch)))

    def finish(self):
        self._stop.set()
        for task in self._tasks:
            task.result()

    def _stream(self):
        body = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "logprobs": 0}
        while not self._stop.is_set():
            last = None
            for _ in self._server.send(COMPLETIONS, body | {"stream": True}).getresponse():
                self.pause = max(self.pause, (now := time.monotonic()) - (last or now))
                last = now

    def _ask(self):
        while not self._stop.wait(0.1):
            began = time.monotonic()
            assert self._server.call("/health").status == 200
            self.health = max(self.health, time.monotonic() - began)

    def _watch(self):
        while not self._stop.wait(0.05):
            self.memory = max(self.memory, memory(self._server))


def memory(server):
    """Resident, over all of the server's processes."""
    total = 0
    for process in (server.process, *server.process.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    cases, folder = parser.parse_args().cases, Path(tempfile.mkdtemp())
    save_chat_model(folder / "tiny", TEMPLATE + WITH_TOOLS)
    flags = ["--model", folder / "tiny", "--served-name", "tiny", "--adapter-root", folder]
    with servers.command(folder, *flags, "--api-key", servers.KEY) as server:
        server.call(CHAT, with_schema({"type": "null"}))
        print(f"At rest: {memory(server) / MIB:.0f} MiB")
        print("case | answers | seconds | longest pause | slowest /health | added MiB")
        for name in cases:
            calls, before = CASES[name](), memory(server)
            bystander = Bystander(server)
            time.sleep(1)
            began = time.monotonic()
            with ThreadPoolExecutor(len(calls)) as threads:
                answers = Counter(threads.map(lambda call: call(server), calls))
            seconds = time.monotonic() - began
            time.sleep(1)
            bystander.finish()
            print(
                f"{name} | {dict(answers)} | {seconds:.1f} | {bystander.pause:.2f} | "
                f"{bystander.health:.2f} | {(bystander.memory - before) / MIB:.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
