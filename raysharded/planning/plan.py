"""From a model, its settings and the devices at hand to one configuration per stage."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, replace

import torch

from raysharded.checkpoint.quantize import Quantization
from raysharded.config import GIB, LoadOptions
from raysharded.errors import InputError
from raysharded.kernels.interface import BLOCK_TOKENS, KernelSet, blocks_for
from raysharded.model.spec import ModelSpec
from raysharded.planning.memory import MemoryModel
from raysharded.planning.partition import partition
from raysharded.stage.device import DeviceInfo
from raysharded.stage.stage import Limits, StageConfig
from raysharded.terminal import format_bytes

_STEP_TOKENS = {"cuda": (2048, 1024, 512, 256), "cpu": (512, 256)}
_ACTIVATION_SHARE = 0.02
_CPU_POOL_CONTEXTS = 8
_LEAST_DEFAULT_CONTEXT = 4 * BLOCK_TOKENS


@dataclass(frozen=True)
class StagePlan:
    config: StageConfig
    device: DeviceInfo
    budget_bytes: int
    weight_bytes: int
    kv_bytes: int
    adapter_bytes: int
    workspace_bytes: int
    runtime_bytes: int
    step_read_bytes: int

    @property
    def peak_bytes(self) -> int:
        temporary = self.workspace_bytes + self.runtime_bytes
        return self.weight_bytes + self.kv_bytes + self.adapter_bytes + temporary

    @property
    def allocator_bytes(self) -> int:
        """The part of a GPU budget that PyTorch may use."""
        return self.budget_bytes - self.runtime_bytes


@dataclass(frozen=True)
class Plan:
    stages: list[StagePlan]
    limits: Limits
    dtype: torch.dtype
    quantization: Quantization

    @property
    def headline(self) -> str:
        return (
            f"Weights {self.quantization}, activations {str(self.dtype).removeprefix('torch.')}, "
            f"context {self.limits.context} tokens, KV pool "
            f"{self.limits.kv_blocks * BLOCK_TOKENS} tokens."
        )


def check_against_model(spec: ModelSpec, options: LoadOptions, stages: int) -> None:
    if stages > spec.layers:
        raise InputError(
            f"{stages} stages are too many for a model of {spec.layers} layers: each stage needs "
            f"at least one. Use --stages {spec.layers} or fewer."
        )
    if options.max_context and options.max_context > spec.context:
        raise InputError(
            f"--max-context {options.max_context} is longer than the model's own, {spec.context}."
        )


def make_plan(spec: ModelSpec, options: LoadOptions, devices: list[DeviceInfo]) -> Plan:
    """`devices` has one entry per stage."""
    check_against_model(spec, options, len(devices))
    return _Planner(spec, options, devices).plan()


class _Planner:
    def __init__(self, spec: ModelSpec, options: LoadOptions, devices: list[DeviceInfo]) -> None:
        self._spec, self._options, self._devices = spec, options, devices
        self._budgets = _budgets(options, devices)
        self._kv_cap = None if options.kv_memory is None else round(options.kv_memory * GIB)
        self._dtype = _dtype(options, devices)
        self._quantization = Quantization(options.quantize, options.group_size)
        self._memory = self._memory_models()

    def plan(self) -> Plan:
        context = self._options.max_context or self._longest_context()
        split = self._split(context) if context else None
        if split is None:
            raise self._shortfall()
        pool = min(self._pool(stage, layers, context) for stage, layers in enumerate(split))
        first = self._memory[0]
        limits = Limits(context, pool, first.step_tokens, first.step_sequences)
        stages = [self._stage(stage, layers, limits) for stage, layers in enumerate(split)]
        return Plan(stages, limits, self._dtype, self._quantization)

    def _memory_models(self) -> list[MemoryModel]:
        options = self._options
        models = [
            MemoryModel(
                self._spec,
                self._quantization,
                self._dtype,
                device.kind,
                self._kernels(device),
                step_tokens=0,
                step_sequences=0,
                adapter_ranks=options.max_adapters * options.max_lora_rank,
            )
            for device in self._devices
        ]
        # Long steps prefill faster, but should not crowd out the KV pool.
        affordable = _ACTIVATION_SHARE * min(self._budgets) / models[0].activations_per_token
        choices = _STEP_TOKENS[self._devices[0].kind]
        tokens = next((count for count in choices if count <= affordable), choices[-1])
        tokens = options.step_tokens or max(tokens, options.max_batch)
        sequences = min(options.max_batch, tokens)
        return [replace(model, step_tokens=tokens, step_sequences=sequences) for model in models]

    def _kernels(self, device: DeviceInfo) -> KernelSet:
        if self._options.kernels == "torch" or device.obstacle:
            return "PyTorch"
        if device.kind == "cpu":
            return "AVX2"
        return "PyTorch" if self._dtype == torch.float32 else "Triton"

    def _room(self, stage: int, layers: range) -> int:
        """KV blocks that the stage can hold beside those layers; negative if they do not fit."""
        memory = self._memory[stage]
        room = self._budgets[stage] - memory.without_kv(layers)
        return min(room, self._kv_cap or room) // memory.kv_block(layers)

    def _split(self, context: int) -> list[range] | None:
        def step_time(stage: int, layers: range) -> float | None:
            if self._room(stage, layers) < blocks_for(context):
                return None
            return self._memory[stage].step_cost(layers) / self._devices[stage].speed

        return partition(self._spec.layers, len(self._devices), step_time)

    def _longest_context(self) -> int:
        """0 if not even a short one fits."""
        own = self._spec.context
        if self._split(own):
            return own
        lengths = range(_LEAST_DEFAULT_CONTEXT, own, BLOCK_TOKENS)
        fitting = bisect_left(lengths, True, key=lambda length: self._split(length) is None)
        return lengths[fitting - 1] if fitting else 0

    def _pool(self, stage: int, layers: range, context: int) -> int:
        memory, one_context = self._memory[stage], blocks_for(context)
        wanted = one_context * memory.step_sequences * len(self._devices)
        if memory.device_kind == "cpu" and self._kv_cap is None:
            modest = min(_CPU_POOL_CONTEXTS * one_context, GIB // memory.kv_block(layers))
            wanted = max(modest, one_context)
        return min(self._room(stage, layers), wanted)

    def _stage(self, stage: int, layers: range, limits: Limits) -> StagePlan:
        memory = self._memory[stage]
        graphs = memory.triton and self._options.cuda_graphs
        return StagePlan(
            StageConfig(
                self._spec, self._quantization, self._dtype, limits, layers, memory.kernels, graphs
            ),
            self._devices[stage],
            budget_bytes=self._budgets[stage],
            weight_bytes=memory.weights(layers),
            kv_bytes=limits.kv_blocks * memory.kv_block(layers),
            adapter_bytes=memory.adapters(layers),
            workspace_bytes=memory.workspace(layers),
            runtime_bytes=memory.runtime(layers),
            step_read_bytes=memory.read_per_step(layers),
        )

    def _shortfall(self) -> InputError:
        options, stages = self._options, len(self._devices)
        context = options.max_context or min(_LEAST_DEFAULT_CONTEXT, self._spec.context)
        longest = self._longest_context()
        shorter = f"--max-context {longest} would fit. " if longest else ""

        def kv(stage: int, layers: range) -> int:
            return blocks_for(context) * self._memory[stage].kv_block(layers)

        def need(stage: int, layers: range) -> int:
            return self._memory[stage].without_kv(layers) + kv(stage, layers)

        def lack(stage: int, layers: range) -> int | None:
            if self._kv_cap is not None and kv(stage, layers) > self._kv_cap:
                return None
            return max(need(stage, layers) - self._budgets[stage], 0)

        split = partition(self._spec.layers, stages, lack)
        if split is None:
            least = kv(0, range(-(-self._spec.layers // stages)))
            return InputError(
                f"--kv-memory {format_bytes(self._kv_cap or 0)} is too small: a context of "
                f"{context} tokens needs {format_bytes(least)} per stage. {shorter}".strip()
            )
        needs = [need(stage, layers) for stage, layers in enumerate(split)]
        pairs = list(zip(needs, self._budgets, strict=True))
        short = sum(max(needed - budget, 0) for needed, budget in pairs)
        enough = " ".join(f"{-(-max(pair) // 2**20)}MiB" for pair in pairs)
        return InputError(
            f"The model ({self._quantization}) does not fit in "
            f"{' + '.join(map(format_bytes, self._budgets))} with a context of {context} tokens: "
            f"it is {format_bytes(short)} short. {shorter}Budgets that would fit: --gpu-memory "
            f"{enough} --step-tokens {self._memory[0].step_tokens}."
        )


def _budgets(options: LoadOptions, devices: list[DeviceInfo]) -> list[int]:
    """What was asked for, scaled down where a device has less than its stages' sum."""
    available: dict[str, int] = {}
    for device in devices:
        known = available.get(device.identity, device.available_bytes)
        available[device.identity] = min(known, device.available_bytes)
    if options.gpu_memory:
        asked = [round(size * GIB) for size in options.gpu_memory]
    else:
        asked = [available[device.identity] for device in devices]
    totals: Counter[str] = Counter()
    for device, size in zip(devices, asked, strict=True):
        totals[device.identity] += size
    return [
        min(size, size * available[device.identity] // max(totals[device.identity], 1))
        for device, size in zip(devices, asked, strict=True)
    ]


def _dtype(options: LoadOptions, devices: list[DeviceInfo]) -> torch.dtype:
    lacking = next((device for device in devices if not device.has_bfloat16), None)
    if options.dtype == "bfloat16" and lacking:
        raise InputError(f"{lacking.name} has no bfloat16. Use --dtype float16.")
    if options.dtype:
        return getattr(torch, options.dtype)
    if devices[0].kind == "cpu":
        return torch.float32
    return torch.float16 if lacking else torch.bfloat16
