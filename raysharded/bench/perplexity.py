"""Perplexity by the method of GPTQ-for-LLaMa's `--eval`, so that figures compare."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from raysharded.engine import streams
from raysharded.errors import InputError
from raysharded.runtime import Runtime
from raysharded.terminal import OnProgress
from raysharded.tokenization.prompts import PromptReader

WINDOW = 2048


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    tokens: int
    """In all windows. The first of each is not predicted."""
    windows: int
    context: int


def cut_windows(reader: PromptReader, name: str, text: str, context: int) -> list[list[int]]:
    """The text is tokenized once, so only the first window can begin with a start token."""
    tokens = reader.need_tokenizer().encode(text)
    if len(tokens) < context:
        remedy = f" or --context {len(tokens)}" if len(tokens) > 1 else ""
        raise InputError(
            f"{name} has {len(tokens)} token(s), fewer than one window of {context}. "
            f"Give a longer text{remedy}."
        )
    starts = range(0, len(tokens) - context + 1, context)
    return [reader.read(tokens[start : start + context], room=0) for start in starts]


def measure(
    runtime: Runtime, windows: list[list[int]], adapter: str | None, on_progress: OnProgress
) -> Perplexity:
    losses: list[float] = []
    # All are asked for at once, so that every stage has work.
    scorers = [runtime.scorer(window, 0, adapter) for window in windows]
    with closing(streams.stream(runtime.engine, scorers)) as answers:
        for _, answer in answers:
            losses.append(-fmean(entry.logprob for entry in answer.logprobs or ()))
            on_progress(len(losses), len(windows))
    context = len(windows[0])
    return Perplexity(float(np.exp(np.mean(losses))), len(windows) * context, len(windows), context)
