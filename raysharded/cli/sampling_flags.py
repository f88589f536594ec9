"""The sampling settings that `generate`'s flags stand for."""

from __future__ import annotations

import logging
from argparse import Namespace

from raysharded.cli.parser import given
from raysharded.config import Sampling
from raysharded.errors import InputError

log = logging.getLogger(__name__)

_SAMPLING_ONLY = ("seed", "top_k", "top_p", "min_p")


class SamplingFlags:
    def __init__(self, arguments: Namespace) -> None:
        stated, defaults = given(arguments, Sampling), arguments.defaults
        self._sampling = Sampling(**defaults.sampling | stated)
        switches = defaults.sampled_with
        if switches and not any(getattr(arguments, flag) for flag in switches):
            self._sampling = self._sampling.model_copy(update={"temperature": 0.0})
            if unused := [name for name in ("temperature", *_SAMPLING_ONLY) if name in stated]:
                flags = ", ".join(f"--{name.replace('_', '-')}" for name in unused)
                log.warning("Greedy decoding uses no %s: add --do-sample.", flags)
        if self._sampling.logprobs is not None and not arguments.json:
            raise InputError("--logprobs are printed only with --json.")

        self._counted = "max_tokens" in stated
        self._max_length = arguments.max_length or (None if self._counted else defaults.max_length)
        self._min_length = (
            defaults.min_length if arguments.min_length is None else arguments.min_length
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
