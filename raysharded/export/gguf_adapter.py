"""An adapter as llama.cpp loads it: a pair of matrices for each tensor of the base file."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import torch
from torch import Tensor
from torch.nn.functional import pad

from raysharded.checkpoint.adapter import Adapter
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.gguf.architecture import Architecture, Permuted
from raysharded.checkpoint.gguf.entries import merged_into, split_declared
from raysharded.checkpoint.gguf.model import ARCHITECTURES, architecture_for, architecture_of
from raysharded.errors import InputError
from raysharded.export.folder import check_disk
from raysharded.export.weights import Loras
from raysharded.layers.linear import Lora
from raysharded.layers.weights import LinearSpec
from raysharded.terminal import OnProgress

log = logging.getLogger(__name__)

ADAPTER_FILE = "adapter.gguf"

_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_MERGE = "Leave --format out to merge the adapter, and convert that model with llama.cpp."


class _Piece(NamedTuple):
    """Rows of a tensor in the base file that come from one of the model's linears."""

    linear: LinearSpec
    part: int
    rows: Tensor
    columns: Tensor | slice
    """Like `rows`, the model's own for each of the file's."""
    place: int = 0
    """In a tensor that holds several linears. See `merged_into`."""


def write_gguf_adapter(
    folder: Path,
    checkpoint: Checkpoint,
    adapter: Adapter,
    dtype: torch.dtype,
    on_progress: OnProgress,
) -> None:
    architecture = _architecture(checkpoint)
    tensors = _changed_tensors(checkpoint, architecture, adapter)
    if architecture.merged_by_default and not checkpoint.gguf_header:
        log.info(
            "GGUF files of this architecture differ in which tensors they join. If llama.cpp finds "
            "that one does not exist in the base model, export with that file as --model."
        )

    def matrices() -> Iterator[tuple[str, Tensor]]:
        loras = Loras(adapter)
        for name, pieces in tensors.items():
            stored = architecture.header.tensors.get(name)
            rows = (1, *stored.shape)[-2] if stored else None  # A single row is stored as a vector.
            for suffix, values in zip("ab", _pair(pieces, loras, rows), strict=True):
                yield f"{name}.lora_{suffix}", values.to(dtype).contiguous()

    writer = gguf.GGUFWriter(folder / ADAPTER_FILE, architecture.name)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    # There is one alpha for all ranks, and 0 stands for a scale of 1. B has each linear's own.
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0)
    kind, total = gguf.GGMLQuantizationType[_TYPES[dtype]], 0
    for name, values in matrices():
        if not values.isfinite().all():
            raise InputError(f"{name} is not finite in {dtype}. It needs a wider --dtype.")
        raw = values.view(torch.uint8).numpy()
        writer.add_tensor_info(name, raw.shape, raw.dtype, raw.nbytes, kind)
        total += raw.nbytes
    check_disk(folder, total)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        written = 0
        for _, values in matrices():
            writer.write_tensor_data(values.view(torch.uint8).numpy())
            on_progress((written := written + values.nbytes) >> 20, total >> 20)
    finally:
        writer.close()


def _architecture(checkpoint: Checkpoint) -> Architecture:
    if header := checkpoint.gguf_header:
        return architecture_of(header)
    if checkpoint.storage.method == "awq":
        raise InputError(
            f"{checkpoint.name} is in AWQ format, which rescales channels, so its adapters do not "
            f"fit a GGUF file of the original model. {_MERGE}"
        )
    if (architecture := architecture_for(checkpoint.config)) is None:
        raise InputError(
            f"A GGUF adapter cannot be written for the model_type "
            f"{checkpoint.config['model_type']!r}, only for llama.cpp's "
            f"{', '.join(sorted(ARCHITECTURES))}. {_MERGE}"
        )
    return architecture


def _changed_tensors(
    checkpoint: Checkpoint, architecture: Architecture, adapter: Adapter
) -> dict[str, list[_Piece]]:
    spec, sources = checkpoint.spec, architecture.sources()
    if spec.tied and spec.lm_head in adapter.targets:
        raise InputError(
            f"{adapter.where} changes {spec.lm_head}, which is tied to the embedding. llama.cpp "
            f"cannot adapt one without the other. {_MERGE}"
        )
    tensors: dict[str, list[_Piece]] = defaultdict(list)
    changed, refused = set(), set()
    for linear in spec.linears():
        for part, declared in enumerate(linear.names):
            is_target = (linear.stacked_name or declared) in adapter.targets
            layer, own = split_declared(declared)
            source = sources.get(own)
            source = Permuted(source) if isinstance(source, str) else source
            if not isinstance(source, Permuted) or source.names[0] in architecture.ignores_lora:
                refused |= {own.rpartition(".")[2]} if is_target else set()
                continue
            for stored, piece in _pieces(linear, part, source):
                name = f"{stored}.weight" if layer is None else f"blk.{layer}.{stored}.weight"
                merged, place = merged_into(name)
                if merged and _is_merged(architecture, name, merged):
                    name, piece = merged, piece._replace(place=place)
                tensors[name].append(piece)
                changed |= {name} if is_target else set()
    if refused:
        raise InputError(
            f"{adapter.where} changes {', '.join(sorted(refused))}, to which llama.cpp applies no "
            f"adapter in a {architecture.name} model. {_MERGE} Or train with other "
            "--target-modules."
        )
    return {name: pieces for name, pieces in tensors.items() if name in changed}


def _pieces(linear: LinearSpec, part: int, source: Permuted) -> Iterator[tuple[str, _Piece]]:
    outputs = linear.parts[part]
    rows = source.rows.places(outputs).argsort() if source.rows else torch.arange(outputs)
    columns = source.columns.places(linear.inputs).argsort() if source.columns else slice(None)
    cuts = [outputs - source.last_rows] if source.last_rows else len(source.names)
    for name, own in zip(source.names, rows.tensor_split(cuts), strict=True):
        yield name, _Piece(linear, part, own, columns)


def _is_merged(architecture: Architecture, name: str, merged: str) -> bool:
    if tensors := architecture.header.tensors:
        return name not in tensors
    return merged.split(".")[2] in architecture.merged_by_default


def _pair(pieces: list[_Piece], loras: Loras, total: int | None) -> Lora:
    """Pieces with different A matrices get ranks of their own, and zeros in the others'.

    The base file's `total` of rows may include keys and values that a layer does not use.
    """
    total = total or sum(len(piece.rows) for piece in pieces)
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    for piece in pieces:
        if (lora := loras.of(piece.linear, piece.part)) is None:
            continue
        lora_a, lora_b = lora[0][..., piece.columns], lora[1][..., piece.rows, :]
        start = piece.place * len(piece.rows) % total
        lora_b = pad(lora_b, (0, 0, start, total - start - len(piece.rows)))
        if inputs and inputs[-1].equal(lora_a):
            outputs[-1] += lora_b
        else:
            inputs.append(lora_a)
            outputs.append(lora_b)
    return Lora(torch.cat(inputs, -2), torch.cat(outputs, -1))
