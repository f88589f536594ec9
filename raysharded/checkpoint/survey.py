"""Check every tensor of a checkpoint against its config, before any stage starts to load."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from raysharded.checkpoint.containers import Entry
from raysharded.checkpoint.formats import INSPECTED, gptq, identify, refuse_foreign_tensors
from raysharded.checkpoint.formats.base import Format, Matrix
from raysharded.checkpoint.formats.settings import Settings
from raysharded.checkpoint.needs import dense_tensors
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.errors import InputError
from raysharded.models.spec import ModelSpec

# Rotary tables are made where they are used, and the KV pool is not quantized.
_HARMLESS = re.compile(r"\.(inv_freq|cos_cached|sin_cached|[kv]_scale)$")
_COMPARED_WEIGHTS = 2**24


class Survey(NamedTuple):
    spec: ModelSpec
    """The model that the files hold."""
    files: TensorFiles
    """With every tensor under the name that `spec` has for it."""
    formats: dict[str, Format]


def survey(spec: ModelSpec, files: TensorFiles, settings: Settings) -> Survey:
    refuse_foreign_tensors(files)
    files = replace(files, entries=dict(files.entries))
    _split_fused_experts(spec, files.entries)
    if spec.tied:
        spec = _tie(spec, files)

    known = set()
    for name, shape in dense_tensors(spec, range(spec.layers), files.entries):
        files.expect(name, shape)
        known.add(name)
    unchecked = files.entries.keys() - known
    files = files.prefetch(name for name in unchecked if name.endswith((*INSPECTED, ".bias")))
    matrices = [Matrix(files, name, *shape) for name, shape in spec.matrix_shapes().items()]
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
    _refuse_strays(spec, files, known)
    return Survey(spec, replace(files, prefetched={}), formats)


def _refuse_strays(spec: ModelSpec, files: TensorFiles, known: set[str]) -> None:
    family = spec.family
    ours = (family.layer, family.embedding, family.final_norm, family.head)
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
    entries, embedding, head = files.entries, spec.embedding, spec.head_weight
    if embedding not in entries and head in entries:
        entries[embedding] = entries[head]
    if not any(name.startswith(spec.family.head) and "bias" not in name for name in entries):
        entries[head] = files.entry(embedding)
    # Some fine-tunes train the head apart and leave the flag set; transformers unties them.
    same = head in entries and same_values(files, embedding, files, head)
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


def _split_fused_experts(spec: ModelSpec, entries: dict[str, Entry]) -> None:
    """transformers 5 can save a layer's experts as two tensors, under `mlp` in every family."""
    for layer in spec.layer_specs:
        if layer.router is None:
            continue
        if router := entries.pop(f"{layer.prefix}.mlp.gate.weight", None):
            entries[f"{layer.router.names[0]}.weight"] = router
        for name, linears in zip(("gate_up", "down"), zip(*layer.mlps, strict=True), strict=True):
            key, first = f"{layer.prefix}.mlp.experts.{name}_proj", linears[0]
            if key in entries and entries[key].shape == (len(linears), first.outputs, first.inputs):
                fused = entries.pop(key)
                for expert, linear in enumerate(linears):
                    one = fused.slice(expert, expert + 1)
                    one = replace(one, shape=one.shape[1:], strides=one.strides[1:])
                    for part, (stored, rows) in enumerate(
                        zip(linear.names, linear.parts, strict=True)
                    ):
                        entries[f"{stored}.weight"] = one.slice(part * rows, (part + 1) * rows)
