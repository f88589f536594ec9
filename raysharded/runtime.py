"""A loaded model: what the Python API, the server and the benchmark all drive."""

from __future__ import annotations

import atexit
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Protocol

import numpy as np

from raysharded.checkpoint.adapter import Adapter
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import LoadOptions, Sampling
from raysharded.engine.adapters import Adapters
from raysharded.engine.engine import Engine
from raysharded.engine.grammar import Grammars, Guide
from raysharded.engine.pipeline import Fleet, Pipeline
from raysharded.engine.prompts import PromptReader
from raysharded.engine.request import Generation, LogitsRequest, Scoring
from raysharded.engine.streams import Starter
from raysharded.engine.supervisor import Supervisor
from raysharded.planning.plan import Plan


class Run(Protocol):
    training: bool
    """Whether the stages hold progress of it that another pipeline would not have."""

    def end(self) -> None:
        """Save and stop, since the model is about to close."""


class Runtime:
    def __init__(
        self,
        checkpoint: Checkpoint,
        fleet: Fleet,
        engine: Engine,
        replan: Callable[[Runtime, Pipeline], Plan],
        options: LoadOptions,
    ) -> None:
        """`replan` plans for a pipeline that replaces a lost one."""
        self.checkpoint, self._fleet, self.engine = checkpoint, fleet, engine
        self.most_guesses = options.speculate
        self.capacity_seconds = options.placement_timeout
        """How long a training run waits for a lost device."""
        self.adapters = Adapters(engine)
        self.tunings: deque[Run] = deque()
        """The training runs under way, of which the first has its turn."""
        self.tokenizer, self._end_tokens = checkpoint.tokenizer, checkpoint.end_tokens
        self._reader = cache(partial(PromptReader, self.tokenizer, checkpoint.spec.vocabulary))
        self._supervisor = Supervisor(
            fleet, engine, self.adapters, partial(replan, self), checkpoint.files, self._is_training
        )
        # Registered after Ray's own handler, so it runs first.
        atexit.register(self.close)

    @property
    def plan(self) -> Plan:
        return self.engine.lineup.plan

    @property
    def pipeline(self) -> Pipeline:
        return self.engine.lineup.pipeline

    @property
    def recovering(self) -> bool:
        return self._supervisor.attempting

    @property
    def prompts(self) -> PromptReader:
        return self._reader(self.plan.limits.context)

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.prompts.need_tokenizer(), self.prompts.vocabulary, self._end_tokens)

    def starter(
        self,
        prompt: list[int],
        sampling: Sampling,
        adapter: str | None = None,
        guide: Guide | None = None,
        shown: frozenset[int] = frozenset(),
    ) -> Starter:
        """`prompt` comes from `self.prompts`, which has checked it.

        The special tokens in `shown` are spelled out in the text.
        """
        self.prompts.check_ids(sampling.logit_bias)
        context, number = self.plan.limits.context, self.adapters.number(adapter)
        decode = partial(self.tokenizer.decode, shown=shown) if self.tokenizer else None
        given = (prompt, sampling, decode, self._end_tokens, context, number, guide)
        return partial(Generation, *given, most_guesses=self.most_guesses)

    def scorer(self, prompt: list[int], alternatives: int, adapter: str | None) -> Starter:
        return partial(Scoring, prompt, alternatives, self.adapters.number(adapter))

    @contextmanager
    def asking_logits(self, prompt: list[int], adapter: str | None) -> Iterator[Future[np.ndarray]]:
        answer: Future[np.ndarray] = Future()
        number = self.adapters.number(adapter)
        request = LogitsRequest(prompt, number, answer.set_result, answer.set_exception)
        try:
            self.engine.submit(request)
            yield answer
        finally:
            self.engine.cancel(request)

    def load_adapter(self, name: str, where: str, reserved: bool = False) -> None:
        self.engine.check()
        self.adapters.load(
            name, Adapter.open(where, self.checkpoint.spec, self.checkpoint.files), reserved
        )

    def unload_adapter(self, name: str) -> None:
        self.engine.check()
        self.adapters.withdraw(name)()

    def close(self) -> None:
        atexit.unregister(self.close)
        if self.engine.forked:  # A fork must not end its parent's stages.
            return
        try:
            for run in reversed(self.tunings.copy()):
                run.end()
        finally:
            self.engine.close()
            self._fleet.close()
            self._supervisor.join()

    def _is_training(self) -> bool:
        return any(run.training for run in self.tunings.copy())
