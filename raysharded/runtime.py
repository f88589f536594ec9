"""A loaded model: what the Python API, the server and the benchmark all drive."""

from __future__ import annotations

import atexit
import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Protocol

import numpy as np

from raysharded.chat.generation import ChatGeneration
from raysharded.chat.prompt import AnswerFormat, ChatPrompt
from raysharded.checkpoint.adapter import Adapter
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import LoadOptions, Sampling
from raysharded.engine.adapters import Adapters
from raysharded.engine.core import Engine
from raysharded.engine.executor import Executor, WorkerPool
from raysharded.engine.grammar import GrammarMatcher, Grammars
from raysharded.engine.recovery import Supervisor
from raysharded.engine.request import Generation, LogitsRequest, Scoring
from raysharded.engine.streams import Starter
from raysharded.planning.plan import Plan
from raysharded.tokenization.images import PromptImage
from raysharded.tokenization.prompts import PromptReader

log = logging.getLogger(__name__)


class Run(Protocol):
    training: bool
    """Whether the stages hold progress of it that another pipeline would not have."""

    def end(self) -> None:
        """Save and stop, since the model is about to close."""


class Runtime:
    def __init__(
        self,
        checkpoint: Checkpoint,
        workers: WorkerPool,
        engine: Engine,
        replan: Callable[[Runtime, Executor], Plan],
        options: LoadOptions,
    ) -> None:
        """`replan` plans for a pipeline that replaces a lost one."""
        self.checkpoint, self._workers, self.engine = checkpoint, workers, engine
        self.capacity_seconds = options.placement_timeout
        """How long a training run waits for a lost device."""
        self.adapters = Adapters(engine)
        self.tunings: deque[Run] = deque()
        """The training runs under way, of which the first has its turn."""
        self.tokenizer, self._end_tokens = checkpoint.tokenizer, checkpoint.end_tokens
        self._sampling_defaults = checkpoint.sampling_defaults
        self._reader = cache(checkpoint.prompts)
        self._supervisor = Supervisor(
            workers,
            engine,
            self.adapters,
            partial(replan, self),
            checkpoint.files,
            self._is_training,
        )
        # Registered after Ray's own handler, so it runs first.
        atexit.register(self.close)

    @property
    def plan(self) -> Plan:
        return self.engine.active.plan

    @property
    def executor(self) -> Executor:
        return self.engine.active.executor

    @property
    def recovering(self) -> bool:
        return self._supervisor.attempting

    @property
    def prompts(self) -> PromptReader:
        return self._reader(self.plan.limits.context)

    def prompts_for(self, adapter: str | None) -> PromptReader:
        self.adapters.number(adapter)
        own = self.adapters.formats.get(adapter) if adapter else None
        return self.prompts.adapted(own) if own else self.prompts

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.prompts.need_tokenizer(), self.prompts.vocabulary, self._end_tokens)

    def starter(
        self,
        prompt: list[int],
        sampling: Sampling,
        adapter: str | None = None,
        matcher: GrammarMatcher | None = None,
        continues_text: bool = True,
        images: tuple[PromptImage, ...] = (),
        answer_format: AnswerFormat | None = None,
    ) -> Starter:
        """`prompt` comes from `self.prompts`, which has checked it.

        An answer to a chat is not one that `continues_text`, so it gets no space before its first
        word. With an `answer_format`, the pieces are `ChatPiece`s.
        """
        reader, tokenizer, decode = self.prompts_for(adapter), self.tokenizer, None
        reader.check_ids([*sampling.logit_bias, *sampling.stop_token_ids])
        if tokenizer:  # A stop string can only match what is spelled out.
            shown = tokenizer.find("\0".join(sampling.stop), tokenizer.special_tokens)
            decode = partial(tokenizer.decode, shown=shown)
        kind: Callable[..., Generation] = Generation
        if answer_format:
            kind = partial(ChatGeneration, answer_format, reader.need_tokenizer())
        return partial(
            kind,
            prompt,
            sampling.with_defaults(self._sampling_defaults),
            decode,
            reader.end_tokens,
            reader.context,
            self.adapters.number(adapter),
            matcher,
            continues_text=continues_text,
            images=images,
        )

    def chat_starter(self, prompt: ChatPrompt, sampling: Sampling, adapter: str | None) -> Starter:
        """This blocks while a grammar compiles."""
        return self.starter(
            prompt.tokens,
            sampling,
            adapter,
            matcher=self.grammars.matcher(prompt.constraint) if prompt.constraint else None,
            continues_text=prompt.continues_text,
            images=prompt.images,
            answer_format=prompt.answer_format,
        )

    def scorer(self, prompt: list[int], alternatives: int, adapter: str | None) -> Starter:
        return partial(Scoring, prompt, alternatives, self.adapters.number(adapter))

    @contextmanager
    def asking_logits(
        self, prompt: list[int], adapter: str | None, images: tuple[PromptImage, ...] = ()
    ) -> Iterator[Future[np.ndarray]]:
        answer: Future[np.ndarray] = Future()
        number = self.adapters.number(adapter)
        request = LogitsRequest(prompt, number, answer.set_result, answer.set_exception, images)
        try:
            self.engine.submit(request)
            yield answer
        finally:
            self.engine.cancel(request)

    def load_adapter(self, name: str, where: str, reserved: bool = False) -> None:
        self.engine.check()
        checkpoint = self.checkpoint
        self.add_adapter(name, Adapter.open(where, checkpoint.spec, checkpoint.files), reserved)

    def add_adapter(self, name: str, adapter: Adapter, reserved: bool = False) -> None:
        own = self.checkpoint.format_of(adapter.prompt_format)
        self.adapters.load(name, replace(adapter, prompt_format=own), reserved)
        trained_on, held = adapter.quantization, self.plan.storage.quantization
        differs = trained_on and held and self.checkpoint.differs_unasked(held, trained_on)
        if trained_on and differs and not self.checkpoint.preset:
            log.warning(
                "The adapter %r was trained on weights that were %s, and these are %s. It is most "
                "accurate with %s.",
                *(name, trained_on, held, trained_on.flags),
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
            if "grammars" in vars(self):
                self.grammars.close()
            self._workers.close()
            self._supervisor.join()

    def _is_training(self) -> bool:
        return any(run.training for run in self.tunings.copy())
