"""Models that go by a short name. Their first quantized files came without a config."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from raysharded.checkpoint.formats.settings import Settings
from raysharded.config import Method, existing_path


@dataclass(frozen=True)
class Preset:
    config: dict[str, Any]
    tokenizer: str
    """A hub id, for when there is no tokenizer beside the weights."""
    weights: str | None = None
    settings: Settings = field(default_factory=Settings)
    quantize: Method | None = None


def _llama(hidden: int, mlp: int, layers: int, heads: int, eps: float = 1e-6) -> Preset:
    config = {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "rms_norm_eps": eps,
        "vocab_size": 32000,
        "max_position_embeddings": 2048,
    }
    return Preset(config, "huggyllama/llama-13b", settings=Settings("early gptq"))


def _falcons(size: str, group_size: int, **shape: int) -> dict[str, Preset]:
    config = {"model_type": "falcon", "vocab_size": 65024, "max_position_embeddings": 2048, **shape}
    presets = {
        name: Preset(config, f"tiiuae/{name}", f"tiiuae/{name}", quantize="int8")
        for name in (f"falcon-{size}", f"falcon-{size}-instruct")
    }
    packed, settings = f"TheBloke/falcon-{size}-instruct-GPTQ", Settings("gptq", 4, group_size)
    return presets | {f"falcon-{size}-instruct-4bit": Preset(config, packed, packed, settings)}


PRESETS = {
    "llama-7b-4bit": _llama(4096, 11008, 32, 32),
    "llama-13b-4bit": _llama(5120, 13824, 40, 40),
    "llama-30b-4bit": _llama(6656, 17920, 60, 52),
    "llama-65b-4bit": _llama(8192, 22016, 80, 64, eps=1e-5),
    **_falcons("7b", 64, hidden_size=4544, num_hidden_layers=32, num_attention_heads=71),
    **_falcons(
        "40b",
        -1,
        hidden_size=8192,
        num_hidden_layers=60,
        num_attention_heads=128,
        num_kv_heads=8,
        new_decoder_architecture=True,
    ),
}


def find_preset(name: str) -> Preset | None:
    """A model's folder of the same name wins."""
    return None if existing_path(f"{name}/config.json") else PRESETS.get(name)
