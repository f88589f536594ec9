"""What the engine needs from a row of stages, and from whoever provides such rows."""

from __future__ import annotations

import socket
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from raysharded.checkpoint.tensors import TensorFiles
from raysharded.config import LoadOptions
from raysharded.errors import InputError, RayShardedError, StageError, summary
from raysharded.layers.moe import ExpertReads
from raysharded.layers.packed_loras import PackedLoras
from raysharded.planning.plan import Plan
from raysharded.protocol import LateMasks, ModelOutput, SchedulerOutput
from raysharded.stage.device import DeviceInfo
from raysharded.stage.device_memory import MemoryUse
from raysharded.stage.train_commands import TrainCommand
from raysharded.terminal import OnProgress

T = TypeVar("T")


class PipelineDownError(StageError):
    """A stage is gone, so no later call on its pipeline can succeed."""

    def __init__(self, message: str, stage: int | None = None) -> None:
        super().__init__(message)
        self.stage = stage


class Handover(PipelineDownError):
    """Nothing was lost: a pipeline makes way for a better one."""


@dataclass(frozen=True)
class WorkerInfo:
    """Where a stage runs."""

    device: str
    node: str
    pid: int
    info: DeviceInfo
    pp_rank: int
    """Its place among the stages that were asked for, some of which may have lost their device."""


class Executor(ABC):
    """Every stage runs steps in the order in which they were submitted. That lets a prompt's
    chunks follow each other closely, and a KV block be reused while a step still reads it.

    An executor never changes its stages. Once it is down, its worker pool makes another.
    """

    worker_infos: list[WorkerInfo]
    down: PipelineDownError | None = None
    lookahead = 0
    """1 if the last stage hands its tokens straight to the first, so that a request's next step
    may be submitted before they are known."""

    def abandon(self, cause: PipelineDownError) -> None:
        self.down = self.down or cause

    def reject(self, stages: list[int], reason: str) -> None:
        """The worker pool should do without their devices for a while."""
        self.abandon(PipelineDownError(reason))

    def check(self) -> None:
        if self.down:
            raise type(self.down)(str(self.down), self.down.stage)

    @abstractmethod
    def load(self, plan: Plan, files: TensorFiles | None, on_progress: OnProgress) -> None:
        """A stage that already has its part of the plan keeps it, and only ends its training."""

    @abstractmethod
    def probe(self) -> None:
        """Raises unless every stage works."""

    @abstractmethod
    def submit(self, step: SchedulerOutput) -> Future[ModelOutput]:
        """The future fails with `StageError`, or `PipelineDownError` if nothing more will work."""

    @abstractmethod
    def send_masks(self, number: int, masks: LateMasks) -> None:
        """For the step with that number, which `awaits_masks`. Only with a lookahead."""

    @abstractmethod
    def silent_stage(self) -> int | None:
        """The first stage that does not answer, if one can be told."""

    @abstractmethod
    def adapters_on(self, stage: int) -> set[int]:
        """Those that it may have kept from an earlier pipeline."""

    @abstractmethod
    def set_adapter(self, stage: int, adapter: int, loras: PackedLoras | None) -> None:
        """Give a stage its share of an adapter, between two steps. None removes it."""

    @abstractmethod
    def resize_pool(self, plan: Plan) -> None:
        """Give every stage's KV pools and cache of experts that plan's sizes, after the steps in
        flight."""

    @abstractmethod
    def train(
        self, stage: int, command: TrainCommand, carried: Any = None
    ) -> tuple[Future[Any], Any]:
        """The stage's answer, and a handle on the tensor that it makes for a neighbour. Given as
        `carried`, that tensor goes there without passing through this process."""

    @abstractmethod
    def expert_reads(self, stage: int) -> ExpertReads:
        """Between two steps."""

    @abstractmethod
    def memory_use(self) -> list[MemoryUse | None]:
        """Of each stage on its device, where that can be told apart."""


class WorkerPool(Protocol):
    """The devices and processes of one model, which outlive its pipelines."""

    def assemble(self) -> Executor:
        """From the stages that still work, and empty ones on whatever devices can be had."""

    def keep(self, pp_ranks: Collection[int]) -> None:
        """Give up the devices of all other stages for good."""

    def add_cpu_stage(self) -> None:
        """After the GPUs' stages, in every pipeline from now on. `keep` comes first."""

    def can_grow(self) -> bool:
        """Whether there is a device for a stage that the last pipeline had to do without."""

    def close(self) -> None: ...


class ActivePlan(NamedTuple):
    """A pipeline with its plan, so that no reader pairs one with another's."""

    executor: Executor
    loaded_plan: Plan
    plan: Plan
    """It differs from the loaded one while a run trains."""


def stage_failure(index: int, error: Exception) -> RayShardedError:
    if isinstance(error, InputError):
        return error
    if isinstance(error, torch.OutOfMemoryError):
        return StageError(
            f"Stage {index} ran out of GPU memory. If another program shares that GPU, leave it "
            f"room with --gpu-memory. {summary(error)}"
        )
    return StageError(f"Stage {index} failed with {type(error).__name__}: {summary(error)}")


def settle(future: Future[Any], answer: object) -> None:
    """Stages return their errors."""
    if isinstance(answer, RayShardedError):
        future.set_exception(answer)
    else:
        future.set_result(answer)


def share_out(items: Sequence[T], rank: int, takers: int) -> list[T]:
    """Equal shares, so that spare items do not skew a split; too few items are shared."""
    each = max(len(items) // takers, 1)
    first = rank * each % len(items)
    return list(items[first : first + each])


def spread(items: Sequence[T], stages: int) -> list[T]:
    """One for each stage. Where stages outnumber them, neighbours share one."""
    used = items[:stages]
    return [used[stage * len(used) // stages] for stage in range(stages)] if used else []


def assign_gpus(options: LoadOptions, visible: int, stages: int, replica: int = 0) -> list[int]:
    """One of this machine's GPUs for each stage, or none at all."""
    chosen, copies, host = options.gpus, options.copies, socket.gethostname()
    if chosen and max(chosen) >= visible:
        raise InputError(f"--gpus names GPU {max(chosen)}, but {visible} GPU(s) are visible.")
    if options.num_gpus is not None:
        if (wanted := options.num_gpus * copies) > visible:
            each = f" for {copies} replicas" if copies > 1 else ""
            raise InputError(f"--num-gpus needs {wanted} GPU(s){each}, but {host} has {visible}.")
        visible = wanted
    gpus = chosen or range(visible)
    if 0 < len(gpus) < copies and not options.gpu_memory:
        raise InputError(
            f"{copies} replicas would share {len(gpus)} GPU(s), and the first would take all the "
            "memory. Give each stage a budget with --gpu-memory."
        )
    return spread(share_out(gpus, replica, copies), stages) if gpus else []
