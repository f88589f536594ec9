"""How each of a model's linears is held on a stage. The planner and the loader both go by this."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple

import torch

from raysharded.checkpoint.formats import DENSE
from raysharded.checkpoint.formats.base import Format
from raysharded.checkpoint.formats.settings import Settings
from raysharded.checkpoint.labels import describe
from raysharded.checkpoint.quantize import REST, Quantization, Rounded, label_with_rest
from raysharded.checkpoint.random_formats import random_formats
from raysharded.config import Method
from raysharded.kernels.encoding import Encoding
from raysharded.layers.weights import LinearSpec, TensorSpec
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

    Of the tables, only packed ones need an entry.
    """
    method: str
    label: str
    quantization: Quantization | None = None
    """What makes the encoded matrices, if the checkpoint has them dense."""
    packs_rest: bool = False

    @classmethod
    def quantized(cls, spec: ModelSpec, quantization: Quantization) -> Storage:
        main = replace(quantization, packs_rest=False)
        rounded = cache(partial(Rounded.by, main))
        formats = {
            name: rounded(linear.inputs) if linear.quantizable else DENSE
            for linear in spec.linears()
            for name in linear.names
        }
        storage = cls(formats, main.method, str(main), main)
        return storage.with_rest_packed(spec) if quantization.packs_rest else storage

    @classmethod
    def random(cls, spec: ModelSpec, name: str) -> Storage:
        formats = random_formats(spec, name)
        return cls(formats, name, describe(spec, formats))

    @classmethod
    def declared(cls, spec: ModelSpec, settings: Settings) -> Storage:
        """What a checkpoint with these settings usually holds, for when its files are not read."""
        method = settings.method or ""
        if method in ("nf4", "fp4", "int8"):
            return cls.quantized(spec, Quantization(method, 0))  # type: ignore[arg-type]

        def format_for(name: str, inputs: int) -> Format:
            encoding = settings.encoding_for(name, inputs)
            shuffled = settings.act_order and encoding and encoding.group_size < inputs
            return Format(encoding, b"shuffled" if shuffled else None)

        formats = {
            name: format_for(name, linear.inputs) if _is_large(linear, spec) else DENSE
            for linear in spec.linears()
            for name in linear.names
        }
        for table in (tensor for tensor in spec.tensors() if tensor.may_be_packed):
            if (own := format_for(table.matrix_name, table.shape[1])).encoding:
                formats[table.matrix_name] = own
        if spec.tied:
            formats[spec.lm_head] = formats.get(spec.embedding_matrix, DENSE)
        label = describe(spec, formats, _TITLES.get(method, method))
        return cls(formats, method.removeprefix("early "), label)

    @classmethod
    def found(cls, spec: ModelSpec, formats: dict[str, Format]) -> Storage:
        usual = Counter(type(f) for f in formats.values() if f.encoding).most_common(1)[0][0]
        return cls(formats, usual.method, describe(spec, formats))

    def with_rest_packed(self, spec: ModelSpec) -> Storage:
        """In int8: the linears that it leaves dense, but for routers and small gates."""
        formats, rounded = dict(self.formats), cache(partial(Rounded.by, REST))
        for linear in spec.linears():
            if _is_large(linear, spec):
                for one in [linear] if linear.names[0] in formats else linear.members():
                    dense = (name for name in one.names if not formats[name].encoding)
                    formats.update(dict.fromkeys(dense, rounded(linear.inputs)))
        if formats == self.formats:
            return self
        if spec.tied and (embedding := _packable_embedding(spec)):
            formats[embedding.matrix_name] = formats[spec.lm_head]
        quantization = self.quantization and replace(self.quantization, packs_rest=True)
        return Storage(formats, self.method, label_with_rest(self.label), quantization, True)

    def table_format(self, table: TensorSpec) -> Format:
        """How it is stored. It is held dense unless it `may_be_packed`."""
        return self.formats.get(table.matrix_name, DENSE)

    def can_map(self, table: TensorSpec) -> bool:
        """Whether steps can read its rows from the files, so that a stage need not hold it."""
        return self.table_format(table).is_by_row

    def head_is_embedding(self, spec: ModelSpec) -> bool:
        """Whether a stage that has both holds one matrix."""
        if not spec.tied:
            return False
        return self.formats[spec.lm_head].encoding is None or _packable_embedding(spec) is not None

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


def _packable_embedding(spec: ModelSpec) -> TensorSpec | None:
    """transformers' layers need a dense one."""
    return next((x for x in spec.tensors() if x.name == spec.embedding and x.may_be_packed), None)


def _is_large(linear: LinearSpec, spec: ModelSpec) -> bool:
    """Unlike routers and the small gates."""
    return linear.quantizable or spec.lm_head in linear.names
