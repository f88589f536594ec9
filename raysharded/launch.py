"""From settings to a running engine. Whatever can be refused is refused before Ray starts."""

from __future__ import annotations

import atexit
import logging
import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import torch

from raysharded.checkpoint.adapter import Adapter
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import GIB, LoadOptions, Method, Sampling
from raysharded.engine.adapters import Adapters
from raysharded.engine.engine import Engine
from raysharded.engine.grammar import Grammars, Guide
from raysharded.engine.pipeline import LocalPipeline, Pipeline, assign_gpus
from raysharded.engine.prompts import PromptReader
from raysharded.engine.request import Generation, LogitsRequest, Scoring
from raysharded.engine.streams import Starter
from raysharded.errors import InputError
from raysharded.planning.plan import Plan, check_against_model, make_plan
from raysharded.planning.training import Needs, plan_training
from raysharded.stage.device import DeviceInfo, describe_cpu, describe_gpu
from raysharded.terminal import OnProgress, format_bytes, progress_bar

log = logging.getLogger(__name__)


class Blueprint:
    """A model and its settings, read and checked but not yet loaded."""

    def __init__(self, options: LoadOptions, default_quantize: Method = "nf4") -> None:
        self.options = options
        self.address = options.address or os.environ.get("RAY_ADDRESS")
        self.checkpoint = Checkpoint(options, default_quantize)
        stages = options.stage_count(len(options.gpus or ()))
        check_against_model(self.checkpoint.spec, options, stages)
        self.adapters: dict[str, Adapter] = {}
        self.training: Needs | None = None
        """Set for a model that only trains."""

    def need_context(self, flag: str, tokens: int | None, default: int) -> int:
        """Plan for a measurement over that many tokens, and return how many it is."""
        longest = self.options.max_context or self.checkpoint.spec.context
        tokens = tokens or min(default, longest)
        if not 2 <= tokens <= longest:
            raise InputError(f"{flag} must be from 2 to the context's {longest}, not {tokens}.")
        if self.options.max_context is None:
            self.options = self.options.model_copy(update={"max_context": tokens})
        return tokens

    def open_local_weights(self) -> None:
        self._open(self.checkpoint.weights_are_local)

    def preflight(self) -> PromptReader:
        """Refuse what cannot fit even on idle devices. The real context may be shorter still."""
        checkpoint, ray = self.checkpoint, sys.modules.get("ray")
        self.open_local_weights()
        context = self.options.max_context or checkpoint.spec.context
        local = not self.address and not (ray and ray.is_initialized())
        if local and checkpoint.storage_is_certain:
            context = self._plan_on(self._local_devices(ask_free=False)).limits.context
        return PromptReader(checkpoint.tokenizer, checkpoint.spec.vocabulary, context)

    def plan(self) -> Plan:
        """For GPUs of the budgets' sizes if those are given, else for the devices as they are.

        Weights that are at hand are checked, but none are downloaded.
        """
        self._open(self.checkpoint.weights_are_local, optional=True)
        if budgets := self.options.gpu_memory:
            sizes = enumerate(round(budget * GIB) for budget in budgets)
            return self._plan_on([DeviceInfo("cuda", "GPU", str(i), size) for i, size in sizes])
        if not self.address:
            return self._plan_on(self._local_devices(ask_free=True))
        with closing(self._ray_pipeline()) as pipeline:
            return self._plan_on([seat.info for seat in pipeline.seats])

    def start(self, in_process: bool = False, on_progress: OnProgress | None = None) -> Runtime:
        self.preflight()
        self._open(weights=True)
        began = time.monotonic()
        bar = nullcontext(on_progress) if on_progress else progress_bar("Loading")
        with bar as report:
            pipeline = LocalPipeline(*self._local_seats()) if in_process else self._ray_pipeline()
            try:
                plan = self._plan_on([seat.info for seat in pipeline.seats])
                _log_plan(plan, self.options)
                pipeline.load(plan, self.checkpoint.files, report)
                adapters = Adapters(pipeline, plan, self.adapters)
                log.info("Loaded in %.1f s.", time.monotonic() - began)
                return Runtime(self, plan, pipeline, adapters)
            except BaseException:
                pipeline.close()
                raise

    def _open(self, weights: bool, optional: bool = False) -> None:
        checkpoint, unseen = self.checkpoint, self.checkpoint.files is None
        if weights:
            checkpoint.open_weights(optional)
        if not self.adapters or (unseen and checkpoint.files):
            self.adapters = {
                name: Adapter.open(where, checkpoint.spec, checkpoint.files)
                for name, where in self.options.adapter.items()
            }

    def _plan_on(self, devices: list[DeviceInfo]) -> Plan:
        given = (self.checkpoint.spec, self.checkpoint.storage, self.options, devices)
        if self.training:
            return plan_training(*given, self.training)
        return make_plan(*given, [adapter.ranks for adapter in self.adapters.values()])

    def _stage_count(self, gpus: int) -> int:
        return self.options.stage_count(
            len(self.options.gpus or ()) or min(gpus, self.checkpoint.spec.layers)
        )

    def _local_seats(self) -> tuple[int, list[int]]:
        visible = torch.cuda.device_count()
        stages = self._stage_count(visible)
        return stages, assign_gpus(self.options.gpus, visible, stages)

    def _local_devices(self, ask_free: bool) -> list[DeviceInfo]:
        stages, gpus = self._local_seats()
        return [describe_gpu(gpu, ask_free) for gpu in gpus] or [describe_cpu(cores=1)] * stages

    def _ray_pipeline(self) -> Pipeline:
        from raysharded.cluster import embedded, pipeline, placement

        embedded.connect(self.address)
        stages = self._stage_count(placement.count_gpus())
        return pipeline.RayPipeline(self.options, stages)


class Run(Protocol):
    def end(self) -> None:
        """Save and stop, since the model is about to close."""


class Runtime:
    """A loaded model: what the Python API, the server and the benchmark all drive."""

    def __init__(
        self, blueprint: Blueprint, plan: Plan, pipeline: Pipeline, adapters: Adapters
    ) -> None:
        self.checkpoint = checkpoint = blueprint.checkpoint
        self.plan, self.pipeline, self.adapters = plan, pipeline, adapters
        self.loaded_plan = plan
        """`plan` differs from it while a run trains."""
        self.tunings: deque[Run] = deque()
        """The training runs under way, of which the first has its turn."""
        self.tokenizer, self._end_tokens = checkpoint.tokenizer, checkpoint.end_tokens
        self.prompts = PromptReader(self.tokenizer, checkpoint.spec.vocabulary, plan.limits.context)
        options = blueprint.options
        self.engine = Engine(pipeline, plan, options.step_timeout or 600, options.prefix_cache)
        # Registered after Ray's own handler, so it runs first.
        atexit.register(self.close)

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
        return partial(
            Generation, prompt, sampling, decode, self._end_tokens, context, number, guide
        )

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
        self.adapters.unload(name, self.engine)

    def close(self) -> None:
        atexit.unregister(self.close)
        if self.engine.forked:  # A fork must not end its parent's stages.
            return
        try:
            for run in reversed(self.tunings.copy()):
                run.end()
        finally:
            self.engine.close()
            self.pipeline.close()


def _log_plan(plan: Plan, options: LoadOptions) -> None:
    log.info("%s", plan.headline)
    if options.random_weights:
        log.info("The weights are random, so what the model says means nothing.")
    for index, stage in enumerate(plan.stages):
        config, device = stage.config, stage.device
        log.info(
            "Stage %d: layers %d-%d on %s, %s kernels, %s of %s.",
            *(index, config.layers[0], config.layers[-1], device.name, config.kernels),
            *(format_bytes(stage.peak_bytes), format_bytes(stage.budget_bytes)),
        )
        if device.obstacle and options.kernels == "auto":
            log.warning("Stage %d uses the slower PyTorch kernels: %s.", index, device.obstacle)
        if options.gpu_memory and stage.budget_bytes < round(options.gpu_memory[index] * GIB):
            log.warning(
                "Stage %d has a budget of %s: its device has no more free.",
                *(index, format_bytes(stage.budget_bytes)),
            )
