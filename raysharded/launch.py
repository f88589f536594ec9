"""From settings to a running engine. Whatever can be refused is refused before Ray starts."""

from __future__ import annotations

import atexit
import logging
import os
import sys
import time
from contextlib import closing, nullcontext
from functools import cached_property, partial

import torch

from raysharded.checkpoint.locate import locate
from raysharded.checkpoint.model_config import read_end_tokens, read_spec
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.checkpoint.tokenizer import Tokenizer
from raysharded.config import GIB, LoadOptions, Sampling
from raysharded.engine.engine import Engine
from raysharded.engine.pipeline import LocalPipeline, Pipeline, assign_gpus
from raysharded.engine.prompts import PromptReader
from raysharded.engine.request import Generation
from raysharded.engine.streams import Starter
from raysharded.errors import InputError
from raysharded.planning.plan import Plan, check_against_model, make_plan
from raysharded.stage.device import DeviceInfo, describe_cpu, describe_gpu
from raysharded.terminal import OnProgress, format_bytes, progress_bar

log = logging.getLogger(__name__)


class Blueprint:
    """A model and its settings, read and checked but not yet loaded."""

    def __init__(self, options: LoadOptions) -> None:
        self.options = options
        self.address = options.address or os.environ.get("RAY_ADDRESS")
        self.source = locate(options.model)
        config = self.source.folder / "config.json"
        if not config.is_file():
            raise InputError(f"{options.model} has no config.json, so it is not a model's folder.")
        self.spec = read_spec(config)
        check_against_model(self.spec, options, options.stage_count(len(options.gpus or ())))

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.open(self.source.folder)

    def open_weights(self) -> TensorFiles | None:
        """Download the weights if need be, and check their headers."""
        if self.options.random_weights:
            return None
        files = TensorFiles.open(self.options.weights or self.source)
        self.spec = files.reconcile(self.spec)
        return files

    def preflight(self) -> PromptReader:
        """Refuse what cannot fit even on idle devices. The real context may be shorter still."""
        context = self.options.max_context or self.spec.context
        ray = sys.modules.get("ray")
        if not self.address and not (ray and ray.is_initialized()):
            context = self._plan_on(self._local_devices(ask_free=False)).limits.context
        return PromptReader(self.tokenizer, self.spec.vocabulary, context)

    def plan(self) -> Plan:
        """For GPUs of the budgets' sizes if those are given, else for the devices as they are."""
        if budgets := self.options.gpu_memory:
            sizes = enumerate(round(budget * GIB) for budget in budgets)
            return self._plan_on([DeviceInfo("cuda", "GPU", str(i), size) for i, size in sizes])
        if not self.address:
            return self._plan_on(self._local_devices(ask_free=True))
        with closing(self._ray_pipeline()) as pipeline:
            return self._plan_on([seat.info for seat in pipeline.seats])

    def start(self, in_process: bool = False, on_progress: OnProgress | None = None) -> Runtime:
        self.preflight()
        files = self.open_weights()
        began = time.monotonic()
        bar = nullcontext(on_progress) if on_progress else progress_bar("Loading")
        with bar as report:
            pipeline = LocalPipeline(*self._local_seats()) if in_process else self._ray_pipeline()
            try:
                plan = self._plan_on([seat.info for seat in pipeline.seats])
                _log_plan(plan, self.options)
                pipeline.load(plan, files, report)
                log.info("Loaded in %.1f s.", time.monotonic() - began)
                return Runtime(self, plan, pipeline)
            except BaseException:
                pipeline.close()
                raise

    def _plan_on(self, devices: list[DeviceInfo]) -> Plan:
        return make_plan(self.spec, self.options, devices)

    def _stage_count(self, gpus: int) -> int:
        return self.options.stage_count(len(self.options.gpus or ()) or min(gpus, self.spec.layers))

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


class Runtime:
    """A loaded model: what the Python API, the server and the benchmark all drive."""

    def __init__(self, blueprint: Blueprint, plan: Plan, pipeline: Pipeline) -> None:
        self.plan, self.pipeline, self.tokenizer = plan, pipeline, blueprint.tokenizer
        self.prompts = PromptReader(self.tokenizer, blueprint.spec.vocabulary, plan.limits.context)
        end_tokens = read_end_tokens(blueprint.source.folder)
        if self.tokenizer and self.tokenizer.end_token is not None:
            end_tokens.add(self.tokenizer.end_token)
        self._end_tokens = frozenset(end_tokens)
        self.engine = Engine(pipeline, plan.limits, blueprint.options.step_timeout)
        # Registered after Ray's own handler, so it runs first.
        atexit.register(self.close)

    def starter(self, prompt: list[int], sampling: Sampling) -> Starter:
        """`prompt` comes from `self.prompts`, which has checked it."""
        context = self.plan.limits.context
        return partial(Generation, prompt, sampling, self.tokenizer, self._end_tokens, context)

    def close(self) -> None:
        atexit.unregister(self.close)
        if self.engine.forked:  # A fork must not end its parent's stages.
            return
        self.engine.close()
        self.pipeline.close()


def _log_plan(plan: Plan, options: LoadOptions) -> None:
    log.info("%s", plan.headline)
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
