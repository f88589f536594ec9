"""Race the matmuls of one layer against other libraries', on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from math import gcd
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raysharded.bench import static_decoder
from raysharded.bench.report import Row
from raysharded.checkpoint.formats import ggml
from raysharded.checkpoint.quantize import Quantization, import_bitsandbytes
from raysharded.checkpoint.random_formats import FLOAT_FORMATS
from raysharded.kernels.cuda import TritonKernels
from raysharded.kernels.encoding import MXFP4, Encoding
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
    spec: ModelSpec,
    rows: list[int],
    device: torch.device,
    bandwidth: float,
    peers: bool,
    only: str | None,
) -> Iterator[Row]:
    """A row's tokens per second are through one layer's matmuls, with one expert.

    All of our formats run, unless `only` names one, which then runs beside int4.
    """
    layer = (each for each in spec.weights_by_place[0] if isinstance(each, LinearSpec))
    shapes = [(each.outputs, each.inputs) for each in layer if each.quantizable]
    even = all(inputs % static_decoder.GROUP == 0 for _, inputs in shapes)
    ours = _ours(device, [inputs for _, inputs in shapes], only)
    for name, make, multiply in (*ours, *(_peers(device, even) if peers else ())):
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


def _encodings(inputs: int) -> dict[str, Encoding | None]:
    """Of every format that suits the width."""
    group = static_decoder.GROUP
    return {
        **{x: Quantization(x, group).encoding_for(inputs) for x in ("int4", "nf4", "int8")},
        **{
            f"GPTQ {bits}-bit": Encoding(bits, group, torch.float16, torch.uint8) for bits in (2, 3)
        },
        **{name: scheme.encoding(inputs) for name, scheme in FLOAT_FORMATS.items()},
        **{
            kind: encoding
            for kind, encoding in ggml.ENCODINGS.items()
            if inputs % ggml.BLOCKS[kind][0] == 0 and encoding != MXFP4
        },
    }


def _ours(device: torch.device, widths: list[int], only: str | None) -> Iterator[Entrant]:
    def make(name: str, outputs: int, inputs: int) -> tuple[QuantizedWeight, int]:
        encoding = _encodings(inputs)[name]
        assert encoding is not None
        weight = QuantizedWeight.empty(encoding, (outputs, inputs), device).random(inputs**-0.5)
        return weight, encoding.nbytes(outputs, inputs)

    kernels, names = TritonKernels(device, GpuTraits.of(device), 2**27), _encodings(gcd(*widths))
    for name in names:
        if only not in names or name in ("int4", only):
            yield Entrant(f"raysharded {name}", partial(make, name), kernels.linear)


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
