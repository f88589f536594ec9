"""A stage in a process of its own, which sees one device."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import ray
import torch

from raysharded.checkpoint.tensors import TensorFiles
from raysharded.engine.pipeline import Seat, stage_failure
from raysharded.errors import InputError, RayShardedError
from raysharded.model.linear import Lora
from raysharded.planning.plan import StagePlan
from raysharded.stage import device, device_memory
from raysharded.stage.messages import Step, StepResult
from raysharded.stage.orders import Order
from raysharded.stage.stage import Stage

log = logging.getLogger(__name__)

T = TypeVar("T")


class StageActor:
    """Errors are returned, not raised: they then pass down the chain like any other message."""

    def __init__(self, index: int, on_gpu: bool, forced_gpu: int | None) -> None:
        self._index, self._on_gpu = index, on_gpu
        self._device = torch.device("cuda:0" if on_gpu else "cpu")
        self._loading: Iterator[None] = iter(())
        self._stage: Stage | None = None
        self._meter = device_memory.Meter(self._device)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._gpu = forced_gpu if forced_gpu is not None else visible
        if forced_gpu is not None:
            chosen = visible.split(",")[forced_gpu] if visible else str(forced_gpu)
            os.environ["CUDA_VISIBLE_DEVICES"] = chosen

    def whereabouts(self) -> tuple[str, str | None]:
        """Ray's ids of the node and of this actor."""
        context = ray.get_runtime_context()
        return context.get_node_id(), context.get_actor_id()

    def take_seat(self, rank: int, neighbours: int) -> Seat | RayShardedError:
        """This is stage number `rank` of the `neighbours` on its node."""
        host, node = socket.gethostname(), ray.get_runtime_context().get_node_id()
        if not self._on_gpu:
            cores = share_cores(device.usable_cores(), rank, neighbours)
            device.pin_to_cores(cores)
            return Seat("cpu", host, os.getpid(), device.describe_cpu(len(cores), node))
        if not torch.cuda.is_available():
            return InputError(
                f"Ray reports a GPU on {host}, but PyTorch {torch.__version__} cannot use it. "
                "Install a CUDA build that matches the driver."
            )
        try:
            return Seat(f"cuda:{self._gpu}", host, os.getpid(), device.describe_gpu(0))
        except Exception as error:
            return self._failure(error)

    def assign(self, plan: StagePlan, files: TensorFiles | None) -> None:
        self._loading = self._load(plan, files)

    def load_next(self) -> RayShardedError | None:
        try:
            return next(self._loading, None)
        except Exception as error:
            return self._failure(error)

    def run(self, message: Step | RayShardedError) -> Step | StepResult | RayShardedError:
        if isinstance(message, RayShardedError):
            return message
        return self._call(lambda stage: stage.run(message))

    def set_adapter(self, adapter: int, loras: dict[str, Lora]) -> RayShardedError | None:
        return self._call(lambda stage: stage.set_adapter(adapter, loras))

    def resize_pool(self, blocks: int) -> RayShardedError | None:
        return self._call(lambda stage: stage.resize_pool(blocks))

    @ray.method(num_returns=2)
    def train(self, order: Order, carried: np.ndarray | None) -> tuple[object, object]:
        result = self._call(lambda stage: stage.train(order, carried))
        return (result, None) if isinstance(result, RayShardedError) else result

    def memory_use(self) -> device_memory.MemoryUse:
        return self._meter.read()

    def _load(self, plan: StagePlan, files: TensorFiles | None) -> Iterator[None]:
        if self._on_gpu:
            device_memory.limit(0, plan.allocator_bytes)
        self._stage = Stage(plan.config, self._device)
        yield from self._stage.load(files and files.on_this_node())

    def _call(self, action: Callable[[Stage], T]) -> T | RayShardedError:
        try:
            assert self._stage is not None
            return action(self._stage)
        except Exception as error:
            return self._failure(error)

    def _failure(self, error: Exception) -> RayShardedError:
        log.exception("Stage %d raised", self._index)
        return stage_failure(self._index, error)


def share_cores(cores: list[int], rank: int, stages: int) -> list[int]:
    """Equal shares, so that spare cores do not skew the split; too few cores are shared."""
    each = max(len(cores) // stages, 1)
    first = rank * each % len(cores)
    return cores[first : first + each]
