"""What speculative decoding gains where drafts are accepted, and costs where they are not."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import NamedTuple

from raysharded.bench.report import Comparison, Workload
from raysharded.config import Sampling
from raysharded.engine import streams
from raysharded.engine.request import Output, Request, Sink
from raysharded.runtime import Runtime

_CODE = '''def restock(shelves, deliveries, limit=40):
    """Put each delivery on its shelf, and return whatever did not fit."""
    left_over = {}
    for product, amount in deliveries.items():
        room = limit - shelves.get(product, 0)
        if amount > room:
            left_over[product] = amount - room
        shelves[product] = shelves.get(product, 0) + min(amount, room)
    return left_over
'''
_STORY = "The lighthouse keeper opened the door and"
_TEXTS = {
    "copying code": (f"{_CODE}\n\n# The same again:\n{_CODE[:20]}", 0.0),
    "free text, greedy": (_STORY, 0.0),
    "free text, at temperature 1": (_STORY, 1.0),
}
_NOISE_TEMPERATURE = 1000.0
"""The noise then decides alone. An n-gram is never right, and a drafter, which shares the noise,
nearly always."""


class _Run(NamedTuple):
    seconds: float
    """After the first token."""
    drafts: int
    accepted: int


def compare(runtime: Runtime, workload: Workload, random_weights: bool) -> Iterator[Comparison]:
    """Random weights show what drafts cost. Only real ones show how many are accepted."""
    plan, tokens = runtime.plan, workload.new_tokens
    measure = partial(_measure, runtime, workload)
    [noise] = workload.prompts(1, runtime.prompts.vocabulary)
    cases = {}
    if not random_weights:
        read = partial(runtime.prompts.read, room=tokens + 1)
        cases = {case: (read(text), heat) for case, (text, heat) in _TEXTS.items()}
    if random_weights or not plan.drafter:
        cases["no draft is right"] = noise, 0.0 if plan.drafter else _NOISE_TEMPERATURE

    for case, (prompt, temperature) in cases.items():
        runs = measure(prompt, temperature)
        speeds = (median(tokens / run.seconds for run in each) for each in runs)
        yield Comparison(f"{case}, with {plan.proposer} and without", "tokens/s", *speeds)
        if drafts := sum(run.drafts for run in runs[0]):
            accepted = sum(run.accepted for run in runs[0])
            yield Comparison(f"{case}, accepted and checked", "drafts", accepted, drafts)
    if plan.drafter:
        runs = measure(noise, _NOISE_TEMPERATURE, fixes_drafts=True)
        steps = (median(1e3 * x.seconds / (tokens - x.accepted) for x in each) for each in runs)
        label = f"a step that makes and checks {plan.limits.max_drafts} drafts, and a plain one"
        yield Comparison(label, "ms", *steps)


def _measure(
    runtime: Runtime,
    workload: Workload,
    prompt: list[int],
    temperature: float,
    fixes_drafts: bool = False,
) -> tuple[list[_Run], list[_Run]]:
    """With speculation and without, in turns."""
    scheduler, most = runtime.engine.scheduler, workload.new_tokens + 1
    runs: dict[bool, list[_Run]] = {True: [], False: []}
    scheduler.fixes_drafts = fixes_drafts
    for seed in range(workload.repeats):
        sampling = Sampling(max_tokens=most, temperature=temperature, seed=seed, ignore_eos=True)
        for scheduler.speculates, own in runs.items():
            own.append(_run(runtime, prompt, sampling))
    scheduler.speculates, scheduler.fixes_drafts = True, False
    return runs[True], runs[False]


def _run(runtime: Runtime, prompt: list[int], sampling: Sampling) -> _Run:
    engine = runtime.engine
    drafts, accepted = engine.draft_tokens, engine.accepted_draft_tokens
    times, start = [], runtime.starter(prompt, sampling)

    def timed(sink: Sink) -> Request:
        def note(event: Output | Exception) -> None:
            times.append(time.perf_counter())
            sink(event)

        return start(note)

    list(streams.stream(engine, [timed]))
    return _Run(
        seconds=times[-1] - times[0],
        drafts=engine.draft_tokens - drafts,
        accepted=engine.accepted_draft_tokens - accepted,
    )
