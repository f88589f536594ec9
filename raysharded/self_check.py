"""Compare a tiny model of a type with transformers, before a real one of that type is loaded."""

from __future__ import annotations

import copy
import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import torch

from raysharded.config import LoadOptions, Sampling
from raysharded.engine import streams
from raysharded.errors import InputError, RayShardedError, summary
from raysharded.models.config import transformers_config
from raysharded.models.transformers.build import auto_class, quiet_transformers
from raysharded.models.transformers.tiny import randomize, tiny_config
from raysharded.models.transformers.verified import is_verified
from raysharded.runtime import Runtime

log = logging.getLogger(__name__)

TOLERANCE = 1e-3
"""On the largest difference between logits, in float32."""
_MOST_PARAMETERS = 50_000_000
_PROMPT_LENGTHS, _NEW_TOKENS, _STEP_TOKENS = (45, 23), 6, 16

Start = Callable[[LoadOptions], Runtime]
"""Loads a model in this process."""


def check_type(raw: dict[str, Any], start: Start) -> None:
    """Unless the sweep has passed this type with this release of transformers."""
    if is_verified(kind := raw["model_type"]):
        return
    log.info("Checking a tiny %s model against transformers, since this type is untested.", kind)
    try:
        with tempfile.TemporaryDirectory() as folder, _quiet():
            tiny = tiny_config(raw)
            config = transformers_config(tiny)
            build = partial(
                auto_class(tiny).from_config,
                config,
                dtype=torch.float32,
                attn_implementation="eager",
                trust_remote_code=False,
            )
            with torch.device("meta"):
                if build().num_parameters() > _MOST_PARAMETERS:
                    raise InputError("its config could not be made small enough")
            reference = build()
            randomize(reference.eval())
            reference.save_pretrained(folder)
            with closing(start(options_for(folder, 1))) as runtime:
                stages = min(runtime.checkpoint.spec.max_stages, 3)
            with closing(start(options_for(folder, stages))) as runtime:
                error = largest_error(runtime, reference)
        problem = (
            None if error <= TOLERANCE else f"its logits differ from transformers' by {error:.2g}"
        )
    except Exception as error:  # transformers raises many kinds.
        problem = summary(error) if isinstance(error, RayShardedError) else f"{error!r:.300}"
    if problem:
        raise InputError(
            f"The model has the unsupported architecture (model_type {kind!r}): a tiny copy of it "
            f"failed the comparison with transformers: {problem.rstrip('.')}."
        )


def options_for(folder: str, stages: int) -> LoadOptions:
    return LoadOptions(
        model=folder,
        model_impl="transformers",
        quantize="none",
        dtype="float32",
        num_gpus=0,
        stages=stages,
        step_tokens=_STEP_TOKENS,
    )


def prompts_for(vocab_size: int) -> list[list[int]]:
    """From the lower half, since special tokens tend to come last."""
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randint(10, vocab_size // 2, (n,), generator=generator).tolist()
        for n in _PROMPT_LENGTHS
    ]


@torch.no_grad()
def largest_error(runtime: Runtime, reference: Any) -> float:
    """Over a prompt's logits in chunks, and over greedy decoding of two requests in a batch."""

    def expected(tokens: list[int]) -> torch.Tensor:
        # A copy, since some rotary embeddings remember the longest length that they have seen.
        return copy.deepcopy(reference)(input_ids=torch.tensor([tokens])).logits[0]

    prompts = prompts_for(runtime.checkpoint.spec.vocab_size)
    with runtime.asking_logits(prompts[0], None) as answer:
        errors = [(torch.tensor(answer.result()) - expected(prompts[0])).abs().max()]
    sampling = Sampling(
        max_tokens=_NEW_TOKENS, temperature=0, ignore_eos=True, logprobs=0, repetition_penalty=1
    )
    answers: list[list[tuple[int, float]]] = [[] for _ in prompts]
    for index, piece in streams.stream(
        runtime.engine, [runtime.starter(p, sampling) for p in prompts]
    ):
        answers[index] += zip(
            piece.token_ids, (each.logprob for each in piece.logprobs or ()), strict=True
        )
    for prompt, pairs in zip(prompts, answers, strict=True):
        tokens, logprobs = map(list, zip(*pairs, strict=True))
        table = expected(prompt + tokens)[len(prompt) - 1 : -1].log_softmax(-1)
        chosen = table[range(len(tokens)), tokens]
        # The second term is 0 if each token is transformers' greedy choice too.
        errors += [(chosen - torch.tensor(logprobs)).abs().max(), (table.amax(-1) - chosen).max()]
    return torch.stack(errors).max().nan_to_num(torch.inf).item()


@contextmanager
def _quiet() -> Iterator[None]:
    """The tiny model's plan and progress would be taken for the real one's."""
    from transformers.utils import logging as transformers_logging

    ours, bars = logging.getLogger("raysharded"), transformers_logging.is_progress_bar_enabled()
    level = ours.level
    ours.setLevel(logging.ERROR)
    transformers_logging.disable_progress_bar()
    try:
        with quiet_transformers():
            yield
    finally:
        ours.setLevel(level)
        if bars:
            transformers_logging.enable_progress_bar()
