"""How each of a model's linears is held on a stage. The planner and the loader both go by this."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import NamedTuple

import torch

from raysharded.checkpoint.formats import DENSE
from raysharded.checkpoint.formats.base import Format
from raysharded.checkpoint.formats.settings import Settings
from raysharded.checkpoint.quantize import Quantization
from raysharded.config import Method
from raysharded.kernels.quantized import MXFP4, Encoding, whole_row
from raysharded.layers.weights import LinearSpec
from raysharded.models.spec import ModelSpec

AUTO_METHODS: tuple[Method, ...] = ("none", "int8", "nf4")
"""What `--quantize auto` chooses from, the most exact first."""

_TITLES = {"gptq": "GPTQ", "early gptq": "early GPTQ", "awq": "AWQ"}


class Run(NamedTuple):
    """Neighbouring parts of a linear that are held as one matrix."""

    parts: range
    outputs: int
    encoding: Encoding | None
    ordered: bool


@dataclass(frozen=True)
class Storage:
    formats: dict[str, Format]
    """By the name of the checkpoint's linear. Experts that are all alike have one entry.

    Of the tables, only packed ones have an entry.
    """
    method: str
    label: str
    quantization: Quantization | None = None
    """What makes the encoded matrices, if the checkpoint has them dense."""

    @classmethod
    def quantized(cls, spec: ModelSpec, quantization: Quantization) -> Storage:
        formats = _alike(spec, lambda inputs: Format(quantization.encoding_for(inputs)))
        return cls(formats, quantization.method, str(quantization), quantization)

    @classmethod
    def declared(cls, spec: ModelSpec, settings: Settings) -> Storage:
        """What a checkpoint with these settings usually holds, for when its files are not read."""
        method, size = settings.method or "", settings.group_size or -1
        if method in ("nf4", "fp4", "int8"):
            return cls.quantized(spec, Quantization(method, 0))  # type: ignore[arg-type]
        if method == "mxfp4":  # It is for experts alone.
            formats = {
                name: Format(MXFP4) if linear.num_experts else DENSE
                for linear in spec.linears()
                for name in linear.names
            }
            return cls(formats, method, _describe("MXFP4", spec, formats))
        early = method == "early gptq"
        scale_dtype = torch.float32 if early else torch.float16

        def format_for(inputs: int) -> Format:
            grouped = 0 < size < inputs
            zero_dtype = torch.float32 if early and not grouped else torch.uint8
            group = size if grouped else whole_row(inputs)
            order = b"shuffled" if settings.act_order and grouped else None
            return Format(Encoding(settings.bits, group, scale_dtype, zero_dtype), order)

        formats = _alike(spec, format_for)
        label = _describe(_TITLES.get(method, method), spec, formats)
        return cls(formats, method.removeprefix("early "), label)

    @classmethod
    def found(cls, spec: ModelSpec, formats: dict[str, Format]) -> Storage:
        usual = Counter(type(f) for f in formats.values() if f.encoding).most_common(1)[0][0]
        return cls(formats, usual.method, _describe(usual.title, spec, formats))

    def format(self, linear: LinearSpec, part: int) -> Format:
        """Of an ordinary linear, or of one expert."""
        return (
            self.formats.get(linear.names[part])
            or self.formats[(linear.stack or linear).names[part]]
        )

    def kinds(self, linear: LinearSpec) -> list[tuple[LinearSpec, int]]:
        """Its members, of which one stands for all if they are alike. Each comes with its count."""
        if linear.num_experts and linear.names[0] in self.formats:
            return [(linear.expert(0), linear.num_experts)]
        return [(member, 1) for member in linear.members()]

    def runs(self, linear: LinearSpec) -> list[Run]:
        """For experts, those that all have in common."""
        members = [member for member, _ in self.kinds(linear)]

        def held(part: int) -> list[tuple[Encoding | None, bytes | None]]:
            return [(f.encoding, f.order) for f in (self.format(x, part) for x in members)]

        runs, outputs = [], linear.parts
        for each, group in groupby(range(len(outputs)), key=held):
            first, *rest = group
            parts = range(first, first + 1 + len(rest))
            ordered = any(order for _, order in each)
            runs.append(Run(parts, sum(outputs[part] for part in parts), each[0][0], ordered))
        return runs

    def stackable(self, experts: LinearSpec) -> bool:
        """Whether the experts are alike and aligned, so that one launch can run them all."""
        for part, outputs in enumerate(experts.parts):
            encoding, *others = {self.format(x, part).encoding for x, _ in self.kinds(experts)}
            if others or (encoding and not encoding.tiles_evenly(outputs, experts.inputs)):
                return False
            if encoding and encoding.zero_dtype == torch.float32:
                return False
        return True


def usual_packing(spec: ModelSpec, formats: dict[str, Format]) -> tuple[int, int]:
    """The bits and the group size of most linears: 16 if dense, and -1 without groups."""
    packings: Counter[tuple[int, int]] = Counter()
    for linear in spec.linears():
        alike = linear.names[0] in formats
        names = [name for one in ([linear] if alike else linear.members()) for name in one.names]
        for encoding in filter(None, (formats[name].encoding for name in names)):
            grouped = encoding.group_size < linear.inputs
            packings[encoding.bits, encoding.group_size if grouped else -1] += (
                alike * linear.num_experts or 1
            )
    # A linear that is no wider than a group says nothing about the group size.
    ranked = sorted(packings, key=lambda packing: (packing[1] > 0, packings[packing]))
    return ranked[-1] if ranked else (16, -1)


def _describe(title: str, spec: ModelSpec, formats: dict[str, Format]) -> str:
    bits, size = usual_packing(spec, formats)
    groups = f" in groups of {size}" if size > 0 else ""
    order = " with act-order" if any(each.order for each in formats.values()) else ""
    return f"{title} {bits}-bit{groups}{order}"


def _alike(spec: ModelSpec, format_for: Callable[[int], Format]) -> dict[str, Format]:
    shared = cache(format_for)
    return {
        name: shared(linear.inputs) if linear.quantizable else DENSE
        for linear in spec.linears()
        for name in linear.names
    }
