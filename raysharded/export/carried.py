"""The tensors that text never meets, such as a vision tower's and an MTP layer's."""

from __future__ import annotations

import logging
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.formats import identify
from raysharded.checkpoint.formats.base import Matrix
from raysharded.checkpoint.formats.settings import Settings
from raysharded.checkpoint.survey import ACTIVATION_SCALES
from raysharded.checkpoint.tensors import FLOATS, TensorFiles, linear_of
from raysharded.errors import InputError
from raysharded.export.weights import Weight, declared_weights, matrix_weight, stored_weight

log = logging.getLogger(__name__)

Shapes = Mapping[str, Sequence[int]]


def carried_weights(checkpoint: Checkpoint, shapes: Shapes) -> Iterator[Weight]:
    """Under the names that they have. `shapes` are those of transformers' model."""
    assert checkpoint.files is not None
    used = [checkpoint.files]
    if (mtp := checkpoint.drafter) and mtp.files:
        used.append(mtp.files)
        yield from declared_weights(mtp.spec, mtp.files, mtp.storage)
    if stored := checkpoint.stored_files:
        yield from _dense(_unused(stored, used, shapes), shapes, checkpoint.settings)
    elif checkpoint.vision and (projector := checkpoint.vision.files):
        yield from (stored_weight(projector, name) for name in projector.entries)


def _unused(stored: TensorFiles, used: Iterable[TensorFiles], shapes: Shapes) -> TensorFiles:
    """Told by their bytes, since the used ones are renamed, cut and joined."""
    starts = defaultdict(list)
    for piece in (x for files in used for entry in files.entries.values() for x in entry.stored()):
        starts[piece.file, piece.whole].append(piece.offset)
    for offsets in starts.values():
        offsets.sort()
    entries = {}
    for name, entry in stored.entries.items():
        offsets, extent = starts[entry.file, entry.whole], entry.extent
        is_used = bisect_left(offsets, extent.start) < bisect_left(offsets, extent.stop)
        is_packing = ACTIVATION_SCALES.search(name) or name.endswith(".weight_shape")
        if not is_used and (name in shapes or not is_packing):
            entries[name] = entry
    return replace(stored, entries=entries)


def _dense(files: TensorFiles, shapes: Shapes, settings: Settings) -> Iterator[Weight]:
    by_module: dict[str, list[str]] = defaultdict(list)
    for name in files.entries:
        by_module[linear_of(name)].append(name)
    # An MTP layer's linears have the shapes of the other layers'.
    in_layer = {_in_layer(name): shape for name, shape in shapes.items()}
    left_out = []
    for module, names in by_module.items():
        weight = f"{module}.weight"
        packed = [name for name in names if _is_packed(name, files.entries[name].dtype)]
        shape = shapes.get(weight) or in_layer.get(_in_layer(weight))
        if weight in packed and files.entries[weight].dtype == torch.float8_e4m3fn:
            shape = files.entries[weight].shape
        if packed and shape and len(shape) == 2:
            matrix = Matrix(files, module, *shape)
            yield matrix_weight(matrix, identify(matrix, settings))
            yield from (stored_weight(files, name) for name in names if name.endswith(".bias"))
        elif packed:
            left_out += names
        else:
            yield from (stored_weight(files, name) for name in names)
    if needed := [name for name in left_out if name in shapes]:
        raise InputError(f"{files.path(needed[0])} stores {needed[0]} packed in an unknown way.")
    if left_out:
        log.warning(
            "%d packed tensors that the model does not use are left out, such as %s.",
            *(len(left_out), left_out[0]),
        )


def _is_packed(name: str, dtype: torch.dtype) -> bool:
    return dtype not in FLOATS and name.endswith(("weight", "weight_packed", "blocks", "_proj"))


def _in_layer(name: str) -> str:
    return re.sub(r"^.*?\.\d+\.", "", name, count=1)
