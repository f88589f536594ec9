"""The front's end of the channel to its engine."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from raysharded.engine.output import Output, gather
from raysharded.errors import RayShardedError
from raysharded.serving.channel import Channel
from raysharded.serving.engine_protocol import Delivery, EngineState, Method
from raysharded.tokenization.prompts import PromptReader

log = logging.getLogger(__name__)

ENGINE_DIED = "The engine's process died."


@dataclass(slots=True)
class Progress:
    """Of one answer."""

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0


class Answers:
    """One request's answers. Their pieces pile up here until its client can take more."""

    def __init__(self, first: int, prompt_lengths: Sequence[int]) -> None:
        self.numbers = range(first, first + len(prompt_lengths))
        self.progress = [Progress(length) for length in prompt_lengths]
        self.unfinished = len(prompt_lengths)
        self._pieces: list[tuple[int, Output]] = []
        self._error: Exception | None = None
        self._reader: asyncio.Future[None] | None = None

    async def take(self, seconds: float | None = None) -> list[tuple[int, Output]]:
        """What has come since the last call, or else what comes within that time. An error is
        raised once the text before it has been taken."""
        if not (self._pieces or self._error):
            loop = asyncio.get_running_loop()
            self._reader, timer = loop.create_future(), None
            if seconds is not None:
                timer = loop.call_later(seconds, self._wake)
            try:
                await self._reader
            finally:
                if timer:
                    timer.cancel()
        if self._error and not self._pieces:
            raise self._error
        pieces, self._pieces = gather(self._pieces), []
        for _, piece in pieces:
            self.unfinished -= piece.finish_reason is not None
        return pieces

    def add(self, number: int, piece: Output | Exception, cached: int, reasoning: int) -> None:
        if isinstance(piece, Exception):
            self._error = self._error or piece
        elif not self._error:
            progress = self.progress[index := number - self.numbers.start]
            progress.cached_tokens, progress.reasoning_tokens = cached, reasoning
            progress.completion_tokens += len(piece.token_ids)
            self._pieces.append((index, piece))
        self._wake()

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)


class EngineClient:
    """Used from one event loop."""

    def __init__(self, ask_peers: Callable[..., Awaitable[list[Any]]]) -> None:
        """`ask_peers` is how the engine calls those of the other replicas."""
        self.channel = Channel(ENGINE_DIED, on_close=self._disconnected)
        self.channel.handler, self.ask_peers = self, ask_peers
        self.state, self.waiting = EngineState(), 0
        self.loading = (0, 0)
        """The parts that are loaded, and their total."""
        self._prompts: PromptReader | None = None
        self._loaded, self._error = False, RayShardedError(ENGINE_DIED)
        self._has_planned, self._has_settled = asyncio.Event(), asyncio.Event()
        self._answers: dict[int, Answers] = {}
        self._next_number = 0

    async def prompts(self) -> PromptReader:
        """Known before the weights are loaded. Raises why the model cannot be planned."""
        await self._has_planned.wait()
        if self._prompts is None:
            raise self._error
        return self._prompts

    async def wait_until_loaded(self) -> None:
        await self._has_settled.wait()
        if not self._loaded:
            raise self._error

    async def call(self, method: Method, *arguments: Any) -> Any:
        return await self.channel.call(method, *arguments)

    def check(self) -> None:
        """Raises if the engine would refuse a request."""
        if self.state.refuses:
            raise RayShardedError(self.state.trouble)

    def expect(self, prompt_lengths: Sequence[int]) -> Answers:
        """For a call that starts answers, which is given their `numbers`. `release` them."""
        answers = Answers(self._next_number, prompt_lengths)
        self._answers |= dict.fromkeys(answers.numbers, answers)
        self._next_number = answers.numbers.stop
        return answers

    def release(self, answers: Answers) -> None:
        for number in answers.numbers:
            del self._answers[number]
        if answers.unfinished:
            self.channel.notify("cancel", answers.numbers)

    # What the engine notifies.

    def update(self, deliveries: list[Delivery], waiting: int, state: EngineState | None) -> None:
        self.waiting, self.state = waiting, state or self.state
        for delivery in deliveries:
            if answers := self._answers.get(delivery[0]):
                answers.add(*delivery)

    def log(self, level: int, message: str) -> None:
        log.log(level, "%s", message)

    def planned(self, prompts: PromptReader) -> None:
        self._prompts = prompts
        self._has_planned.set()

    def progressed(self, done: int, total: int) -> None:
        self.loading = (done, total)

    def loaded(self) -> None:
        self._loaded = True
        self._has_settled.set()

    def not_loaded(self, error: RayShardedError) -> None:
        if not self._has_settled.is_set():
            self._error = error
        self._has_planned.set()
        self._has_settled.set()

    def _disconnected(self) -> None:
        self.state = replace(self.state, trouble=ENGINE_DIED, refuses=True, failed=True)
        self.not_loaded(RayShardedError(ENGINE_DIED))
        for number, answers in self._answers.items():
            answers.add(number, RayShardedError(ENGINE_DIED), 0, 0)
