"""A layer's experts that are stored as one tensor, as views under the name of each expert."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate, pairwise

import torch

from raysharded.checkpoint.containers import Entry
from raysharded.checkpoint.formats.scales import repeat_rows
from raysharded.checkpoint.formats.settings import Settings
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.errors import InputError
from raysharded.kernels.encoding import MXFP4
from raysharded.layers.weights import LinearSpec

_SCALES = {
    "_weight_scale": "weight_scale",  # ModelOpt
    "_weight_scale_2": "weight_scale_2",
    "_scale_inv": "weight_scale_inv",  # transformers
}
"""From how a name goes on after the stack's, to the suffix for one expert."""


def split_experts(linear: LinearSpec, files: TensorFiles, settings: Settings) -> None:
    entries, stack = files.entries, linear.stacked_name
    if f"{stack}_blocks" in files:  # Unlike all others, these are never stored transposed.
        grid = (linear.num_experts, linear.outputs, -(-linear.inputs // MXFP4.group_size))
        for suffix, shape in (("blocks", (*grid, MXFP4.group_size // 2)), ("scales", grid)):
            name = f"{stack}_{suffix}"
            _split(linear, files, name, suffix, files.expect(name, shape, (torch.uint8,)))
    if linear.transposed and len(linear.names) == 1:
        gate = f"{linear.names[0].format(0).removesuffix('gate_up_proj')}gate_proj.bias"
        if gate in files:
            raise InputError(
                f"{files.path(gate)} stores the experts' gate_proj and up_proj apart (it holds "
                f"{gate}), which is not supported for this model. Use one with gate_up_proj."
            )
    if stack not in files or len(entries[stack].shape) != 3:
        return
    codes = entries[stack].transposed(1, 2) if linear.transposed else entries[stack]
    # 4-bit floats are two to a byte.
    width = -(-linear.inputs // 2) if codes.dtype in (torch.uint8, torch.int8) else linear.inputs
    if codes.shape[2] not in (linear.inputs, width):
        raise _misfit(linear, files, stack)
    _split(linear, files, stack, "weight", codes)
    for ending, suffix in _SCALES.items():
        if (name := stack + ending) in files:
            _split(linear, files, name, suffix, _scales_by_expert(linear, files, name, settings))


def _scales_by_expert(
    linear: LinearSpec, files: TensorFiles, name: str, settings: Settings
) -> Entry:
    """As [experts, blocks of outputs, groups], with no block across two parts."""
    entry = files.entries[name]
    if entry.shape in ((), (1,)):
        return replace(entry, shape=(linear.num_experts, 1, 1), strides=(0, 0, 0))
    if len(entry.shape) < 3:
        ones = (1,) * (3 - len(entry.shape))
        entry = replace(entry, shape=entry.shape + ones, strides=entry.strides + ones)
    elif linear.transposed:
        entry = entry.transposed(1, 2)
    if entry.shape[1] in (1, linear.outputs) or len(linear.parts) == 1:
        return entry
    size = (settings.scheme_for(linear.names[0]) or settings.usual).block_rows
    if size == 1 and entry.shape[1] == len(linear.parts):  # One for each part.
        return entry
    if entry.shape[1] != -(-linear.outputs // size) or entry.shape[0] != linear.num_experts:
        raise _misfit(linear, files, name)
    if not any(rows % size for rows in linear.parts):
        return entry
    return repeat_rows(entry.transposed(0, 1), size).slice(0, linear.outputs).transposed(0, 1)


def _split(linear: LinearSpec, files: TensorFiles, name: str, suffix: str, stacked: Entry) -> None:
    """Each part gets its share of the rows, or the only row."""
    experts, rows = (*stacked.shape, 0, 0)[:2]
    is_scale = "weight_scale" in suffix
    if experts != linear.num_experts or not (rows == linear.outputs or (rows and is_scale)):
        raise _misfit(linear, files, name)
    stops = [stop * rows // linear.outputs for stop in accumulate(linear.parts)]
    bounds = [(0, 1)] * len(stops) if rows == 1 else [*pairwise((0, *stops))]
    del files.entries[name]
    for expert in range(experts):
        one = stacked.row(expert)
        for part, (start, stop) in zip(linear.names, bounds, strict=True):
            files.entries[f"{part.format(expert)}.{suffix}"] = one.slice(start, stop)


def _misfit(linear: LinearSpec, files: TensorFiles, name: str) -> InputError:
    sizes = f"{linear.outputs} outputs and {linear.inputs} inputs"
    return files.misfit(name, f"{linear.num_experts} experts with {sizes}")
