"""GPTQ-for-LLaMa's `--benchmark N --check`: a text goes in one token at a time."""

from __future__ import annotations

import logging
import random
import time
from statistics import median

import numpy as np

from raysharded.bench.perplexity import WINDOW
from raysharded.bench.report import Stepwise
from raysharded.engine import streams
from raysharded.engine.request import Output, Sink, TeacherForced
from raysharded.errors import InputError
from raysharded.runtime import Runtime
from raysharded.tokenization.prompts import PromptReader

log = logging.getLogger(__name__)


def choose_tokens(reader: PromptReader, text: str | None, count: int, seed: int) -> list[int]:
    chance = random.Random(seed)
    if text is None and reader.tokenizer is None:
        log.info("The model has no tokenizer, so the tokens are random.")
        return [chance.randrange(reader.vocabulary) for _ in range(count)]
    if text is None:
        from pydoc_data.topics import topics

        log.info("The text is from Python's own manual. For figures that compare, give --text.")
        text = "\n\n".join(topics.values())
    tokens = reader.need_tokenizer().encode(text)
    if len(tokens) < count:
        raise InputError(f"The text has {len(tokens)} tokens, fewer than --tokens {count}.")
    start = chance.randint(0, max(len(tokens) - max(count, WINDOW) - 1, 0))
    return reader.read(tokens[start : start + count], room=0)


def measure(runtime: Runtime, tokens: list[int], adapter: str | None, check: bool) -> Stepwise:
    number, times = runtime.adapters.number(adapter), [time.perf_counter()]

    def start(sink: Sink) -> TeacherForced:
        def timed(event: Output | Exception) -> None:
            times.append(time.perf_counter())
            sink(event)

        return TeacherForced(tokens, number, timed)

    output = Output.join(piece for _, piece in streams.stream(runtime.engine, [start]))
    loss = -np.mean([entry.logprob for entry in output.logprobs or ()])
    return Stepwise(
        len(tokens), median(np.diff(times).tolist()), float(np.exp(loss)) if check else None
    )
