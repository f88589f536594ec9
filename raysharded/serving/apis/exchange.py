"""A request to generate, and the bodies that answer it. Each API has a subclass."""

from __future__ import annotations

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import ClassVar, Generic, NamedTuple, TypeVar

from raysharded.chat.events import Event, coalesce
from raysharded.chat.messages import Json
from raysharded.chat.output import events_of
from raysharded.engine.output import Output
from raysharded.serving.api_errors import ApiError
from raysharded.serving.engine_client import Progress
from raysharded.serving.parsing.bodies import Models
from raysharded.serving.parsing.generation import Parsed
from raysharded.serving.request_context import RequestContext

P = TypeVar("P", bound=Parsed)

Pieces = list[tuple[int, Output]]


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    """Of the prompt's. They are known from the first token on."""
    completion_tokens: int
    reasoning_tokens: int
    """Of the completion's."""


class Exchange(ABC, Generic[P]):
    parse: ClassVar[Callable[[Models, bytes], Parsed]]
    keep_alive_seconds: ClassVar[float] = 15.0
    """Agents give up on a silent stream, and a long prompt or the queue can take minutes."""

    def __init__(self, parsed: P, request_context: RequestContext) -> None:
        self._parsed, self._request_context = parsed, request_context
        self._progress: list[Progress] = []
        self._completion_tokens, self._last_sent = 0, time.monotonic()

    async def start(self) -> None:
        self._progress = await self._request_context.generate(self._parsed)

    @abstractmethod
    async def whole(self) -> str: ...

    async def chunks(self, pieces: Pieces) -> str:
        """As server-sent events. There are no pieces after `keep_alive_seconds` without a token."""
        text = await self._chunks(pieces)
        # Tokens may keep coming while a parser or an API holds all of them back.
        if not text and (
            not pieces or time.monotonic() - self._last_sent > self.keep_alive_seconds
        ):
            text = self._ping()
        if text:
            self._last_sent = time.monotonic()
        return text

    @abstractmethod
    async def _chunks(self, pieces: Pieces) -> str: ...

    def _ping(self) -> str:
        return ": keep-alive\n\n"

    async def last_chunks(self) -> str:
        return ""

    @abstractmethod
    def failure(self, error: ApiError) -> str:
        """The end of a stream that has failed."""

    def _count(self, pieces: Pieces) -> None:
        self._completion_tokens += sum(len(piece.token_ids) for _, piece in pieces)

    def usage(self) -> Usage:
        parsed, progress = self._parsed, self._progress
        reasoning = sum(each.reasoning_tokens for each in progress)
        return Usage(
            sum(map(len, parsed.prompts)),
            sum(each.cached_tokens for each in progress[:: parsed.n]),
            self._completion_tokens,
            # The engine may be ahead of the stream.
            min(reasoning, self._completion_tokens),
        )


class EventExchange(Exchange[P]):
    """For APIs that give one answer, and stream it as events that are named by their `type`."""

    @abstractmethod
    def _whole(self, events: list[Event]) -> Json: ...

    @abstractmethod
    def _stream(self, event: Event) -> Iterable[Json]:
        """The last event is a `Finish`."""

    @abstractmethod
    def _keep_alive(self) -> Iterable[Json]: ...

    @abstractmethod
    def _failure(self, error: ApiError) -> Iterable[Json]: ...

    async def whole(self) -> str:
        pieces = list(enumerate(await self._request_context.outputs()))
        return json.dumps(self._whole(self._events(pieces)))

    async def _chunks(self, pieces: Pieces) -> str:
        return "".join(_named_events(self._stream(event)) for event in self._events(pieces))

    def _ping(self) -> str:
        return _named_events(self._keep_alive())

    def failure(self, error: ApiError) -> str:
        return _named_events(self._failure(error))

    def _events(self, pieces: Pieces) -> list[Event]:
        self._count(pieces)
        return list(coalesce(event for _, piece in pieces for event in events_of(piece)))


def _named_events(bodies: Iterable[Json]) -> str:
    return "".join(f"event: {body['type']}\ndata: {json.dumps(body)}\n\n" for body in bodies)
