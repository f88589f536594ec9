"""`raysharded serve` on loopback, and a client that loads it."""

from __future__ import annotations

import asyncio
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from urllib.request import ProxyHandler, Request, build_opener

import aiohttp

from raysharded.config import KEY_VARIABLE, LoadOptions
from raysharded.errors import RayShardedError

_HOST = "127.0.0.1"
_MOST_STREAMS = 200
_POLL_SECONDS = 0.05
_SETTINGS = {
    "temperature": 0,
    "ignore_eos": True,
    "stream": True,
    "stream_options": {"include_usage": True},
}


class Stream(NamedTuple):
    sent: float
    arrivals: list[float]
    """Of its chunks. Those that the client finds waiting together count as one."""
    tokens: int


class Client:
    def __init__(self, port: int, key: str) -> None:
        self._url, self._headers = f"http://{_HOST}:{port}", {"Authorization": f"Bearer {key}"}
        self.startup_seconds = 0.0

    def get(self, path: str) -> Any:
        request = Request(self._url + path, headers=self._headers)
        with build_opener(ProxyHandler({})).open(request) as response:
            return json.load(response)

    def generate(self, prompts: list[list[int]], tokens: int, drop_every: int = 0) -> None:
        """Stream that many tokens for each prompt, but hang up on some after their first."""

        async def stream_all() -> None:
            async with self.session(_MOST_STREAMS) as session:
                await asyncio.gather(
                    *(
                        stream(session, prompt, tokens, drop=drop_every > 0 and n % drop_every == 0)
                        for n, prompt in enumerate(prompts)
                    )
                )

        asyncio.run(stream_all())

    @asynccontextmanager
    async def session(self, connections: int) -> AsyncIterator[aiohttp.ClientSession]:
        async with aiohttp.ClientSession(
            self._url,
            connector=aiohttp.TCPConnector(limit=connections),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(),
        ) as session:
            yield session


async def stream(
    session: aiohttp.ClientSession,
    prompt: list[int],
    tokens: int,
    settings: dict[str, Any] | None = None,
    drop: bool = False,
) -> Stream:
    """Only the last chunk is parsed, so that the client keeps up with hundreds of streams."""
    body = json.dumps({"prompt": prompt, "max_tokens": tokens} | _SETTINGS | (settings or {}))
    sent, arrivals, chunks = time.perf_counter(), [], []
    async with session.post("/v1/completions", data=body) as response:
        while chunk := await response.content.readany():
            arrivals.append(time.perf_counter())
            if drop and response.ok:
                response.close()
                return Stream(sent, arrivals, 0)
            chunks.append(chunk)
    last = b"".join(chunks).removesuffix(b"data: [DONE]\n\n").rpartition(b"\n\ndata: ")[2]
    usage = response.ok and json.loads(last.removeprefix(b"data: ")).get("usage")
    if not usage or usage["completion_tokens"] != tokens:
        raise RayShardedError(f"The server answered {response.status}: {last.decode().strip()}")
    return Stream(sent, arrivals, usage["completion_tokens"])


@contextmanager
def served(options: LoadOptions) -> Iterator[Client]:
    with socket.create_server((_HOST, 0)) as http, socket.create_server((_HOST, 0)) as grpc:
        ports = {"port": http.getsockname()[1], "grpc_port": grpc.getsockname()[1]}
    client = Client(ports["port"], key := secrets.token_hex(16))
    settings = options.with_absolute_paths().model_dump(mode="json", exclude_unset=True)
    with TemporaryDirectory() as folder:
        config = Path(folder) / "serve.yaml"
        config.write_text(json.dumps({"version": 1, "host": _HOST} | settings | ports))
        command = [sys.executable, "-m", "raysharded", "serve", "--config", str(config)]
        began = time.perf_counter()
        with subprocess.Popen(command, env=os.environ | {KEY_VARIABLE: key}) as server:
            try:
                _wait_until_healthy(client, server)
                client.startup_seconds = time.perf_counter() - began
                yield client
            finally:
                server.terminate()


def _wait_until_healthy(client: Client, server: subprocess.Popen[bytes]) -> None:
    while server.poll() is None:
        with suppress(OSError):
            client.get("/health")
            return
        time.sleep(_POLL_SECONDS)
    raise RayShardedError(f"The server ended with the status {server.returncode}.")
