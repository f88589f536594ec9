"""The sampling settings and end tokens that a model's makers advise."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from raysharded.checkpoint.gguf.header import Header
from raysharded.checkpoint.locate import read_json
from raysharded.config import Sampling
from raysharded.errors import InputError

log = logging.getLogger(__name__)

_SETTINGS = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_IN_GGUF = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    return _usable(read_json(path) if path.is_file() else {}, path)


def gguf_sampling_defaults(header: Header) -> dict[str, Any]:
    stated = {n: header.metadata.get(f"general.sampling.{_IN_GGUF.get(n, n)}") for n in _SETTINGS}
    # As float32, 0.7 is 0.699999988.
    rounded = {name: float(f"{x:.6g}") for name, x in stated.items() if isinstance(x, float)}
    return _usable(stated | rounded, header.path)


def _usable(stated: dict[str, Any], path: Path) -> dict[str, Any]:
    defaults = {}
    # A temperature of 0 is no way to sample, and 0 turns the other settings off.
    for name in filter(stated.get, _SETTINGS):
        try:
            defaults[name] = getattr(Sampling(**{name: stated[name]}), name)
        except InputError as error:
            log.warning("%s has a setting that is not used. %s", path, error)
    return defaults


def listed_end_tokens(raw: dict[str, Any], folder: Path | None) -> set[int | None]:
    """Chat models often list their end-of-turn token in only one of their configs."""
    path = folder and folder / "generation_config.json"
    tokens: set[int | None] = set()
    generation = read_json(path) if path and path.is_file() else {}
    for config in (raw, raw.get("text_config") or {}, generation):
        listed = config.get("eos_token_id")
        listed = listed if isinstance(listed, list) else [listed]
        tokens.update(token for token in listed if isinstance(token, int))
    return tokens
