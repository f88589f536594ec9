"""Fill a decoder's weights, from files or at random, a few rows at a time."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from raysharded.checkpoint.quantize import BITSANDBYTES_BLOCK, Quantization
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.errors import InputError
from raysharded.kernels.quantized import QuantizedWeight
from raysharded.model.decoder import Decoder, Layer, Linear

_CHUNK_WEIGHTS = 2**22
_BYTES_PER_CHUNK_WEIGHT = 32

Weight = Tensor | QuantizedWeight


def scratch_bytes(largest_matrix: int) -> int:
    return min(largest_matrix, _CHUNK_WEIGHTS) * _BYTES_PER_CHUNK_WEIGHT


def load(decoder: Decoder, files: TensorFiles | None, quantization: Quantization) -> Iterator[None]:
    """Yield after each layer. Without files the weights are random."""
    fill: Callable[[str, Weight], None]
    fill = _fill_randomly if files is None else _FileFiller(files, quantization)
    spec, family = decoder.spec, decoder.spec.family
    embedding, head = f"{family.embedding}.weight", f"{family.head}.weight"
    if spec.tied:
        embedding = head = embedding if files is None else files.tied_name(spec)
    if decoder.embedding is not None:
        fill(embedding, decoder.embedding)
    if decoder.head is not None and decoder.head is not decoder.embedding:
        fill(head, decoder.head)
    if decoder.final_norm is not None:
        fill(f"{family.final_norm}.weight", decoder.final_norm)

    for index, layer in decoder.layers.items():
        assert isinstance(layer, Layer)
        prefix = f"{family.layer}.{index}"
        fill(f"{prefix}.{family.attention_norm}.weight", layer.attention_norm)
        fill(f"{prefix}.{family.mlp_norm}.weight", layer.mlp_norm)
        for role, shape in spec.linears.items():
            linear: Linear = getattr(layer, role)
            start = 0
            for name, outputs in zip(family.linears[role], shape.parts, strict=True):
                fill(f"{prefix}.{name}.weight", _rows(linear.weight, start, start + outputs))
                if linear.bias is not None:
                    fill(f"{prefix}.{name}.bias", linear.bias[start : start + outputs])
                start += outputs
        yield


def _rows(weight: Weight, start: int, stop: int) -> Weight:
    return weight[start:stop] if isinstance(weight, Tensor) else weight.rows(start, stop)


class _FileFiller:
    def __init__(self, files: TensorFiles, quantization: Quantization) -> None:
        self._files, self._quantization = files, quantization

    def __call__(self, name: str, target: Weight) -> None:
        shape = self._files.entries[name].shape
        blocks = max(1, _CHUNK_WEIGHTS // shape[-1] // BITSANDBYTES_BLOCK)
        step = blocks * BITSANDBYTES_BLOCK if len(shape) > 1 else shape[0]
        for start in range(0, shape[0], step):
            rows = self._files.read(name, start, min(start + step, shape[0]))
            part = _rows(target, start, start + len(rows))
            if isinstance(part, Tensor):
                self._check_finite(name, part.copy_(rows))
            else:
                rows = self._check_finite(name, rows.to(part.codes.device))
                part.copy_(self._quantization.apply(rows))

    def _check_finite(self, name: str, rows: Tensor) -> Tensor:
        if not all(bound.isfinite() for bound in rows.aminmax()):
            raise InputError(
                f"{name} in {self._files.source.name} has values that are not finite in "
                f"{rows.dtype}. The file is damaged, or needs a wider --dtype."
            )
        return rows


def _fill_randomly(name: str, target: Weight) -> None:
    """Seeded by name, so that every split holds the same model; scaled to keep values near 1."""
    device = target.device if isinstance(target, Tensor) else target.codes.device
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    if isinstance(target, QuantizedWeight):
        encoding = target.encoding
        spread = 0.5 if encoding.codebook else 2**encoding.bits / 12**0.5
        scale = target.inputs**-0.5 / spread
        target.codes.random_(-(2**15), 2**15, generator=generator)
        target.scales.uniform_(0.5 * scale, 1.5 * scale, generator=generator)
        if target.zeros is not None:
            middle = 2 ** (encoding.bits - 1)
            target.zeros.random_(middle - 1, middle + 1, generator=generator)
    elif target.dim() == 2:
        target.normal_(std=target.shape[1] ** -0.5, generator=generator)
    else:
        target.normal_(0.0 if name.endswith("bias") else 1.0, 0.02, generator=generator)
