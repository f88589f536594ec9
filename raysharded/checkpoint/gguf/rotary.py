"""transformers' `rope_parameters` from a GGUF header."""

from __future__ import annotations

import logging
import math
from functools import partial
from typing import Any

from raysharded.checkpoint.containers import tensor_from_bytes
from raysharded.checkpoint.gguf.header import Header
from raysharded.checkpoint.gguf.metadata import Metadata
from raysharded.checkpoint.gguf.views import View
from raysharded.errors import InputError

log = logging.getLogger(__name__)

DIVISORS = "rope_freqs.weight"
LONGEST_CONTEXT = 2**31


def read_divisors(header: Header, pairs: int) -> list[float] | None:
    """Of the frequencies. They are all that a file keeps of Llama 3's and Gemma 4's scalings."""
    if DIVISORS not in header.tensors:
        return None
    view = View.of(header, DIVISORS)
    if view.shape != (pairs,):
        raise InputError(
            f"{header.path} stores {DIVISORS} as {list(view.shape)}, but its metadata implies "
            f"{[pairs]}."
        )
    read = partial(tensor_from_bytes, content=header.read(DIVISORS))
    divisors: list[float] = view.dense().entry.assemble(read).tolist()
    if not all(0 < each < math.inf for each in divisors):
        raise InputError(f"{DIVISORS} in {header.path} is not all positive. The file is damaged.")
    return divisors


def base_of(meta: Metadata, key: str = "rope.freq_base") -> float:
    if (base := meta.number(key, 10_000)) <= 1:
        raise meta.refusal(key, "a number over 1 is needed")
    return base


def rope_parameters(meta: Metadata, divisors: list[float] | None = None) -> dict[str, Any]:
    context = meta.size("context_length", most=LONGEST_CONTEXT)
    kind = meta.choice("rope.scaling.type", "linear", "none", "yarn")
    factor = meta.number("rope.scaling.factor", meta.number("rope.scale_linear", 0))
    factor = 1.0 if kind == "none" else factor or 1.0
    meta.choice("rope.scaling.attn_factor", 1)
    parameters = {"rope_type": "default", "rope_theta": base_of(meta)}
    if divisors and kind == "yarn":
        raise meta.refusal("rope.scaling.type", f"that is not supported beside {DIVISORS}")
    if divisors:  # transformers takes a list of divisors only in this scaling.
        divisors = [each * factor for each in divisors]
        return parameters | {
            "rope_type": "longrope",
            "short_factor": divisors,
            "long_factor": divisors,
            "factor": 1.0,
            "attention_factor": 1.0,
            "original_max_position_embeddings": context,
        }
    if factor == 1:
        return parameters
    parameters |= {"rope_type": kind, "factor": factor}
    return parameters | _yarn(meta, context) if kind == "yarn" else parameters


def _yarn(meta: Metadata, context: int) -> dict[str, Any]:
    original = meta.size("rope.scaling.original_context_length", context, most=LONGEST_CONTEXT)
    parameters: dict[str, Any] = {"original_max_position_embeddings": original}
    for name in ("beta_fast", "beta_slow"):
        if (key := f"rope.scaling.yarn_{name}") in meta:
            parameters[name] = meta.number(key)
    if "rope.scaling.yarn_truncate" in meta:
        parameters["truncate"] = meta.flag("rope.scaling.yarn_truncate", True)
    # The converter writes two settings of different meanings under this key.
    if meta.number("rope.scaling.yarn_attn_factor", 1) != 1:
        log.warning("The GGUF file's yarn_attn_factor is ignored, as it is by llama.cpp.")
    return parameters
