"""The model in a GGUF file: its config, and its tensors as the family declares them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from raysharded.checkpoint.containers import Entry
from raysharded.checkpoint.gguf import architectures
from raysharded.checkpoint.gguf.architecture import Architecture
from raysharded.checkpoint.gguf.entries import EntryMapper
from raysharded.checkpoint.gguf.header import Header
from raysharded.errors import InputError
from raysharded.models.config import transformers_config
from raysharded.models.decoder import Decoder
from raysharded.models.mtp import MtpModel
from raysharded.models.registry import FAMILIES, find_subclasses
from raysharded.models.spec import ModelSpec

ARCHITECTURES: dict[str, type[Architecture]] = find_subclasses(architectures, Architecture, "names")
"""By `general.architecture`."""


def config_of(header: Header) -> dict[str, Any]:
    """As config.json would have it."""
    config = architecture_of(header).config()
    if not FAMILIES[config["model_type"]].supports(config):
        raise InputError(
            f"{header.path} has sizes that our {config['model_type']} layers do not take, and "
            "transformers' layers cannot read GGUF. Use the model's safetensors."
        )
    return config


def entries_of(header: Header, spec: ModelSpec) -> dict[str, Entry]:
    """By the names that `spec` declares. A packed matrix or table is `NAME.ggml_TYPE`."""
    if not isinstance(spec.model, Decoder | MtpModel):
        raise InputError(
            f"{header.path} cannot run on transformers' layers, which --model-impl or "
            "--hf-overrides calls for. Use the model's safetensors."
        )
    return EntryMapper(architecture_of(header)).entries(spec)


def architecture_for(config: dict[str, Any]) -> Architecture | None:
    """Of the file that llama.cpp's converter would write, as far as `sources` goes."""
    text = transformers_config(config).get_text_config(decoder=True)
    kinds = find_subclasses(architectures, Architecture, "model_types")
    if (kind := kinds.get(config["model_type"])) is None or text.model_type not in kinds:
        return None
    name = kind.names[0]
    metadata = {f"{name}.{key}": value for key, value in kind.metadata_for(text).items()}
    return kind(Header(Path("config.json"), metadata, {}), name)


def architecture_of(header: Header) -> Architecture:
    name = header.metadata.get("general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise InputError(
            f"{header.path} has the architecture {name!r:.60}, which is not supported in GGUF. "
            f"Use the model's safetensors, or one of: {', '.join(sorted(ARCHITECTURES))}."
        )
    if "prism.hadamard.version" in header.metadata:
        raise InputError(
            f"{header.path} has rotated weights (prism.hadamard), which are not supported."
        )
    architecture = ARCHITECTURES[name](header, name)
    meta = architecture.meta
    if not meta.flag("attention.causal", True):
        raise meta.refusal("attention.causal", "only causal models generate text")
    if meta.size("pooling_type", 0, least=0):
        raise meta.refusal("pooling_type", "models for embedding or ranking generate no text")
    return architecture
