"""A stage in a process of its own, which sees one device."""

from __future__ import annotations

import gc
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import ray
import torch

from raysharded.checkpoint.tensors import TensorFiles
from raysharded.cluster import wire
from raysharded.cluster.links import Address
from raysharded.cluster.worker import Neighbours, Worker
from raysharded.engine.executor import PipelineDownError, share_out, stage_failure
from raysharded.errors import InputError, RayShardedError, summary
from raysharded.layers.moe import ExpertReads, expert_reads
from raysharded.layers.packed_loras import PackedLoras, in_pieces
from raysharded.planning.plan import StagePlan
from raysharded.stage import container, device, device_memory, host_memory
from raysharded.stage.config import StageConfig
from raysharded.stage.limits import Pools
from raysharded.stage.model_runner import ModelRunner
from raysharded.stage.step_queue import StepQueue
from raysharded.stage.train_commands import TrainCommand

log = logging.getLogger(__name__)

T = TypeVar("T")
_Fetched = tuple[TensorFiles | None, StageConfig]

_FETCH_POLL_SECONDS = 0.5
# Longer than most rounds of the stages. On a CPU, polling would take a core from the work.
_GPU_ALERT_SECONDS = 0.05


class CoreShare(NamedTuple):
    """A CPU stage's part of its machine."""

    rank: int = 0
    takers: int = 1
    spare: int = 0
    """Cores of that part that it leaves to GPU stages, each of which keeps one busy."""


class StageActor:
    """Errors are returned, not raised: they then pass down the chain like any other message."""

    def __init__(self, pp_rank: int, on_gpu: bool, forced_gpu: int | None) -> None:
        self._pp_rank, self._index, self._on_gpu = pp_rank, pp_rank, on_gpu
        self._device = torch.device("cuda:0" if on_gpu else "cpu")
        self._cores = device.usable_cores()
        self._info: device.DeviceInfo | None = None
        self._files: Future[_Fetched] = Future()
        self._loading: Iterator[None] = iter(())
        self._stage: ModelRunner | None = None
        self._has_loaded = False
        self._meter = device_memory.Meter(self._device)
        self._worker = Worker(self._new_queue, _GPU_ALERT_SECONDS if on_gpu else 0)
        self._gpu = os.environ.get("CUDA_VISIBLE_DEVICES") if forced_gpu is None else forced_gpu
        if forced_gpu is not None:
            device.choose_gpu(forced_gpu)

    def ping(self) -> None:
        pass

    def process(self) -> host_memory.ProcessId:
        return host_memory.this_process()

    def report_memory(self, processes: list[host_memory.ProcessId]) -> host_memory.MemoryReport:
        return host_memory.report(processes)

    def echo(self, data: bytes) -> bytes:
        return data

    def listen(self) -> Address | None:
        try:
            return self._worker.listen(ray.util.get_node_ip_address())
        except OSError:
            log.exception("Stage %d cannot open its link", self._index)
            return None

    def connect(self, neighbours: Neighbours) -> None:
        self._worker.connect(neighbours)

    def set_rank(
        self, index: int, cores: CoreShare
    ) -> tuple[str, int, device.DeviceInfo] | RayShardedError:
        """Its device, its process, and what the device had free before this loaded anything."""
        return self._worker.call(partial(self._set_rank, index, cores))

    def _set_rank(
        self, index: int, cores: CoreShare
    ) -> tuple[str, int, device.DeviceInfo] | RayShardedError:
        self._index = index
        try:
            if self._on_gpu:
                info = device.describe_gpu(0)
                if self._info is None:
                    device_memory.prefer_expandable_segments(self._device)
            else:
                info = device.describe_cpu(self._take_cores(cores), socket.gethostname())
        except InputError as error:
            return error
        except Exception as error:
            return self._failure(error)
        if self._has_loaded and self._info:
            info = replace(info, available_bytes=self._info.available_bytes)
        self._info = info
        return f"cuda:{self._gpu}" if self._on_gpu else "cpu", os.getpid(), info

    def assign(self, plan: StagePlan, files: TensorFiles | None) -> bool | RayShardedError:
        """Start to fetch the weights. What is loaded stays until `unload`."""
        fetched: Future[_Fetched] = Future()
        self._files, config = fetched, plan.config

        def fetch() -> None:
            try:
                own = files and files.fetch_for(config.spec, config.layers)
                fetched.set_result((own, config.fetched()))
            except Exception as error:
                fetched.set_exception(error)

        threading.Thread(target=fetch, daemon=True).start()
        self._loading = self._load(plan)
        return self.has_files()

    def has_files(self) -> bool | RayShardedError:
        if not wait([self._files], _FETCH_POLL_SECONDS).done:
            return False
        error = self._files.exception()
        return stage_failure(self._index, error) if isinstance(error, Exception) else True

    def unload(self) -> None:
        self._worker.unlink()
        self._worker.call(self._unload)

    def load_next(self) -> RayShardedError | None:
        try:
            return self._worker.call(partial(next, self._loading, None))
        except Exception as error:
            return self._worker.call(partial(self._failure, error))

    def reset(self) -> RayShardedError | None:
        self._worker.unlink()
        return self._call(ModelRunner.reset)

    def probe(self) -> RayShardedError | None:
        return self._call(ModelRunner.probe)

    def run(self, *messages: bytes) -> bytes:
        """A step, and the output of the stage before this one or, for the first, any feedback."""
        return wire.encode(*self._worker.run(map(wire.decode, messages)))

    def set_adapter(self, adapter: int, loras: PackedLoras | None) -> RayShardedError | None:
        for piece in in_pieces(loras):
            if error := self._call(partial(ModelRunner.set_adapter, adapter=adapter, loras=piece)):
                return error
        return None

    def resize_pool(self, pools: Pools, expert_slots: int) -> RayShardedError | None:
        return self._call(lambda stage: stage.resize_pool(pools, expert_slots))

    @ray.method(num_returns=2)
    def train(self, command: TrainCommand, carried: np.ndarray | None) -> tuple[object, object]:
        result = self._call(lambda stage: stage.train(command, carried))
        return (result, None) if isinstance(result, RayShardedError) else result

    def expert_reads(self) -> ExpertReads | RayShardedError:
        return self._call(lambda stage: expert_reads(stage.model))

    def memory_use(self) -> device_memory.MemoryUse:
        return self._worker.call(self._meter.read)

    def _take_cores(self, share: CoreShare) -> int:
        if (quota := container.core_quota()) and quota < len(self._cores):
            # Other containers see the same cores, and would all choose the first.
            torch.set_num_threads(threads := max(int(quota) // share.takers - share.spare, 1))
            return threads
        own = share_out(self._cores, share.rank, share.takers)
        device.pin_to_cores(cores := own[: max(len(own) - share.spare, 1)])
        return len(cores)

    def _unload(self) -> None:
        if self._stage:
            self._stage = None
            gc.collect()

    def _load(self, plan: StagePlan) -> Iterator[None]:
        if self._on_gpu:
            torch.cuda.empty_cache()
            device_memory.limit(0, plan.allocator_bytes)
        files, config = self._files.result()
        self._stage, self._has_loaded = ModelRunner(config, self._device), True
        yield from self._stage.load(files)

    def _new_queue(self) -> StepQueue:
        assert self._stage is not None
        return StepQueue(self._stage, self._failure)

    def _call(self, action: Callable[[ModelRunner], T]) -> T | RayShardedError:
        return self._worker.call(partial(self._attempt, action))

    def _attempt(self, action: Callable[[ModelRunner], T]) -> T | RayShardedError:
        try:
            assert self._stage is not None
            return action(self._stage)
        except Exception as error:
            return self._failure(error)

    def _failure(self, error: Exception) -> RayShardedError:
        log.error("Stage %d raised", self._index, exc_info=error)
        if self._on_gpu and self._stage:
            try:
                torch.cuda.synchronize()
            except Exception:  # After some errors, CUDA refuses all further work in a process.
                message = f"Stage {self._index} lost its GPU: {summary(error).rstrip('.')}."
                return PipelineDownError(message, self._pp_rank)
        return stage_failure(self._index, error)
