"""What the answers of completions and of chat completions have in common."""

from __future__ import annotations

import asyncio
import json
import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, TypeVar

from raysharded.chat.messages import Json
from raysharded.engine.output import Output
from raysharded.serving.api_errors import ApiError
from raysharded.serving.apis.exchange import Exchange, Pieces
from raysharded.serving.parsing.choices import ParsedChoices
from raysharded.serving.request_context import RequestContext
from raysharded.tokenization.tokenizer import Tokenizer

P = TypeVar("P", bound=ParsedChoices)

_DONE = "[DONE]"
_ENTRIES_AT_ONCE = 2048
# A single thread, since every busy thread competes with the streams for the GIL.
_large_tables = ThreadPoolExecutor(1, "raysharded-logprobs")


class ChoicesExchange(Exchange[P]):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, parsed: P, request_context: RequestContext) -> None:
        super().__init__(parsed, request_context)
        self._prompts = request_context.service.prompts
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if parsed.stream else self.whole_object,
            "created": int(time.time()),
            "model": parsed.model,
        }
        self._opening = self._open(None)
        self._unasked: list[Output] = []
        """The answers, if no token is to be generated."""

    async def whole(self) -> str:
        outputs = list(enumerate(await self._request_context.outputs() or self._unasked))
        choices = (self._whole_choice(*pair) for pair in outputs)
        return self._body(await self._dump(outputs, choices), self._usage())

    async def _chunks(self, pieces: Pieces) -> str:
        choices = (choice for pair in pieces for choice in self._chunk_choices(*pair))
        dumped = await self._dump(pieces, choices)
        usage = self._usage() if self._parsed.stream_options.continuous_usage_stats else None
        return _events(self._body([choice], usage) for choice in dumped)

    async def last_chunks(self) -> str:
        chunks = await self._chunks(list(enumerate(self._unasked)))
        usage = [self._body([], self._usage())] if self._parsed.stream_options.include_usage else []
        return chunks + _events([*usage, _DONE])

    def failure(self, error: ApiError) -> str:
        return _events([json.dumps(error.body), _DONE])

    async def _dump(self, pieces: Pieces, choices: Iterator[Json]) -> list[str]:
        """Tables of log-probabilities can take seconds, which other streams must not wait for."""
        self._count(pieces)
        alternatives = self._parsed.sampling.logprobs
        if alternatives is None or self._tabulated(pieces) * (1 + alternatives) < _ENTRIES_AT_ONCE:
            return list(map(json.dumps, choices))
        run = asyncio.get_running_loop().run_in_executor
        return await run(_large_tables, lambda: list(map(_dump_in_parts, choices)))

    def _tabulated(self, pieces: Pieces) -> int:
        """Tokens that those pieces' tables will hold."""
        return sum(len(piece.token_ids) for _, piece in pieces)

    @abstractmethod
    def _whole_choice(self, index: int, output: Output) -> Json: ...

    @abstractmethod
    def _chunk_choices(self, index: int, piece: Output) -> Iterator[Json]: ...

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }

    def _body(self, choices: list[str], usage: Json | None) -> str:
        opening = self._open(usage) if usage else self._opening
        return f'{opening}, "choices": [{", ".join(choices)}]}}'

    def _open(self, usage: Json | None) -> str:
        return json.dumps(self._envelope | {"usage": usage}).removesuffix("}")


def _events(bodies: Iterable[str]) -> str:
    return "".join(f"data: {body}\n\n" for body in bodies)


def _dump_in_parts(value: Any) -> str:
    """As `json.dumps`, which would hold the GIL until it has done the whole."""
    if isinstance(value, dict):
        members = (f"{json.dumps(name)}: {_dump_in_parts(item)}" for name, item in value.items())
        return f"{{{', '.join(members)}}}"
    if isinstance(value, list):
        parts = (json.dumps(value[at : at + 256])[1:-1] for at in range(0, len(value), 256))
        return f"[{', '.join(parts)}]"
    return json.dumps(value)


def spell(tokenizer: Tokenizer | None, token: int) -> str:
    """Part of a character is written as OpenAI writes it, so that no two such read alike."""
    if tokenizer is None:
        return f"token_id:{token}"
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
