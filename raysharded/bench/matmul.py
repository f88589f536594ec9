"""Race the matmuls of one layer against other libraries', on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raysharded.bench import static_decoder
from raysharded.bench.report import Row
from raysharded.checkpoint.quantize import Quantization, import_bitsandbytes
from raysharded.config import Method
from raysharded.kernels.cuda import TritonKernels
from raysharded.kernels.interface import GpuTraits
from raysharded.kernels.quantized import QuantizedWeight
from raysharded.layers.weights import LinearSpec
from raysharded.models.spec import ModelSpec

_DTYPE = torch.bfloat16
_ROTATED_BYTES = 2**29  # Ten times an H100's cache.
_REPLAYS = 5


class Entrant(NamedTuple):
    name: str
    make: Callable[[int, int], tuple[Any, int]]
    """A random weight of so many outputs and inputs, and its bytes."""
    multiply: Callable[[Tensor, Any], Tensor]


def race(
    spec: ModelSpec, rows: list[int], device: torch.device, bandwidth: float, peers: bool
) -> Iterator[Row]:
    """A row's tokens per second are through one layer's matmuls, with one expert."""
    layer = (each for each in spec.weights_by_place[0] if isinstance(each, LinearSpec))
    shapes = [(each.outputs, each.inputs) for each in layer if each.quantizable]
    even = all(inputs % static_decoder.GROUP == 0 for _, inputs in shapes)
    for name, make, multiply in (*_ours(device), *(_peers(device, even) if peers else ())):
        weights, sizes = map(list, zip(*(make(*shape) for shape in shapes), strict=True))
        copies = -(-_ROTATED_BYTES // sum(sizes))
        weights += [make(*shape)[0] for shape in shapes * (copies - 1)]
        for count in rows:
            xs = [torch.randn(count, inputs, dtype=_DTYPE, device=device) for _, inputs in shapes]
            calls = [partial(multiply, *pair) for pair in zip(xs * copies, weights, strict=True)]
            seconds = time_in_a_graph(calls) / copies
            yield Row(name, "matmul", count, count / seconds, sum(sizes) / bandwidth / seconds)


def time_in_a_graph(calls: Sequence[Callable[[], object]]) -> float:
    """Seconds for all, one after another."""
    rounds, graph, times = 4, torch.cuda.CUDAGraph(), []
    for call in calls:
        call()
    with torch.cuda.graph(graph):
        for call in [*calls] * rounds:
            call()
    for _ in range(_REPLAYS):
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        began.record()
        graph.replay()
        ended.record()
        ended.synchronize()
        times.append(began.elapsed_time(ended) / 1000 / rounds)
    return median(times)


def _ours(device: torch.device) -> Iterator[Entrant]:
    def make(method: Method, outputs: int, inputs: int) -> tuple[QuantizedWeight, int]:
        encoding = Quantization(method, static_decoder.GROUP).encoding_for(inputs)
        assert encoding is not None
        weight = QuantizedWeight.empty(encoding, (outputs, inputs), device)
        weight.codes.random_(-(2**15), 2**15)
        weight.scales.uniform_(0.01, 0.02)
        if weight.zeros is not None:
            weight.zeros.random_(16)
        return weight, encoding.nbytes(outputs, inputs)

    kernels = TritonKernels(device, GpuTraits.of(device), 2**27)
    yield Entrant("raysharded int4", partial(make, "int4"), kernels.linear)
    yield Entrant("raysharded nf4", partial(make, "nf4"), kernels.linear)


def _peers(device: torch.device, even: bool) -> Iterator[Entrant]:
    def dense(outputs: int, inputs: int) -> tuple[Tensor, int]:
        return (weight := torch.randn(outputs, inputs, dtype=_DTYPE, device=device)), weight.nbytes

    def int4(outputs: int, inputs: int) -> tuple[static_decoder.TorchInt4, int]:
        return (weight := static_decoder.TorchInt4.random(outputs, inputs, device)), weight.nbytes

    yield Entrant("cuBLAS bfloat16", dense, torch.nn.functional.linear)
    if even:
        yield Entrant("PyTorch int4", int4, static_decoder.multiply)
    if find_spec("bitsandbytes"):
        library = import_bitsandbytes()
        functional, matmul_4bit = library.functional, library.matmul_4bit

        def nf4(outputs: int, inputs: int) -> tuple[Any, int]:
            packed, state = functional.quantize_4bit(dense(outputs, inputs)[0], quant_type="nf4")
            return (packed.t(), state), packed.nbytes + state.absmax.nbytes

        yield Entrant("bitsandbytes nf4", nf4, lambda x, weight: matmul_4bit(x, *weight))
