"""Check every tensor of a checkpoint against its model, before any stage starts to load."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import count, takewhile
from typing import NamedTuple

from raysharded.checkpoint.containers import Entry, Joined
from raysharded.checkpoint.formats import INSPECTED, gptq, identify, refuse_foreign_tensors
from raysharded.checkpoint.formats.base import Format, Matrix
from raysharded.checkpoint.formats.settings import Settings
from raysharded.checkpoint.stacked_experts import split_experts
from raysharded.checkpoint.tensors import FLOATS, INTEGERS, TensorFiles
from raysharded.errors import InputError
from raysharded.layers.weights import LinearSpec, TensorSpec
from raysharded.models.decoder import Decoder
from raysharded.models.spec import ModelSpec

log = logging.getLogger(__name__)

# Rotary tables are made where they are used.
_HARMLESS = re.compile(r"\.(inv_freq|cos_cached|sin_cached)$")
# For rounding activations and the KV cache. Without that, they change nothing.
ACTIVATION_SCALES = re.compile(
    r"[._](input|output|activation)_(scale|global_scale|scale_ub|zero_point)$"
    r"|\.((q|k|v|kv|prob|act)_(scale|zero_point)|[kv]_proj\.[kv]_bias)$"
)
_COMPARED_WEIGHTS = 2**24


class Survey(NamedTuple):
    spec: ModelSpec
    """The model that the files hold."""
    files: TensorFiles
    """With every tensor under the name, and in the shape, that `spec` has for it."""
    formats: dict[str, Format]
    """See `Storage.formats`."""


def survey(spec: ModelSpec, files: TensorFiles, settings: Settings) -> Survey:
    files = _sliced(spec, _renamed(spec, files, settings), settings)
    _drop_activation_scales(spec, files, settings)
    refuse_foreign_tensors(files)
    spec = _tie(spec, files) if spec.tied else spec
    return Survey(spec, files, _formats(spec, files, settings))


def survey_tensors(
    tensors: list[TensorSpec], files: TensorFiles, settings: Settings
) -> tuple[TensorFiles, dict[str, Format]]:
    """For a module without linears. It returns the formats of those that are stored packed."""
    files = _without_activation_scales(tensors, files)
    refuse_foreign_tensors(files)
    return files, _check(tensors, {}, files, settings)


def survey_part(
    spec: ModelSpec, files: TensorFiles, settings: Settings
) -> tuple[TensorFiles, dict[str, Format]]:
    """For a small model among another's tensors, which it passes over."""
    modules = [tensor.matrix_name for tensor in spec.tensors()]
    modules += [name.partition("{}")[0] for linear in spec.linears() for name in linear.names]
    prefixes = tuple(modules)
    own = {name: entry for name, entry in files.entries.items() if name.startswith(prefixes)}
    if not own:
        raise InputError("The weights lack its tensors.")
    files = _sliced(spec, replace(files, entries=own), settings)
    files = _without_activation_scales(spec.tensors(), files)
    refuse_foreign_tensors(files)
    return files, _formats(spec, files, settings)


def _without_activation_scales(tensors: Iterable[TensorSpec], files: TensorFiles) -> TensorFiles:
    scales = {*filter(ACTIVATION_SCALES.search, files.entries)} - {each.name for each in tensors}
    return replace(files, entries={k: x for k, x in files.entries.items() if k not in scales})


def _formats(spec: ModelSpec, files: TensorFiles, settings: Settings) -> dict[str, Format]:
    formats = _check(spec.tensors(), spec.matrix_shapes(), files, settings)
    for linear in spec.linears():
        _merge_like_experts(linear, formats)
    return formats


def _check(
    tensors: Iterable[TensorSpec],
    shapes: dict[str, tuple[int, int]],
    files: TensorFiles,
    settings: Settings,
) -> dict[str, Format]:
    """The formats of the matrices in `shapes`, to which it adds the tensors that are packed."""
    known = set()
    for tensor in tensors:
        if _is_packed(tensor, files):
            shapes[tensor.matrix_name] = (tensor.shape[0], tensor.shape[1])
        elif tensor.name in files or not tensor.optional:
            is_float = tensor.dtype is None or tensor.dtype.is_floating_point
            files.expect(tensor.name, tensor.shape, FLOATS if is_float else INTEGERS)
            known.add(tensor.name)
    unchecked = files.entries.keys() - known
    files = files.prefetch(name for name in unchecked if name.endswith((*INSPECTED, ".bias")))
    matrices = [Matrix(files, name, *shape) for name, shape in shapes.items()]
    settings = gptq.guess_settings(matrices, settings)
    formats: dict[str, Format] = {}
    distinct: dict[Format, Format] = {}
    for matrix in matrices:
        found = identify(matrix, settings)
        formats[matrix.name] = distinct.setdefault(found, found)
        known.update(f"{matrix.name}.{suffix}" for suffix in found.suffixes)
    # One folder may have files with and without act-order, but one file has it throughout.
    declared = settings.act_order and settings.method == "compressed-tensors"
    if declared or any(found.order for found in distinct):
        for matrix in matrices:
            found = formats[matrix.name]
            if found.groups_suffix and found.encoding and found.encoding.group_size < matrix.inputs:
                files.entry(f"{matrix.name}.{found.groups_suffix}")
    _refuse_strays(files, known)
    return formats


def _renamed(spec: ModelSpec, files: TensorFiles, settings: Settings) -> TensorFiles:
    if isinstance(spec.model, Decoder):
        renamed = ((spec.model.declared_name(name), x) for name, x in files.entries.items())
        return replace(files, entries={name: entry for name, entry in renamed if name})
    from raysharded.checkpoint.conversions import convert_entries

    return convert_entries(files, spec, settings)


def _sliced(spec: ModelSpec, files: TensorFiles, settings: Settings) -> TensorFiles:
    """Join, split and transpose the stored tensors into the declared ones. No value is moved."""
    entries, aliases = files.entries, spec.model.aliases()
    declared = {tensor.name for tensor in spec.tensors()}
    declared |= {f"{name}.weight" for linear in spec.linears() for name in linear.names}
    for name, other in aliases.items():
        if name not in entries and other in entries:
            entries[name] = entries[other] if other in declared else entries.pop(other)
    for tensor in spec.tensors():
        if tensor.is_table and tensor.name not in entries:
            _join_shards(tensor.name, entries)
    for linear in spec.linears():
        if linear.num_experts:
            split_experts(linear, files, settings)
        elif linear.transposed:
            for name in (f"{name}.weight" for name in linear.names):
                # A packed weight may have this name too, but never as floats.
                if name in entries and entries[name].dtype in FLOATS:
                    entries[name] = entries[name].transposed(0, -1)
    return files


def _drop_activation_scales(spec: ModelSpec, files: TensorFiles, settings: Settings) -> None:
    names = {*filter(ACTIVATION_SCALES.search, files.entries)} - {x.name for x in spec.tensors()}
    for name in names:
        del files.entries[name]
    if names or settings.rounds_activations:
        log.info(
            "This checkpoint runs weight-only: its quantization of activations or of the KV cache "
            "is ignored."
        )


def _is_packed(tensor: TensorSpec, files: TensorFiles) -> bool:
    """Whether it is a table, or a matrix that a layer reads itself, in a linear's format."""
    if len(tensor.shape) != 2 or not tensor.name.endswith(".weight"):
        return False
    if tensor.name in files:
        return files.entries[tensor.name].dtype not in FLOATS
    return bool(_matrix_entries(tensor.matrix_name, files))


def _matrix_entries(matrix: str, files: TensorFiles) -> dict[str, Entry]:
    """By suffix, the tensors that hold a matrix."""
    return {
        name.removeprefix(f"{matrix}."): entry
        for name, entry in files.entries.items()
        if name.startswith(f"{matrix}.") and not name.endswith(".bias")
    }


def _join_shards(name: str, entries: dict[str, Entry]) -> None:
    """A huge table is stored as runs of rows."""
    names = (f"{name.removesuffix('.weight')}.shard_{index}.weight" for index in count())
    shards = [entries.pop(each) for each in takewhile(entries.__contains__, names)]
    if len({(shard.dtype, shard.shape[1:]) for shard in shards}) == 1 and shards[0].shape:
        entries[name] = Joined.of(shards, 0)


def _merge_like_experts(linear: LinearSpec, formats: dict[str, Format]) -> None:
    by_part = [[name.format(e) for e in range(linear.num_experts)] for name in linear.names]
    if all(len({formats[name] for name in names}) == 1 for names in by_part):
        for pattern, names in zip(linear.names, by_part, strict=True):
            for name in names:
                formats[pattern] = formats.pop(name)


def _refuse_strays(files: TensorFiles, known: set[str]) -> None:
    """In the list of layers, or in another module that the model uses."""
    ours = tuple({re.sub(r"(\.\d+\..*|\.[^.]*)$", ".", name, count=1) for name in known})
    for name in files.entries:
        if name in known or not name.startswith(ours) or _HARMLESS.search(name):
            continue
        # GPTQ's packers give every linear a bias, of zeros where the model has none.
        if not name.endswith(".bias") or files.read(name).any():
            raise InputError(
                f"{files.path(name)} holds {name}, for which the config has no place. The "
                "weights belong to another model."
            )


def _tie(spec: ModelSpec, files: TensorFiles) -> ModelSpec:
    """A tied matrix is stored under either of its names, or both."""
    names = (spec.embedding_matrix, spec.lm_head)
    embedding, head = (_matrix_entries(name, files) for name in names)
    if not (embedding and head):
        for suffix, entry in (embedding or head).items():
            files.entries.update({f"{name}.{suffix}": entry for name in names})
        return spec
    # Some fine-tunes train the head apart and leave the flag set; transformers unties them.
    dense = embedding.keys() == head.keys() == {"weight"}
    same = embedding == head or (
        dense and same_values(files, spec.embedding, files, spec.head_weight)
    )
    return spec if same else replace(spec, tied=False)


def same_values(files: TensorFiles, name: str, others: TensorFiles, other: str) -> bool:
    """As far as the narrower of their dtypes can tell."""
    first, second = files.entry(name), others.entry(other)
    if files is others and first == second:
        return True
    if first.shape != second.shape or len(first.shape) != 2:
        return False
    dtype = min(first.dtype, second.dtype, key=lambda each: each.itemsize)
    step = max(1, _COMPARED_WEIGHTS // max(1, first.shape[1]))
    return dtype.is_floating_point and all(
        files.read(name, rows).to(dtype).equal(others.read(other, rows).to(dtype))
        for rows in (slice(start, start + step) for start in range(0, first.shape[0], step))
    )
