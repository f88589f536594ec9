"""The Python interface."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any, Self

import torch

from raysharded.chat.events import Accumulator
from raysharded.chat.output import ChatOutput
from raysharded.chat.program_format import read_request
from raysharded.chat.prompt import read_chat
from raysharded.config import FinetuneOptions, LoadOptions, NamedAdapter, Sampling
from raysharded.engine import streams
from raysharded.engine.request import Output
from raysharded.errors import InputError
from raysharded.launch import Launcher
from raysharded.runtime import Runtime
from raysharded.tokenization.prompts import Prompt, is_chat
from raysharded.training.eval_dataset import open_eval_dataset
from raysharded.training.files import read_dataset
from raysharded.training.recipe import TrainRequest
from raysharded.training.reward_files import load_rewards
from raysharded.training.row_source import RowSource
from raysharded.training.trainer import OnStep, Trained
from raysharded.tuning import Tuning

Dataset = str | PathLike[str] | Iterable[Mapping[str, Any]]
Messages = Sequence[Mapping[str, Any]]
Samplings = Sampling | Sequence[Sampling] | None


class _ProgramOptions(LoadOptions):
    @property
    def expects_adapters(self) -> bool:
        return True  # Nothing tells whether the program will call `load_adapter`.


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
    A prompt is a string, a list of token ids or a list of chat messages. `adapter` names a loaded
    adapter.
    """

    def __init__(self, _runtime: Runtime) -> None:
        self._runtime = _runtime

    @classmethod
    def load(cls, model: str | PathLike[str] | None = None, **options: Any) -> Self:
        """Load a folder, a GGUF file, a hub id, a GGUF on the hub as `owner/repo:TAG`, or a preset.

        The keywords are the loading options, `config` too.
        """
        return cls(Launcher(_ProgramOptions.resolve(model=model, **options)).start())

    @property
    def stages(self) -> list[StageInfo]:
        executor, _, plan = self._runtime.engine.active
        ranges = [stage.config.layers for stage in plan.stages]
        return [
            StageInfo((layers.start, layers.stop), worker.device, worker.node, worker.pid)
            for layers, worker in zip(ranges, executor.worker_infos, strict=True)
        ]

    @property
    def max_context(self) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return self._runtime.plan.limits.context

    @property
    def adapters(self) -> list[str]:
        """The names of the loaded adapters."""
        return self._runtime.adapters.names

    def generate(
        self, prompts: Iterable[Prompt], sampling: Samplings = None, *, adapter: str | None = None
    ) -> list[Output]:
        """One output per prompt. `sampling` is one for all, or a list with one for each."""
        starters = self._starters(prompts, sampling, adapter)
        with closing(streams.stream(self._runtime.engine, starters)) as pieces:
            return [output for _, output in streams.gather(list(pieces))]

    async def agenerate(
        self, prompts: Iterable[Prompt], sampling: Samplings = None, *, adapter: str | None = None
    ) -> list[Output]:
        starters = self._starters(prompts, sampling, adapter)
        async with aclosing(streams.astream(self._runtime.engine, starters)) as pieces:
            return [output for _, output in streams.gather([piece async for piece in pieces])]

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, *, adapter: str | None = None
    ) -> Generator[Output]:
        """Pieces of the answer; the last has a `finish_reason`. Closing the stream cancels it."""
        starters = self._starters([prompt], sampling, adapter)

        def outputs() -> Generator[Output]:
            with closing(streams.stream(self._runtime.engine, starters)) as pieces:
                yield from (piece for _, piece in pieces)

        return outputs()

    def astream(
        self, prompt: Prompt, sampling: Sampling | None = None, *, adapter: str | None = None
    ) -> AsyncGenerator[Output]:
        starters = self._starters([prompt], sampling, adapter)

        async def outputs() -> AsyncGenerator[Output]:
            async with aclosing(streams.astream(self._runtime.engine, starters)) as pieces:
                async for _, piece in pieces:
                    yield piece

        return outputs()

    def chat(
        self,
        messages: Messages,
        sampling: Sampling | None = None,
        *,
        adapter: str | None = None,
        **options: Any,
    ) -> ChatOutput:
        """The answer, with its reasoning and tool calls apart.

        `messages` and the other keywords, such as `tools`, `tool_choice`, `response_format` and
        `reasoning_effort`, are those of OpenAI's chat completions. A part of a message may also be
        `{"type": "image", "image": …}`, with a path, a file's bytes or a Pillow image. Unless
        `sampling` sets `max_tokens`, the answer may fill the context.
        """
        starter = self._chat_starter(messages, sampling, adapter, options)
        with closing(streams.stream(self._runtime.engine, [starter])) as pieces:
            [(_, output)] = streams.gather(list(pieces))
        return ChatOutput.of(output)

    async def achat(
        self,
        messages: Messages,
        sampling: Sampling | None = None,
        *,
        adapter: str | None = None,
        **options: Any,
    ) -> ChatOutput:
        starter = await asyncio.to_thread(self._chat_starter, messages, sampling, adapter, options)
        async with aclosing(streams.astream(self._runtime.engine, [starter])) as pieces:
            [(_, output)] = streams.gather([piece async for piece in pieces])
        return ChatOutput.of(output)

    def chat_stream(
        self,
        messages: Messages,
        sampling: Sampling | None = None,
        *,
        adapter: str | None = None,
        **options: Any,
    ) -> Generator[ChatOutput]:
        """Pieces of `chat`'s answer. Each tool call comes whole, in one of them."""
        starter, accumulator = (
            self._chat_starter(messages, sampling, adapter, options),
            Accumulator(),
        )

        def outputs() -> Generator[ChatOutput]:
            with closing(streams.stream(self._runtime.engine, [starter])) as pieces:
                yield from (ChatOutput.of(piece, accumulator) for _, piece in pieces)

        return outputs()

    async def achat_stream(
        self,
        messages: Messages,
        sampling: Sampling | None = None,
        *,
        adapter: str | None = None,
        **options: Any,
    ) -> AsyncGenerator[ChatOutput]:
        starter = await asyncio.to_thread(self._chat_starter, messages, sampling, adapter, options)
        async with aclosing(streams.astream(self._runtime.engine, [starter])) as pieces:
            accumulator = Accumulator()
            async for _, piece in pieces:
                yield ChatOutput.of(piece, accumulator)

    def logits(self, prompt: Prompt, *, adapter: str | None = None) -> torch.Tensor:
        """Float32 [tokens, vocabulary], on the CPU."""
        tokens = self._runtime.prompts_for(adapter).read(prompt, room=0)
        with self._runtime.asking_logits(tokens, adapter) as answer:
            return torch.from_numpy(answer.result())

    async def alogits(self, prompt: Prompt, *, adapter: str | None = None) -> torch.Tensor:
        tokens = self._runtime.prompts_for(adapter).read(prompt, room=0)
        with self._runtime.asking_logits(tokens, adapter) as answer:
            return torch.from_numpy(await asyncio.wrap_future(answer))

    def load_adapter(self, name: str, path: str | PathLike[str]) -> None:
        """Load a PEFT LoRA adapter from a folder or a hub id, while other requests go on."""
        checked = NamedAdapter(name=name, path=path)
        self._runtime.load_adapter(checked.name, checked.path)

    async def aload_adapter(self, name: str, path: str | PathLike[str]) -> None:
        await asyncio.to_thread(self.load_adapter, name, path)

    def unload_adapter(self, name: str) -> None:
        """Requests under way keep the adapter. This returns once they end and its room is free."""
        self._runtime.unload_adapter(name)

    async def aunload_adapter(self, name: str) -> None:
        await asyncio.to_thread(self.unload_adapter, name)

    def finetune(
        self,
        dataset: Dataset,
        output: str | PathLike[str],
        *,
        adapter: str | PathLike[str] | None = None,
        name: str | None = None,
        on_step: OnStep | None = None,
        **options: Any,
    ) -> Trained:
        """Train a LoRA adapter into the folder `output`, while other requests go on.

        `dataset` is a file, a hub dataset or the rows themselves. `adapter` is one to start from,
        loaded or not. With `name`, the result is loaded under it. `on_step` gets each entry of
        the log. The other keywords are the training options; `reward` takes functions too. An
        interrupt saves first.
        """
        return self._start_tuning(dataset, output, adapter, name, on_step, options).wait()

    async def afinetune(
        self,
        dataset: Dataset,
        output: str | PathLike[str],
        *,
        adapter: str | PathLike[str] | None = None,
        name: str | None = None,
        on_step: OnStep | None = None,
        **options: Any,
    ) -> Trained:
        """Cancelling it saves first."""
        start = partial(self._start_tuning, dataset, output, adapter, name, on_step, options)
        starting = asyncio.ensure_future(asyncio.to_thread(start))
        try:
            tuning = await asyncio.shield(starting)
        except asyncio.CancelledError:
            with suppress(Exception):
                (await starting).stop()
            raise
        return await tuning.await_end()

    def close(self) -> None:
        """End the stages and free their devices. Requests under way fail; training saves first."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_tuning(
        self,
        dataset: Dataset,
        output: str | PathLike[str],
        adapter: str | PathLike[str] | None,
        name: str | None,
        on_step: OnStep | None,
        settings: dict[str, Any],
    ) -> Tuning:
        if not isinstance(dataset, PathLike | Iterable) or not output:
            raise InputError("finetune takes a dataset (a file, or rows) and an output folder.")
        given = settings.get("eval_dataset")
        are_rows = isinstance(given, Iterable) and not isinstance(given, str)
        eval_rows = settings.pop("eval_dataset") if are_rows else None
        if isinstance(dataset, str | PathLike):
            options = FinetuneOptions.layered(settings, {"dataset": dataset, "output": output})
            records = read_dataset(options)
        else:
            options = FinetuneOptions.layered(settings, {"output": output})
            records = read_dataset(options, dataset)
        start = adapter and self._runtime.adapters.sources.get(str(adapter), str(adapter))
        train_request = TrainRequest(
            options,
            start=start or None,
            tensorboard=options.tensorboard,
            eval_dataset=open_eval_dataset(options, eval_rows),
            rewards=load_rewards(options.reward),
        )
        tokenize = RowSource(records, options).tokenize
        return Tuning.of(self._runtime, train_request, tokenize, output, name, on_step)

    def _starters(
        self, prompts: Iterable[Prompt], sampling: Samplings, adapter: str | None
    ) -> list[streams.Starter]:
        listed = [prompts] if isinstance(prompts, str) else list(prompts)
        if listed and isinstance(listed[0], int | Mapping):
            raise InputError(
                "Give a list of prompts: [[1, 2, 3]] for one of token ids or messages."
            )
        each = (
            sampling if isinstance(sampling, Sequence) else [sampling or Sampling()] * len(listed)
        )
        if len(each) != len(listed) or not all(isinstance(one, Sampling) for one in each):
            raise InputError("sampling must be a Sampling, or a list with one for each prompt.")
        runtime = self._runtime
        reader = runtime.prompts_for(adapter)
        return [
            runtime.starter(reader.read(prompt), one, adapter, continues_text=not is_chat(prompt))
            for prompt, one in zip(listed, map(_checked, each), strict=True)
        ]

    def _chat_starter(
        self,
        messages: Messages,
        sampling: Sampling | None,
        adapter: str | None,
        options: dict[str, Any],
    ) -> streams.Starter:
        if not isinstance(sampling, Sampling | None):
            raise InputError("sampling must be a Sampling.")
        prompt = read_chat(self._runtime.prompts_for(adapter), read_request(messages, options))
        sampling = _checked(sampling or Sampling(), max_tokens=None)
        return self._runtime.chat_starter(prompt, sampling, adapter)


def _checked(sampling: Sampling, **defaults: Any) -> Sampling:
    """It may come from `model_copy`, which checks nothing."""
    return Sampling(**defaults | {n: getattr(sampling, n) for n in sampling.model_fields_set})
