"""A merged model's config, generation config and processor files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.image_format import PROCESSOR_KEY
from raysharded.checkpoint.locate import read_json
from raysharded.export.layout import Layout
from raysharded.folders import write_json
from raysharded.models.config import without_code
from raysharded.tokenization.images import Gemma4ImageFormat, QwenImageFormat
from raysharded.tokenization.prompts import PromptReader

_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
_ABOUT_STORAGE = ("quantization_config", "compression_config", "dtype", "torch_dtype")


def write_configs(
    folder: Path, checkpoint: Checkpoint, layout: Layout, dtype: torch.dtype, prompts: PromptReader
) -> None:
    write_json(folder / "config.json", _model_config(checkpoint, layout, dtype, prompts))
    write_json(folder / "generation_config.json", _generation_config(checkpoint, prompts))
    if checkpoint.gguf_header:
        if checkpoint.vision:
            write_json(folder / "preprocessor_config.json", _image_processor(checkpoint))
    elif source := checkpoint.source:
        for name in sorted({*_PROCESSOR_FILES} & {*source.listing(remote=True)}):
            stated = without_code(read_json(source.fetch(name)))
            stated.pop("chat_template", None)
            write_json(folder / name, stated)


def _model_config(
    checkpoint: Checkpoint, layout: Layout, dtype: torch.dtype, prompts: PromptReader
) -> dict[str, Any]:
    config = _without_storage(checkpoint.whole_config)
    config.pop(PROCESSOR_KEY, None)
    text = config.get("text_config") or config
    if layout.states_tie is not None:
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = layout.states_tie
    if checkpoint.gguf_header:  # Only its tokenizer states them.
        text |= {name: x for name, x in _token_ids(prompts).items() if text.get(name) is None}
    name = str(dtype).removeprefix("torch.")
    return config | {"architectures": [layout.class_name], "dtype": name}


def _without_storage(config: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_storage(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _ABOUT_STORAGE
    }


def _token_ids(prompts: PromptReader) -> dict[str, int]:
    if (tokenizer := prompts.tokenizer) is None:
        return {}
    ids = {"bos_token_id": tokenizer.start_token, "eos_token_id": tokenizer.end_token}
    return {name: token for name, token in ids.items() if token is not None}


def _generation_config(checkpoint: Checkpoint, prompts: PromptReader) -> dict[str, Any]:
    source = None if checkpoint.gguf_header else checkpoint.source
    if source and (path := source.folder / "generation_config.json").is_file():
        stated = without_code(read_json(path))
        stated.pop("_from_model_config", None)  # transformers would let config.json override it.
    else:
        stated = checkpoint.sampling_defaults
        stated = {"do_sample": True, **stated} if stated else {}
    ends = {"eos_token_id": sorted(prompts.end_tokens)} if prompts.end_tokens else {}
    return stated | _token_ids(prompts) | ends


def _image_processor(checkpoint: Checkpoint) -> dict[str, Any]:
    """For a GGUF model's projector."""
    assert checkpoint.vision is not None
    config, images = checkpoint.whole_config, checkpoint.vision.tower.image_format
    tower = config["vision_config"]
    common = {"do_normalize": True, "image_mean": images.mean, "image_std": images.std}
    if isinstance(images, Gemma4ImageFormat):
        return common | {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": tower["patch_size"],
            "pooling_kernel_size": tower["pooling_kernel_size"],
            "max_soft_tokens": images.max_tokens,
        }
    assert isinstance(images, QwenImageFormat)
    return common | {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": tower["patch_size"],
        "merge_size": tower["spatial_merge_size"],
        "size": {"shortest_edge": images.min_pixels, "longest_edge": images.max_pixels},
    }
