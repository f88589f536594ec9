"""What the flags mean: ours, or with a preset's name, those of the tool that had it."""

from __future__ import annotations

import logging
from argparse import Namespace
from dataclasses import dataclass, field
from typing import Any

from raysharded.checkpoint.presets import find_preset
from raysharded.cli.parser import given
from raysharded.config import LoadOptions, Sampling
from raysharded.errors import InputError

log = logging.getLogger(__name__)

_SAMPLING_ONLY = ("seed", "top_k", "top_p", "min_p")


@dataclass(frozen=True)
class Dialect:
    defaults: dict[str, Any] = field(default_factory=dict)
    min_length: int = 0
    max_length: int | None = None
    sampled_with: tuple[str, ...] | None = ("do_sample", "temperature")
    """The flags that turn sampling on. None means that it always is."""
    older_tool: bool = False
    """Those print a raw prompt with its continuation, and keep an empty Alpaca input."""


OURS = Dialect()
DIALECTS = {
    "llmtune": Dialect({"top_p": 0.95, "top_k": 50}, 10, 200, sampled_with=None, older_tool=True),
    "falcontune": Dialect(
        {"max_tokens": 400, "top_p": 0.95, "top_k": 40, "temperature": 0.8},
        sampled_with=("do_sample",),
        older_tool=True,
    ),
}

OLDER_OUTPUT = "alpaca_lora"
_OLDER_TRAINING = {
    **{"batch_size": 2, "epochs": 3, "warmup_steps": 50, "val_set_size": 0.2},
    **{"lora_r": 8, "lora_alpha": 16, "lora_dropout": 0.05},
    **{"cutoff_len": 256, "truncate": "left", "template": "llmtune", "train_on_prompt": True},
}
# falcontune's own default names linears that Falcon lacks; its README gives this one.
_OLDER_TARGETS = {"llmtune": ["q_proj", "v_proj"], "falcontune": ["query_key_value"]}


def training_defaults(options: LoadOptions) -> dict[str, Any]:
    preset = find_preset(options.model)
    older = _OLDER_TRAINING | {"target_modules": _OLDER_TARGETS[preset.tool]} if preset else {}
    return older | ({"cutoff_len": options.max_context} if options.max_context else {})


class SamplingFlags:
    def __init__(self, arguments: Namespace, dialect: Dialect) -> None:
        stated = given(arguments, Sampling)
        self._sampling = Sampling(**dialect.defaults | stated)
        switches = dialect.sampled_with
        if switches and not any(getattr(arguments, flag) for flag in switches):
            self._sampling = self._sampling.model_copy(update={"temperature": 0.0})
            if unused := [name for name in ("temperature", *_SAMPLING_ONLY) if name in stated]:
                flags = ", ".join(f"--{name.replace('_', '-')}" for name in unused)
                log.warning("Greedy decoding uses no %s: add --do-sample.", flags)
        if self._sampling.logprobs is not None and not arguments.json:
            raise InputError("--logprobs are printed only with --json.")
        if arguments.num_beams != 1:
            raise InputError("Beam search is not supported. Leave --num-beams out.")

        self._counted = "max_tokens" in stated
        self._max_length = arguments.max_length or (None if self._counted else dialect.max_length)
        self._min_length = (
            dialect.min_length if arguments.min_length is None else arguments.min_length
        )

    def for_prompt(self, length: int) -> Sampling:
        """--min-length and --max-length count the prompt too."""
        most = self._sampling.max_tokens
        if self._max_length is not None:
            room = self._max_length - length
            if room < 1:
                raise InputError(
                    f"The prompt has {length} tokens, so a --max-length of {self._max_length} "
                    "leaves none for the answer. Raise it, or use --max-new-tokens."
                )
            most = min(room, most) if self._counted and most else room
        least = max(self._sampling.min_tokens, self._min_length - length)
        return self._sampling.model_copy(update={"max_tokens": most, "min_tokens": least})
