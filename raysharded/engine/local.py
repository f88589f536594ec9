"""Stages that are called one after another in this process: for tests, and to time without hops."""

from __future__ import annotations

import gc
import os
import socket
import threading
import weakref
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from raysharded.checkpoint.tensors import TensorFiles
from raysharded.engine.executor import Executor, WorkerInfo, settle, stage_failure
from raysharded.engine.hosts import host_in_process
from raysharded.layers.moe import ExpertReads, expert_reads
from raysharded.layers.packed_loras import PackedLoras, in_pieces
from raysharded.planning.plan import Plan
from raysharded.protocol import Feedback, LateMasks, ModelOutput, SchedulerOutput
from raysharded.stage import device_memory
from raysharded.stage.device import cuda_ordinal, describe_cpu, describe_gpu, usable_cores
from raysharded.stage.model_runner import ModelRunner
from raysharded.stage.step_queue import StepQueue
from raysharded.stage.train_commands import TrainCommand
from raysharded.terminal import OnProgress


class LocalWorkerPool:
    def __init__(self, stages: int, gpus: list[int]) -> None:
        self._stages, self._gpus = stages, gpus
        self._executor: LocalExecutor | None = None

    def assemble(self) -> Executor:
        self.close()
        self._executor = LocalExecutor(self._stages, self._gpus)
        return self._executor

    def keep(self, pp_ranks: Collection[int]) -> None:
        self._stages, self._gpus = len(pp_ranks), [self._gpus[pp_rank] for pp_rank in pp_ranks]

    def add_cpu_stage(self) -> None:
        self._stages += 1

    def can_grow(self) -> bool:
        return False

    def close(self) -> None:
        if self._executor:
            self._executor.close()


class LocalExecutor(Executor):
    def __init__(self, stages: int, gpus: list[int]) -> None:
        """The first stages are on the `gpus`, and any others on the CPU."""
        on_cpu, node = stages - len(gpus), socket.gethostname()
        infos = [describe_gpu(gpu) for gpu in gpus]
        infos += [describe_cpu(len(usable_cores()))] * on_cpu if on_cpu else []
        host = host_in_process([info.kind for info in infos])
        gpus = list(map(cuda_ordinal, gpus))
        cards = [torch.device("cuda", gpu) for gpu in gpus]
        self._devices = cards + [torch.device("cpu")] * on_cpu
        self.worker_infos = [
            WorkerInfo(str(device), node, os.getpid(), replace(infos[pp_rank], host=host), pp_rank)
            for pp_rank, device in enumerate(self._devices)
        ]
        self._gpus = gpus
        self.stages: list[ModelRunner] = []
        self._answers: dict[int, Future[ModelOutput]] = {}
        self._meters = [device_memory.Meter(device) for device in self._devices]
        self._busy, self._next = threading.Lock(), threading.Lock()

    def load(self, plan: Plan, files: TensorFiles | None, on_progress: OnProgress) -> None:
        for gpu in set(self._gpus):
            sharing = [s for s, its in zip(plan.stages, self._gpus, strict=False) if its == gpu]
            torch.cuda.reset_peak_memory_stats(gpu)
            held = torch.cuda.memory_reserved(gpu)
            device_memory.limit(gpu, held + sum(stage.allocator_bytes for stage in sharing))
        done, total = 0, sum(stage.config.load_parts for stage in plan.stages)
        for stage_plan, device in zip(plan.stages, self._devices, strict=True):
            with _on(device):
                self.stages.append(ModelRunner(stage_plan.config, device))
                for _ in self.stages[-1].load(files):
                    done += 1
                    on_progress(done, total)

    def submit(self, step: SchedulerOutput) -> Future[ModelOutput]:
        answer = self._answers[step.number] = Future()
        for queue in self._queues:
            queue.put(step.number, step)
        self._run()
        return answer

    def send_masks(self, number: int, masks: LateMasks) -> None:
        self._queues[-1].put(number, masks)
        self._run()

    def probe(self) -> None:
        for index in range(len(self.stages)):
            with self._turn(index) as stage:
                stage.probe()

    @cached_property
    def _queues(self) -> list[StepQueue]:
        return [StepQueue(stage, partial(stage_failure, i)) for i, stage in enumerate(self.stages)]

    def _run(self) -> None:
        """All that can be run."""
        queues, moved = self._queues, True
        while moved:
            moved = False
            for index, queue in enumerate(queues):
                with self._turn(index):
                    outputs = list(queue.drain())
                for number, output in outputs:
                    if queue is not queues[-1]:
                        assert not isinstance(output, ModelOutput)
                        queues[index + 1].put(number, output)
                        continue
                    queues[0].put(number, Feedback.of(output))
                    settle(self._answers.pop(number), output)
                    moved = bool(self._answers)

    def silent_stage(self) -> int | None:
        return None

    def adapters_on(self, stage: int) -> set[int]:
        return set()

    def set_adapter(self, stage: int, adapter: int, loras: PackedLoras | None) -> None:
        for piece in in_pieces(loras):
            with self._turn(stage) as own:
                own.set_adapter(adapter, piece)

    def resize_pool(self, plan: Plan) -> None:
        for index, own in enumerate(plan.stages):
            with self._turn(index) as stage:
                stage.resize_pool(plan.limits.pools, own.expert_slots)

    def train(
        self, stage: int, command: TrainCommand, carried: Any = None
    ) -> tuple[Future[Any], Any]:
        future: Future[Any] = Future()
        with self._turn(stage) as own:
            answer, carried = own.train(command, carried)
        future.set_result(answer)
        return future, carried

    @contextmanager
    def _turn(self, index: int) -> Iterator[ModelRunner]:
        self.check()
        with self._next:  # A lock alone would go straight back to the thread that released it.
            self._busy.acquire()
        try:
            with _on(self._devices[index]):
                yield self.stages[index]
        except Exception as error:
            raise stage_failure(index, error) from None
        finally:
            self._busy.release()

    def expert_reads(self, stage: int) -> ExpertReads:
        with self._turn(stage) as own:
            return expert_reads(own.model)

    def memory_use(self) -> list[device_memory.MemoryUse | None]:
        alone = len(self._devices) == len(set(self._devices))
        return [meter.read() if alone else None for meter in self._meters]

    def close(self) -> None:
        runners = [weakref.ref(stage) for stage in self.stages]
        offloads = any(stage.offloaded for stage in self.stages)
        self.stages.clear()
        vars(self).pop("_queues", None)
        # A step that was under way, or the traceback of one that failed, keeps a runner in a cycle.
        # Pinned memory is too dear to leave to any cycle.
        if offloads or any(runner() for runner in runners):
            gc.collect()
        for gpu in set(self._gpus):
            device_memory.limit(gpu, None)
        if self._gpus:
            torch.cuda.empty_cache()


def _on(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
