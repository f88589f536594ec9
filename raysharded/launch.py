"""From settings to a running engine. Whatever can be refused is refused without Ray."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

import torch

from raysharded.checkpoint.adapter import Adapter
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.gguf.choices import ChoiceError, Fit
from raysharded.checkpoint.locate import Locator
from raysharded.checkpoint.quantize import Quantization
from raysharded.checkpoint.records import mixtures
from raysharded.checkpoint.storage import AUTO_METHODS, Storage
from raysharded.checkpoint.vision import Vision
from raysharded.config import GIB, LoadOptions, Method
from raysharded.engine.core import Engine
from raysharded.engine.executor import (
    ActivePlan,
    Executor,
    PipelineDownError,
    WorkerInfo,
    WorkerPool,
    assign_gpus,
    share_out,
)
from raysharded.engine.hosts import PROCESS_BYTES, expected_host, idle_host
from raysharded.engine.local import LocalWorkerPool
from raysharded.engine.plan_log import (
    describe_places,
    log_left_out,
    log_plan,
    warn_of_unused_budget,
)
from raysharded.errors import InputError, StageError
from raysharded.models.spec import ModelSpec
from raysharded.planning.advice import Advisor, Remedy
from raysharded.planning.budget import useful_context
from raysharded.planning.choice import (
    choose_plan,
    helpful_gpus,
    with_mtp_if_room,
    with_tower_if_room,
)
from raysharded.planning.plan import DoesNotFitError, Plan
from raysharded.planning.planner import check_against_model, make_plan
from raysharded.planning.replan import hindering, plan_successor
from raysharded.planning.rollouts import plan_rollouts
from raysharded.planning.training import plan_training
from raysharded.planning.training_memory import Needs
from raysharded.runtime import Runtime
from raysharded.stage.device import DeviceInfo, Host, describe_cpu, describe_gpu, usable_cores
from raysharded.terminal import OnProgress, progress_bar
from raysharded.tokenization.prompts import PromptReader

if TYPE_CHECKING:
    from raysharded.cluster.executor import RayExecutor
    from raysharded.cluster.process_registry import SharedNotes
    from raysharded.cluster.worker_pool import RayWorkerPool

log = logging.getLogger(__name__)

_MOST_UNFIT = 8
_NO_ROOM_FOR_TOWER = (
    "The vision tower is left out to save memory, so the model takes no images. --vision loads it; "
    "`raysharded plan --vision` shows what that costs."
)


class Launcher:
    """A model and its settings, read and checked but not yet loaded."""

    def __init__(
        self,
        options: LoadOptions,
        default_quantize: Method | None = None,
        locate: Locator | None = None,
    ) -> None:
        self.options = options
        self.address = options.address or os.environ.get("RAY_ADDRESS")
        try:
            self.checkpoint = Checkpoint(options, default_quantize, locate)
        except ChoiceError as error:
            can_tell = self._budgets or not self._on_a_cluster
            raise InputError(error.listing(self._fit_of if can_tell else None)) from None
        stages = options.stage_count(0) + options.states_cpu_stage
        check_against_model(self.checkpoint.spec, options, stages)
        self._type_is_checked = False
        self._devices: list[DeviceInfo] = []
        """Those that the last plan could choose from."""
        self.adapters: dict[str, Adapter] = {}
        self.training: Needs | None = None
        """Set for a model that only trains."""
        self.replica = 0
        """Which share of one machine's GPUs or cores it takes, where several run side by side."""
        self.notes: SharedNotes | None = None
        """Through which replicas divide the memory of the nodes that they share."""
        self.agree_on_weights: Callable[[Method], Method] = lambda own: own
        """From the form that suits this replica's devices, the one that all replicas take."""
        self.started_workers: RayWorkerPool | None = None
        """Actors that were started before the checkpoint was opened."""
        self.on_planned: Callable[[Plan], object] = lambda _: None
        """Called before the stages load."""

    def _fit_of(self, model: str) -> Fit:
        """Of another model, as it is stored."""
        options = self.options.model_copy(update={"model": model, "quantize": None})
        launcher = Launcher(options, default_quantize="none")
        try:
            _, plan = launcher._choose(launcher._devices_here(), launcher.checkpoint.storages)
        except DoesNotFitError:
            return Fit.NONE
        if plan.offloads or plan.cpu_layers:
            return Fit.OFFLOADED
        is_short = plan.limits.context < useful_context(launcher.checkpoint.spec, options)
        return Fit.SHORT if is_short else Fit.FULL

    def need_context(self, flag: str, tokens: int | None, default: int) -> int:
        """Plan for a measurement over that many tokens, and return how many it is."""
        spec, stated = self.checkpoint.spec, self.options.max_context
        tokens, longest = (
            tokens or min(default, stated or spec.context),
            stated or spec.longest_context,
        )
        if not 2 <= tokens <= longest:
            raise InputError(f"{flag} must be from 2 to the context's {longest}, not {tokens}.")
        if self.options.max_context is None:
            self.options = self.options.model_copy(update={"max_context": tokens})
        return tokens

    @property
    def _on_a_cluster(self) -> bool:
        """Whether the stages may be on other machines, each of which fetches its own files."""
        if (ray := sys.modules.get("ray")) and ray.is_initialized():
            from raysharded.cluster.nodes import live_nodes

            return len(live_nodes()) > 1 or self.options.num_gpus is not None
        return bool(self.address)

    def open_local_weights(self) -> None:
        self._open(local_only=True)

    def open_weights(self) -> None:
        self.check_type()
        self._open(local_only=False)

    def preflight(self, devices_are_local: bool = False) -> PromptReader:
        self.check_type()
        return self.check_fit(devices_are_local)

    def check_fit(self, devices_are_local: bool = False) -> PromptReader:
        """Refuse what cannot fit even on idle devices. The real context may be shorter still."""
        checkpoint, ray = self.checkpoint, sys.modules.get("ray")
        self.open_local_weights()
        context = self.options.max_context or checkpoint.spec.context
        local = not self.address and not (ray and ray.is_initialized())
        if (local or devices_are_local) and checkpoint.storage_is_certain:
            context = self._plan_if_idle().limits.context
        return checkpoint.prompts(context)

    def _plan_if_idle(self) -> Plan:
        devices, storages = self._local_devices(ask_free=False), [self.checkpoint.storage]
        host = idle_host(self.options.copies)  # Other replicas may be loading already.
        try:
            return self._choose([self._on_host(device, host) for device in devices], storages)[1]
        except InputError:  # The shortfall is to be that of the host as it is.
            return self._choose(devices, storages)[1]

    def plan(self, on_hop: Callable[[float], None] | None = None) -> Plan:
        """For GPUs of the budgets' sizes if those are given, else for the devices as they are.

        Weights that are at hand are checked, but none are downloaded. On a cluster, `on_hop` is
        told the seconds that a step takes to reach a stage.
        """
        self._open(local_only=True, optional=True)
        if self.address and not self._budgets:
            return self._plan_on_cluster(on_hop)
        devices = self._devices_here()
        kept, plan = self._choose(devices, self.checkpoint.storages)
        log_left_out([f"GPU {i} ({d.name})" for i, d in enumerate(devices) if i not in kept])
        self._log_choice(plan)
        warn_of_unused_budget(plan, self.options)
        self._settle_vision(plan)
        return plan

    @property
    def _budgets(self) -> Sequence[float] | None:
        """For GPUs."""
        return self.options.gpu_memory if self.options.num_gpus != 0 else None

    def _devices_here(self) -> list[DeviceInfo]:
        """GPUs of the budgets' sizes if those are given, else this machine's devices."""
        if not (budgets := self._budgets):
            return self._local_devices(ask_free=True)
        gpus = [
            self._as_stated(i, DeviceInfo("cuda", "GPU", str(i), round(budgets[i] * GIB)))
            for i in range(self._stage_count(0))
        ]
        return gpus if self.options.cpu_memory else self._on_this_host(gpus)

    def _on_this_host(self, devices: list[DeviceInfo]) -> list[DeviceInfo]:
        host = expected_host([device.kind for device in devices], self.options.copies)
        return [self._on_host(device, host) for device in devices]

    def _on_host(self, device: DeviceInfo, host: Host | None) -> DeviceInfo:
        """Under `--cpu-memory`, a CPU stage too is held to its pipeline's share of the node."""
        if host and device.kind == "cpu" and any(self.options.cpu_memory or ()):
            device = replace(device, available_bytes=host.available_bytes)
        return replace(device, host=host)

    def plan_for(self, context: int) -> Plan:
        """On the devices of the last plan."""
        options = self.options.model_copy(update={"max_context": context})
        return self._plan_among(self.checkpoint.storages, options, self._devices)[1]

    def remedies(self, context: int) -> list[Remedy]:
        """Options under which the devices of the last plan hold more than that context."""

        def plan_with(
            storages: list[Storage], options: LoadOptions, devices: list[DeviceInfo]
        ) -> Plan:
            return self._plan_among(storages, options, devices)[1]

        spec, storages = self.checkpoint.spec, self.checkpoint.storages
        return Advisor(spec, storages, self.options, self._devices, plan_with).remedies(context)

    def _plan_on_cluster(self, on_hop: Callable[[float], None] | None) -> Plan:
        with closing(self._ray_workers()) as workers:
            executor, plan = self._assemble(workers)
            if on_hop:
                hops = cast("RayExecutor", executor)
                on_hop(hops.time_hop(self.checkpoint.spec.hidden_size * plan.dtype.itemsize))
            return plan

    def check_type(self) -> None:
        """Once, and before any weight is downloaded."""
        if self.checkpoint.runs_on_transformers and not self._type_is_checked:
            from raysharded.self_check import check_type

            def start(options: LoadOptions) -> Runtime:
                return Launcher(options).start(True, lambda *_: None, self_check=False)

            check_type(self.checkpoint.config, start)
        self._type_is_checked = True

    def start(
        self,
        in_process: bool = False,
        on_progress: OnProgress | None = None,
        self_check: bool = True,
    ) -> Runtime:
        self._type_is_checked |= not self_check
        self.preflight()
        self.open_weights()
        began, options = time.monotonic(), self.options
        bar = nullcontext(on_progress) if on_progress else progress_bar("Loading")
        with bar as report, ExitStack() as undo:
            workers: WorkerPool = (
                LocalWorkerPool(*self._local_placement()) if in_process else self._ray_workers()
            )
            undo.callback(workers.close)
            executor, plan = self._assemble(workers)
            log_plan(plan, executor.worker_infos, options)
            self.on_planned(plan)
            executor.load(plan, self.checkpoint.files, report)
            executor.probe()
            patience = max(options.step_seconds(stage.device.kind) for stage in plan.stages)
            engine = Engine(ActivePlan(executor, plan, plan), patience, options.prefix_cache)
            undo.callback(engine.close)
            replan = partial(self._replan, plan)
            runtime = Runtime(self.checkpoint, workers, engine, replan, options)
            undo.callback(runtime.close)
            for name, adapter in self.adapters.items():
                runtime.add_adapter(name, adapter)
            log.info("Loaded in %.1f s.", time.monotonic() - began)
            undo.pop_all()
            return runtime

    def _assemble(self, workers: WorkerPool) -> tuple[Executor, Plan]:
        """The first pipeline. It settles which GPUs are used, and how the weights are held."""
        executor = self._working_stages(workers)
        worker_infos, checkpoint = executor.worker_infos, self.checkpoint
        devices = self._devices_of(worker_infos)
        with self._naming_places(worker_infos):
            kept, plan = self._choose(devices, checkpoint.storages)
            if len(checkpoint.storages) > 1 and (own := plan.storage.quantization):
                self._log_choice(plan, agreed := self.agree_on_weights(own.method))
                checkpoint.choose(replace(own, method=agreed))
                if agreed != own.method:
                    kept, plan = self._choose(devices, checkpoint.storages)
        if self.options.chooses_gpus and worker_infos[0].info.kind == "cuda":
            workers.keep([worker_infos[stage].pp_rank for stage in kept])
        if len(kept) < len(worker_infos):
            log_left_out(
                [
                    describe_places([worker])
                    for i, worker in enumerate(worker_infos)
                    if i not in kept
                ]
            )
        if plan.cpu_layers:
            workers.add_cpu_stage()
            executor = workers.assemble()
            with self._naming_places(executor.worker_infos):  # Its CPU was only assumed so far.
                devices = self._devices_of(executor.worker_infos)
                plan = self._make_plan([plan.storage], self._ranks, self.options, devices)
        elif len(kept) < len(worker_infos):
            executor = workers.assemble()
        warn_of_unused_budget(plan, self.options)
        self._settle_vision(plan)
        return executor, plan

    @contextmanager
    def _naming_places(self, worker_infos: list[WorkerInfo]) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if len({worker.node for worker in worker_infos}) > 1 or self.address:
                error.args = (f"{error} The stages are on {describe_places(worker_infos)}.",)
            raise

    def _working_stages(self, workers: WorkerPool) -> Executor:
        """A GPU that nobody asked for may be too full to start on. It is then left out."""
        failures: list[StageError] = []
        while True:
            try:
                executor = workers.assemble()
            except StageError as error:
                failures.append(error)
                hopeless = not isinstance(error, PipelineDownError) or len(failures) > _MOST_UNFIT
                if hopeless or not self.options.chooses_gpus:
                    raise failures[0] from None
            else:
                for failure in failures:
                    log.warning("A stage did not start. %s", failure)
                return executor

    def _choose(self, devices: list[DeviceInfo], storages: list[Storage]) -> tuple[list[int], Plan]:
        """The indices of the devices to use, and their plan."""
        self._devices = devices
        return self._plan_among(storages, self.options, devices)

    def _plan_among(
        self, storages: list[Storage], options: LoadOptions, devices: list[DeviceInfo]
    ) -> tuple[list[int], Plan]:
        """The plan may have one stage more than it uses of these devices, on a CPU."""
        spec = self.checkpoint.spec

        def best(plan_on: Callable[[list[DeviceInfo]], Plan]) -> tuple[list[int], Plan]:
            if options.chooses_gpus:
                return helpful_gpus(devices, plan_on)
            return list(range(len(devices))), plan_on(devices)

        def with_cpu(gpus: list[DeviceInfo]) -> Plan:
            mixed = [*gpus, self._cpu_after(gpus, options)]
            return self._make_plan(storages[-1:], self._ranks, options, mixed)

        if options.states_cpu_stage and devices[0].kind == "cuda":
            return best(with_cpu)
        may_add_cpu = _allows_cpu_stage(spec, options, devices)
        try:
            kept, plan = best(partial(self._make_plan, storages, self._ranks, options))
        except InputError:
            if may_add_cpu:
                return best(with_cpu)
            raise
        context = plan.limits.context
        if may_add_cpu and not self.training and context < useful_context(spec, options):
            with suppress(InputError):
                return max((kept, plan), best(with_cpu), key=lambda own: own[1].limits.context)
        return kept, plan

    @property
    def _ranks(self) -> list[dict[str, int]]:
        return [adapter.ranks for adapter in self.adapters.values()]

    def _cpu_after(self, gpus: list[DeviceInfo], options: LoadOptions) -> DeviceInfo:
        """Before it has a process: like this machine's, with the memory of the last GPU's node."""
        cpu = describe_cpu(max(len(usable_cores()) // options.copies - len(gpus), 1))
        if host := gpus[-1].host:
            available = max(host.available_bytes - PROCESS_BYTES["cpu"], 0)
            return replace(cpu, available_bytes=available, host=host)
        return replace(cpu, available_bytes=round(max(options.cpu_memory or [0]) * GIB))

    def _devices_of(self, worker_infos: list[WorkerInfo]) -> list[DeviceInfo]:
        """`--bandwidth` is not of a CPU stage that follows GPUs."""
        infos = [self._on_host(worker.info, worker.info.host) for worker in worker_infos]
        return [
            self._as_stated(worker.pp_rank, info) if info.kind == infos[0].kind else info
            for worker, info in zip(worker_infos, infos, strict=True)
        ]

    def _as_stated(self, pp_rank: int, device: DeviceInfo) -> DeviceInfo:
        if not (rates := self.options.bandwidth):
            return device
        return replace(device, bandwidth=1e9 * rates[pp_rank if len(rates) > 1 else 0])

    def _log_choice(self, plan: Plan, agreed: Method | None = None) -> None:
        if len(self.checkpoint.storages) == 1:
            return
        method, tokens = (
            agreed or plan.storage.method,
            useful_context(plan.footprint.spec, self.options),
        )
        goal = "the training" if self.training else f"a context of {tokens} tokens"
        where = " on every replica" * (self.options.copies > 1)
        if method == AUTO_METHODS[-1]:
            reason = f"nothing more exact fits with {goal}{where}"
        else:
            reason = f"it is the most exact form that fits with {goal}{where}"
        log.info("--quantize auto takes %s: %s.", method, reason)

    def _replan(self, first: Plan, runtime: Runtime, executor: Executor) -> Plan:
        last, adapters, worker_infos = (
            runtime.engine.active.loaded_plan,
            runtime.adapters,
            executor.worker_infos,
        )
        options, ranks = self.options, adapters.ranks
        if spare := options.stated_adapters:  # Those loaded later have taken some of that room.
            left = max(first.given_adapters + spare - len(ranks), 0)
            options = options.model_copy(update={"max_adapters": left})

        def anew(options: LoadOptions, devices: list[DeviceInfo]) -> Plan:
            if devices[0].kind != first.stages[0].device.kind:
                raise InputError("A CPU stage does not take over from all GPUs.")
            return self._make_plan([first.storage], ranks, options, devices)

        plan_on = partial(plan_successor, first, last, options, adapters.fit, anew)
        pp_ranks = [worker.pp_rank for worker in worker_infos]
        devices = dict(zip(pp_ranks, self._devices_of(worker_infos), strict=True))
        try:
            plan = plan_on(devices)
        except InputError as error:
            if pp_ranks := hindering(devices, plan_on):
                stages = [
                    stage for stage, worker in enumerate(worker_infos) if worker.pp_rank in pp_ranks
                ]
                places = describe_places([worker_infos[stage] for stage in stages])
                executor.reject(stages, f"The model cannot use {places}. {error}")
                executor.check()
            raise
        changed = [stage.config for stage in plan.stages] != [stage.config for stage in last.stages]
        if changed and runtime.engine.paused.is_set():  # Otherwise it is only a trial.
            log_plan(plan, worker_infos, options)
        return plan

    def _open(self, local_only: bool, optional: bool = False) -> None:
        checkpoint, unseen = self.checkpoint, self.checkpoint.files is None
        if checkpoint.weights_are_local or not local_only:
            checkpoint.open_weights(optional, download=not self._on_a_cluster)
        checkpoint.open_draft_weights(local_only, optional, download=not self._on_a_cluster)
        if not self.adapters or (unseen and checkpoint.files):
            self.adapters = {
                name: Adapter.open(where, checkpoint.spec, checkpoint.files, checkpoint.locate)
                for name, where in self.options.adapter.items()
            }
            for adapter in self.adapters.values():
                self.follow(adapter.quantization, adapter.where)

    def follow(self, trained_on: Quantization | None, adapter: str) -> None:
        """An adapter corrects the weights that it was trained on, so `auto` takes those."""
        if trained_on:
            if len(self.checkpoint.storages) > 1:
                log.info(
                    "--quantize auto takes %s: %s was trained on that.", trained_on.method, adapter
                )
            self.checkpoint.choose(trained_on)

    def _make_plan(
        self,
        storages: list[Storage],
        adapters: Sequence[Mapping[str, int]],
        options: LoadOptions,
        devices: list[DeviceInfo],
    ) -> Plan:
        spec, vision, drafter = (
            self.checkpoint.spec,
            self.checkpoint.vision,
            self.checkpoint.drafter,
        )
        mtp, draft_model = (drafter, None) if drafter and drafter.is_mtp else (None, drafter)
        choose = partial(choose_plan, spec, storages, options, devices)

        def plan_with(tower: Vision | None) -> Plan:
            return choose(
                partial(make_plan, spec, adapters=adapters, vision=tower, drafter=draft_model)
            )

        if needs := self.training:
            if needs.rollouts:
                return choose(partial(plan_rollouts, spec, needs=needs, last_resort=storages[-1]))
            return choose(partial(plan_training, spec, needs=needs))
        if vision is None or self.checkpoint.vision_is_required:
            plain = plan_with(vision)
        else:
            plain = with_tower_if_room(vision, useful_context(spec, options), plan_with)
        if mtp is None:
            return plain
        same = (spec, plain.storage, options, devices, adapters, plain.vision)
        return with_mtp_if_room(plain, options, partial(make_plan, *same, drafter=mtp))

    def _settle_vision(self, plan: Plan) -> None:
        if self.checkpoint.vision and not plan.vision:
            self.checkpoint.drop_vision(_NO_ROOM_FOR_TOWER)
            if not self.training:
                log.info("%s", _NO_ROOM_FOR_TOWER)

    def _stage_count(self, gpus: int) -> int:
        options = self.options
        stages = options.stage_count(min(gpus, self.checkpoint.spec.max_stages * options.copies))
        if options.bandwidth and len(options.bandwidth) not in (1, stages):
            raise InputError(
                "--bandwidth takes one value, or one per stage: "
                f"got {len(options.bandwidth)} for {stages} stage(s)."
            )
        return stages

    def _local_placement(self) -> tuple[int, list[int]]:
        visible = torch.cuda.device_count()
        stages = self._stage_count(visible)
        return stages, assign_gpus(self.options, visible, stages, self.replica)

    def _local_devices(self, ask_free: bool) -> list[DeviceInfo]:
        stages, gpus = self._local_placement()
        cores = len(share_out(usable_cores(), 0, stages * self.options.copies))
        devices = [describe_gpu(gpu, ask_free) for gpu in gpus] or [describe_cpu(cores)] * stages
        return self._on_this_host([self._as_stated(*own) for own in enumerate(devices)])

    def _ray_workers(self) -> RayWorkerPool:
        from raysharded.cluster import embedded, worker_pool

        embedded.connect(self.address)
        stages = self._stage_count(worker_pool.count_gpus())
        started, self.started_workers = self.started_workers, None
        if started and started.stages == stages:
            return started
        if started:  # The model has fewer layers than there are GPUs.
            started.close()
        return worker_pool.RayWorkerPool(self.options, stages, self.replica, self.notes)


def _allows_cpu_stage(spec: ModelSpec, options: LoadOptions, devices: list[DeviceInfo]) -> bool:
    """A mixture offloads its experts instead, and a stated split leaves it no layer."""
    is_dense = not mixtures(spec, range(spec.num_layers))
    is_asked = bool(options.cpu_memory and options.cpu_memory[-1]) and not options.layers
    return is_asked and is_dense and devices[0].kind == "cuda" and len(devices) < spec.max_stages
