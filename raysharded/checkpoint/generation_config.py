"""The sampling settings and end tokens that a model's makers advise."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from raysharded.checkpoint.locate import read_json
from raysharded.config import Sampling
from raysharded.errors import InputError

log = logging.getLogger(__name__)

_SETTINGS = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    stated, defaults = read_json(path) if path.is_file() else {}, {}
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
