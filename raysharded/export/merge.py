"""The model with its adapter merged in, as dense safetensors in transformers' layout."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from raysharded.checkpoint.adapter import Adapter
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.containers import Entry, forget_whole_files
from raysharded.checkpoint.formats import DENSE
from raysharded.checkpoint.storage import Storage
from raysharded.errors import InputError
from raysharded.export.carried import carried_weights
from raysharded.export.configs import write_configs
from raysharded.export.folder import check_disk
from raysharded.export.layout import Layout
from raysharded.export.shards import Shards, whole
from raysharded.export.text import adapted_prompts, chat_templates, write_templates, write_tokenizer
from raysharded.export.weights import Loras, Weight, declared_weights
from raysharded.terminal import OnProgress


def usual_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """A GGUF file in float16 may be of a model that overflows in it."""
    assert checkpoint.files is not None
    dtypes = {entry.dtype for entry in checkpoint.files.entries.values()}
    is_float16 = torch.float16 in dtypes and torch.bfloat16 not in dtypes
    return torch.float16 if is_float16 and not checkpoint.gguf_header else torch.bfloat16


def write_merged(
    folder: Path,
    checkpoint: Checkpoint,
    storage: Storage,
    adapter: Adapter,
    dtype: torch.dtype,
    on_progress: OnProgress,
) -> None:
    spec, files = checkpoint.spec, checkpoint.files
    assert files is not None
    prompts = adapted_prompts(checkpoint, adapter)
    held_alike = storage.formats[spec.lm_head] == storage.formats.get(spec.embedding_matrix, DENSE)
    tied = spec.tied and held_alike and spec.lm_head not in adapter.targets
    layout = Layout(checkpoint.whole_config, spec, tied)

    tensors: dict[str, Tensor] = {}
    placed: dict[Entry, Weight] = {}
    for weight in declared_weights(spec, files, storage, Loras(adapter)):
        place = layout.places[weight.name]
        first = placed.setdefault(place, weight)  # Tied weights have one place.
        names = (each.name.removesuffix(".weight") for each in (first, weight))
        if first is not weight and (changed := next(filter(adapter.targets.get, names), None)):
            raise InputError(
                f"{adapter.where} changes {changed}, whose weight other layers share, so it cannot "
                "be merged."
            )
        for name in (piece.file for piece in place.stored()):
            tensors.setdefault(name, layout.tensors[name].to(weight.dtype or dtype))
    for weight in carried_weights(checkpoint, layout.shapes):
        if weight.name not in tensors and not (tied and weight.name == spec.head_weight):
            tensor = torch.empty(weight.shape, dtype=weight.dtype or dtype, device="meta")
            tensors[weight.name], placed[whole(weight.name, tensor)] = tensor, weight

    check_disk(folder, sum(tensor.nbytes for tensor in tensors.values()))
    write_configs(folder, checkpoint, layout, dtype, prompts)
    write_tokenizer(folder, checkpoint.tokenizer_folder, prompts)
    write_templates(folder, chat_templates(prompts))
    shards = Shards(folder, tensors)
    try:
        for place, weight in placed.items():
            for rows, values in weight.read():
                own = place if rows is None else place.slice(rows.start, rows.stop)
                shards.write(own, _cast(weight.name, values, shards.dtype_of(place)))
                on_progress(shards.written_bytes >> 20, shards.total_bytes >> 20)
    finally:
        forget_whole_files()
    assert shards.written_bytes == shards.total_bytes


def _cast(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    """A scalar may be an infinite bound."""
    cast = values.to(dtype)
    if cast.dim() and cast.is_floating_point() and not torch.stack(cast.aminmax()).isfinite().all():
        raise InputError(
            f"{name} has values that are not finite in {dtype}. The checkpoint is damaged, or the "
            "export needs a wider --dtype."
        )
    return cast
