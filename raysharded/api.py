"""The Python interface."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import aclosing, closing, contextmanager
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self

import numpy as np
import torch

from raysharded.config import LoadOptions, Sampling
from raysharded.engine import streams
from raysharded.engine.prompts import Prompt
from raysharded.engine.request import LogitsRequest, Output
from raysharded.errors import InputError
from raysharded.launch import Blueprint, Runtime

Samplings = Sampling | Sequence[Sampling] | None


@dataclass(frozen=True)
class StageInfo:
    layers: tuple[int, int]
    """[start, end)"""
    device: str
    node: str
    pid: int


class ShardedModel:
    """A model whose layers are spread over Ray actors. Make one with `load`.

    Its methods may be called from several threads and event loops at once, and share one batch.
    A prompt is a string or a list of token ids.
    """

    def __init__(self, _runtime: Runtime) -> None:
        self._runtime = _runtime

    @classmethod
    def load(cls, model: str | PathLike[str] | None = None, **options: Any) -> Self:
        """Load a folder or a hub id. The keywords are the loading options, `config` included."""
        return cls(Blueprint(LoadOptions.resolve(model=model, **options)).start())

    @property
    def stages(self) -> list[StageInfo]:
        ranges = [stage.config.layers for stage in self._runtime.plan.stages]
        return [
            StageInfo((layers.start, layers.stop), seat.device, seat.node, seat.pid)
            for layers, seat in zip(ranges, self._runtime.pipeline.seats, strict=True)
        ]

    @property
    def max_context(self) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return self._runtime.plan.limits.context

    def generate(self, prompts: Iterable[Prompt], sampling: Samplings = None) -> list[Output]:
        """One output per prompt. `sampling` is one for all, or a list with one for each."""
        starters = self._starters(prompts, sampling)
        with closing(streams.stream(self._runtime.engine, starters)) as pieces:
            return [output for _, output in streams.gather(list(pieces))]

    async def agenerate(
        self, prompts: Iterable[Prompt], sampling: Samplings = None
    ) -> list[Output]:
        starters = self._starters(prompts, sampling)
        async with aclosing(streams.astream(self._runtime.engine, starters)) as pieces:
            return [output for _, output in streams.gather([piece async for piece in pieces])]

    def stream(self, prompt: Prompt, sampling: Sampling | None = None) -> Generator[Output]:
        """Pieces of the answer; the last has a `finish_reason`. Closing the stream cancels it."""
        starters = self._starters([prompt], sampling)

        def outputs() -> Generator[Output]:
            with closing(streams.stream(self._runtime.engine, starters)) as pieces:
                yield from (piece for _, piece in pieces)

        return outputs()

    def astream(self, prompt: Prompt, sampling: Sampling | None = None) -> AsyncGenerator[Output]:
        starters = self._starters([prompt], sampling)

        async def outputs() -> AsyncGenerator[Output]:
            async with aclosing(streams.astream(self._runtime.engine, starters)) as pieces:
                async for _, piece in pieces:
                    yield piece

        return outputs()

    def logits(self, prompt: Prompt) -> torch.Tensor:
        """Float32 [tokens, vocabulary], on the CPU."""
        with self._asking_logits(prompt) as answer:
            return torch.from_numpy(answer.result())

    async def alogits(self, prompt: Prompt) -> torch.Tensor:
        with self._asking_logits(prompt) as answer:
            return torch.from_numpy(await asyncio.wrap_future(answer))

    def close(self) -> None:
        """End the stages and free their devices. Requests under way fail."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _starters(self, prompts: Iterable[Prompt], sampling: Samplings) -> list[streams.Starter]:
        listed = [prompts] if isinstance(prompts, str) else list(prompts)
        if listed and isinstance(listed[0], int):
            raise InputError("Give a list of prompts: [[1, 2, 3]] for one prompt of token ids.")
        each = (
            sampling if isinstance(sampling, Sequence) else [sampling or Sampling()] * len(listed)
        )
        if len(each) != len(listed) or not all(isinstance(one, Sampling) for one in each):
            raise InputError("sampling must be a Sampling, or a list with one for each prompt.")
        return [
            self._runtime.starter(self._runtime.prompts.read(prompt), one)
            for prompt, one in zip(listed, each, strict=True)
        ]

    @contextmanager
    def _asking_logits(self, prompt: Prompt) -> Generator[Future[np.ndarray]]:
        answer: Future[np.ndarray] = Future()
        tokens = self._runtime.prompts.read(prompt, room=0)
        request = LogitsRequest(tokens, answer.set_result, answer.set_exception)
        try:
            self._runtime.engine.submit(request)
            yield answer
        finally:
            self._runtime.engine.cancel(request)
