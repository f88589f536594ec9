"""transformers' conversions from a checkpoint's tensors to its model's, as views of the files.

transformers would read whole tensors and convert them in memory. Here a conversion only renames,
slices or joins table entries, so that stages still load a few rows at a time.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace
from functools import cache
from typing import Any

from transformers.core_model_loading import (
    WeightConverter,
    dot_natural_key,
    rename_source_key,
)

from raysharded.checkpoint.containers import Entry, Joined
from raysharded.checkpoint.formats.base import Matrix
from raysharded.checkpoint.formats.scales import for_each_row
from raysharded.checkpoint.formats.settings import Settings
from raysharded.checkpoint.tensors import FLOATS, TensorFiles
from raysharded.errors import InputError
from raysharded.layers.weights import LinearSpec
from raysharded.models.spec import ModelSpec
from raysharded.models.transformers.model import TransformersModel

# What a packed linear stores beside or in place of `weight`.
_PACKED = re.compile(r"\.(qweight|qzeros|scales|zeros|g_idx|SCB|scale|weight_\w+|weight\..+)$")
# Those of them that can be cut and joined along the outputs.
_BY_OUTPUT = re.compile(r"\.(scale|weight_(packed|scale(_inv|_2)?|global_scale))")
_VIEWS = {"Chunk", "Split", "Transpose", "Concatenate", "MergeModulelist"}


def _operations(converter: Any) -> list[str]:
    return [type(operation).__name__ for operation in converter.operations]


def _with_suffix(weight: str, suffix: str) -> str:
    return weight.removesuffix(".weight") + suffix if suffix else weight


def _declared_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """By transformers' names, and as its model holds them."""
    shapes = {tensor.name: tensor.shape for tensor in spec.tensors()}
    for linear in spec.linears():
        step = -1 if linear.transposed else 1
        if linear.num_experts:
            shapes[linear.stacked_name] = (
                linear.num_experts,
                *(linear.outputs, linear.inputs)[::step],
            )
        else:
            for name, outputs in zip(linear.names, linear.parts, strict=True):
                shapes[f"{name}.weight"] = (outputs, linear.inputs)[::step]
    return shapes


def refuse_other_conversions(spec: ModelSpec, path: str) -> None:
    """From the config alone, so before any download."""
    assert isinstance(spec.model, TransformersModel)
    structure, names = spec.model.structure, _declared_shapes(spec)
    for converter in structure.stored_names.conversions:
        if isinstance(converter, WeightConverter) and (
            others := {*_operations(converter)} - _VIEWS
        ):
            reverse = converter.reverse_transform()
            if name := next((name for name in names if reverse.rename_source_key(name)[1]), None):
                raise InputError(
                    f"{path} has the unsupported architecture (model_type "
                    f"{structure.config['model_type']!r}): its checkpoints store {name} in a "
                    f"layout that needs transformers' {min(others)} conversion."
                )


def convert_entries(files: TensorFiles, spec: ModelSpec, settings: Settings) -> TensorFiles:
    """With the model's names. Tensors of parts that text does not use are left out."""
    return _Conversion(files, spec, settings).result


class _Conversion:
    def __init__(self, files: TensorFiles, spec: ModelSpec, settings: Settings) -> None:
        assert isinstance(spec.model, TransformersModel)
        self._files, self._names = files, spec.model.structure.stored_names
        self._shapes, self._known = _declared_shapes(spec), dict.fromkeys(self._names.tensors, True)
        conversions = self._names.conversions
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._renamings = [each for each in conversions if not isinstance(each, WeightConverter)]
        self._rename, self._settings = cache(self._renamed), settings
        self.result = replace(files, entries={})

        stacks = {linear.stacked_name: linear for linear in spec.linears() if linear.num_experts}
        wanted = {*self._shapes, *spec.model.aliases().values()}
        ignored = re.compile(self._names.ignored)
        pending: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
        for key in sorted(files.entries, key=dot_natural_key):
            (name, pattern), suffix = self._rename(key), ""
            if name not in self._known and (packed := _PACKED.search(key)):
                as_weight = self._rename(f"{key[: packed.start()]}.weight")
                if as_weight[0] in self._known:
                    (name, pattern), suffix = as_weight, packed[0]
            if name not in wanted:
                if name not in self._known and not (ignored.search(name) or ignored.search(key)):
                    self.result.entries[name] = files.entries[key]  # The survey judges it.
            elif pattern is None:
                self.result.entries[_with_suffix(name, suffix)] = files.entries[key]
            elif name in stacks and "*" in pattern:
                self._add_expert(stacks[name], key, pattern, suffix)
            elif suffix != ".weight_shape":  # It only repeats what the other tensors show.
                pending[name, suffix].append((pattern, key))
        for (name, suffix), sources in pending.items():
            self._convert(name, suffix, sources)

    def _renamed(self, key: str) -> tuple[str, str | None]:
        """With the pattern of the converter that takes it, if one does."""
        prefix = self._names.base_prefix
        name, pattern = rename_source_key(
            key, self._renamings, self._converters, prefix, self._known
        )
        return (key, None) if name not in self._known and key in self._known else (name, pattern)

    def _converter(self, pattern: str) -> Any:
        return next(each for each in reversed(self._converters) if pattern in each.source_patterns)

    def _add_expert(self, stack: LinearSpec, key: str, pattern: str, suffix: str) -> None:
        converter, entry = self._converter(pattern), self._files.entries[key]
        is_plain = _operations(converter) in (
            ["MergeModulelist"],
            ["MergeModulelist", "Concatenate"],
        )
        if not is_plain or len(converter.source_patterns) != len(stack.names):
            raise self._refusal(key)
        expert = int(re.findall(r"\.(\d+)\.", key)[-1])
        name = stack.names[converter.source_patterns.index(pattern)].format(expert)
        if stack.transposed and not suffix and entry.dtype in FLOATS:
            entry = entry.transposed(0, -1)
        self.result.entries[name + (suffix or ".weight")] = entry

    def _convert(self, name: str, suffix: str, sources: list[tuple[str, str]]) -> None:
        converter, key = self._converter(sources[0][0]), sources[0][1]
        sources.sort(key=lambda source: converter.source_patterns.index(source[0]))
        entries = [self._files.entries[each] for _, each in sources]
        if suffix:
            step, is_matrix = converter.operations[0], len(self._shapes[name]) == 2
            if not (is_matrix and _BY_OUTPUT.fullmatch(suffix) and getattr(step, "dim", 1) == 0):
                raise self._refusal(key)
            entries = [self._by_output(each, self._shapes[name][1]) for _, each in sources]
        match _operations(converter), converter.operations[0]:
            case ["Transpose"], step:
                # Not the last dimension, which is narrower where it is packed.
                is_done = step.check_dims and entries[0].shape[:-1] == self._shapes[name][:-1]
                own = entries[0] if is_done else entries[0].transposed(step.dim0, step.dim1)
                self.result.entries[name] = own
                if not is_done and own.dtype not in FLOATS:
                    if len(own.shape) != 3:
                        raise self._refusal(key)
                    self._transpose_scales(name, step.dim0, step.dim1)
            case ["Chunk" | "Split"], step:
                self._split(name, suffix, converter.target_patterns, entries[0], step.dim, key)
            case ["Concatenate"], step:
                self._join(
                    _with_suffix(name, suffix), entries, step.dim % len(entries[0].shape), key
                )
            case ["MergeModulelist"], step if step.dim == 0:
                rows = [entry.repeated(1) for entry in entries]
                self._join(name, rows, 0, key)
            case _:
                raise self._refusal(key)

    def _by_output(self, key: str, inputs: int) -> Entry:
        module, _, suffix = key.rpartition(".")
        codes = Matrix(self._files, module, 0, inputs)
        outputs = codes.shape(codes.one_of(("weight", "weight_packed")))[0]
        return for_each_row(codes._replace(outputs=outputs), suffix, self._settings)

    def _transpose_scales(self, stack: str, first: int, second: int) -> None:
        """Those of packed experts lie as their codes do."""
        entries = self.result.entries
        for name in [name for name in entries if name.startswith(f"{stack}_") and "scale" in name]:
            if len(entries[name].shape) == 3:
                entries[name] = entries[name].transposed(first, second)

    def _split(
        self, first: str, suffix: str, targets: list[str], entry: Entry, dim: int, key: str
    ) -> None:
        names = [first.replace(targets[0], target) for target in targets]
        if not all(name in self._shapes for name in names):
            raise self._refusal(key)
        sizes, whole = [self._shapes[name][dim] for name in names], entry.transposed(0, dim)
        if sum(sizes) != whole.shape[0]:
            raise self._files.misfit(key, f"{sum(sizes)} along dimension {dim}")
        start = 0
        for name, size in zip(names, sizes, strict=True):
            own = whole.slice(start, start := start + size).transposed(0, dim)
            self.result.entries[_with_suffix(name, suffix)] = own

    def _join(self, name: str, pieces: list[Entry], dim: int, key: str) -> None:
        first = pieces[0].shape
        if any(
            (*p.shape[:dim], *p.shape[dim + 1 :]) != (*first[:dim], *first[dim + 1 :])
            for p in pieces
        ):
            raise self._files.misfit(key, "pieces of one shape")
        if len(dtypes := {piece.dtype for piece in pieces}) > 1 and not dtypes <= {*FLOATS}:
            raise self._refusal(key)
        self.result.entries[name] = Joined.of(pieces, dim)

    def _refusal(self, key: str) -> InputError:
        return InputError(
            f"{self._files.path(key)} stores {key} in a layout that is not supported."
        )
