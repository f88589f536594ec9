"""A server on loopback, and a client that loads it."""

from __future__ import annotations

import asyncio
import json
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from raysharded.config import LoadOptions, ServeOptions
from raysharded.errors import RayShardedError

if TYPE_CHECKING:
    from aiohttp import ClientSession

_HOST = "127.0.0.1"
_MOST_STREAMS = 200
_SETTINGS = {
    "temperature": 0,
    "ignore_eos": True,
    "stream": True,
    "stream_options": {"include_usage": True},
}


class Client:
    def __init__(self, port: int, key: str) -> None:
        self._url, self._key = f"http://{_HOST}:{port}/v1/completions", key

    def generate(self, prompts: list[list[int]], tokens: int, drop_every: int = 0) -> None:
        """Stream that many tokens for each prompt, but hang up on some after their first."""
        asyncio.run(self._stream_all(prompts, tokens, drop_every))

    async def _stream_all(self, prompts: list[list[int]], tokens: int, drop_every: int) -> None:
        import aiohttp

        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_MOST_STREAMS),
            headers={"Authorization": f"Bearer {self._key}"},
            timeout=aiohttp.ClientTimeout(),
        ) as session:
            drops = (drop_every > 0 and n % drop_every == 0 for n in range(len(prompts)))
            pairs = zip(prompts, drops, strict=True)
            await asyncio.gather(*(self._stream(session, p, tokens, drop) for p, drop in pairs))

    async def _stream(
        self, session: ClientSession, prompt: list[int], tokens: int, drop: bool
    ) -> None:
        body, last = {"prompt": prompt, "max_tokens": tokens} | _SETTINGS, {}
        async with session.post(self._url, json=body) as response:
            async for line in response.content:
                if drop and response.ok:
                    response.close()
                    return
                if (data := line.removeprefix(b"data: ")).startswith(b"{"):
                    last = json.loads(data)
        if (last.get("usage") or {}).get("completion_tokens") != tokens:
            raise RayShardedError(f"The server answered {response.status}: {last}")


@contextmanager
def served(options: LoadOptions) -> Iterator[Client]:
    from raysharded.serving import runner

    with socket.create_server((_HOST, 0)) as http, socket.create_server((_HOST, 0)) as grpc:
        port, grpc_port = http.getsockname()[1], grpc.getsockname()[1]
    key = secrets.token_hex(16)
    serving = ServeOptions(**dict(options), host=_HOST, port=port, grpc_port=grpc_port, api_key=key)
    with runner.deployed(serving, tidy=True):
        yield Client(port, key)
