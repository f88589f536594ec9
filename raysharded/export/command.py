"""From loading options to a finished folder."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Literal

import torch

from raysharded.checkpoint.adapter import Adapter
from raysharded.checkpoint.adapter_notes import NOTES_FILE, Notes
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.quantize import Quantization
from raysharded.checkpoint.storage import Storage
from raysharded.config import LoadOptions
from raysharded.errors import InputError
from raysharded.export.folder import new_folder
from raysharded.export.gguf_adapter import ADAPTER_FILE, write_gguf_adapter
from raysharded.export.merge import usual_dtype, write_merged
from raysharded.export.text import (
    adapted_prompts,
    alpaca_prompt,
    chat_templates,
    learned_alpaca,
    write_templates,
)
from raysharded.terminal import OnProgress
from raysharded.tokenization.prompts import PromptFormat

log = logging.getLogger(__name__)


def export(
    options: LoadOptions,
    adapter: str,
    output: Path,
    file_format: Literal["safetensors", "gguf"] = "safetensors",
    on_progress: OnProgress = lambda *_: None,
) -> Path:
    """`adapter` is a folder or hub id. Returns what another program is to load. `on_progress`
    counts MiB."""
    if options.random_weights:
        raise InputError("A model with random_weights cannot be exported.")
    if output.suffix.lower() == ".gguf":
        raise InputError(f"--output is a folder. With --format gguf it will hold {ADAPTER_FILE}.")
    if output.suffix.lower() == ".safetensors":
        raise InputError("--output is a folder. It will hold the weights, config and tokenizer.")
    dtype = getattr(torch, options.dtype) if options.dtype else None
    with new_folder(output) as folder:
        if file_format == "gguf":
            _convert(folder, options, adapter, dtype or torch.float32, on_progress)
        else:
            _merge(folder, options, adapter, dtype, on_progress)
    return output / ADAPTER_FILE if file_format == "gguf" else output


def _merge(
    folder: Path,
    options: LoadOptions,
    where: str,
    dtype: torch.dtype | None,
    on_progress: OnProgress,
) -> None:
    checkpoint = Checkpoint(options.model_copy(update={"speculate": None, "draft_model": None}))
    Adapter.open(where, checkpoint.spec, None, checkpoint.locate)  # Before any download.
    checkpoint.open_weights()
    adapter = Adapter.open(where, checkpoint.spec, checkpoint.files, checkpoint.locate)
    storage = _as_trained(checkpoint, options, adapter)
    log.info("Merging %s into the weights (%s).", adapter.where, storage.label)
    write_merged(
        folder, checkpoint, storage, adapter, dtype or usual_dtype(checkpoint), on_progress
    )
    if checkpoint.tokenizer is None:
        log.warning("The model has no tokenizer, so none is written. --tokenizer names one.")
    _say_how_to_prompt(adapter.prompt_format)


def _as_trained(checkpoint: Checkpoint, options: LoadOptions, adapter: Adapter) -> Storage:
    """An adapter corrects the weights that it was trained on, so it is merged into those."""
    path = adapter.files.source.folder / NOTES_FILE
    notes = Notes.read(path) if path.is_file() else Notes()
    checkpoint.choose(notes.quantization or Quantization("none", options.group_size))
    storage = checkpoint.storage
    if options.quantize_rest is None and notes.quantize_rest == "int8" and not storage.packs_rest:
        storage = storage.with_rest_packed(checkpoint.spec)
    trained, held = notes.quantization, storage.quantization
    if trained and str(trained) != str(held):
        log.warning(
            "%s was trained on other weights (%s), so the merged model may answer differently.",
            *(adapter.where, trained),
        )
    return storage


def _convert(
    folder: Path, options: LoadOptions, where: str, dtype: torch.dtype, on_progress: OnProgress
) -> None:
    checkpoint = Checkpoint(options.model_copy(update={"speculate": 0, "vision": False}), "none")
    if checkpoint.weights_are_local and not checkpoint.gguf_header:
        checkpoint.open_weights(optional=True)
    adapter = Adapter.open(where, checkpoint.spec, checkpoint.files, checkpoint.locate)
    write_gguf_adapter(folder, checkpoint, adapter, dtype, on_progress)
    templates = chat_templates(adapted_prompts(checkpoint, adapter))
    write_templates(folder, templates)
    if (trained := adapter.quantization) and trained.method != "none":
        log.info(
            "%s was trained on %s weights. A GGUF base rounds them otherwise, so answers may "
            "differ from the served ones.",
            *(adapter.where, trained),
        )
    _say_how_to_prompt(adapter.prompt_format)


def _say_how_to_prompt(form: PromptFormat) -> None:
    if learned_alpaca(form):
        also = "" if form.chat_templates else ", which chat_template.jinja writes for a chat"
        prompt = alpaca_prompt(form, "{instruction}")
        log.info("The adapter was trained on Alpaca's prompt%s: %r", also, prompt)
