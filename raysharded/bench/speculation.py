"""What speculative decoding gains where the answer copies the prompt, and costs elsewhere."""

from __future__ import annotations

import time
from collections.abc import Iterator
from statistics import median

from raysharded.bench.report import Comparison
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
_CASES = {
    "copying code": (f"{_CODE}\n\n# The same again:\n{_CODE[:20]}", 0.0),
    "random tokens": (_CODE, 1000.0),
    "free text": ("The lighthouse keeper opened the door and", 1.0),
}


def compare(runtime: Runtime, new_tokens: int, repeats: int) -> Iterator[Comparison]:
    scheduler, most = runtime.engine.scheduler, runtime.plan.limits.max_drafts
    for case, (text, temperature) in _CASES.items():
        prompt = runtime.prompts.read(text, room=new_tokens + 1)
        speeds: dict[bool, list[float]] = {True: [], False: []}
        for seed in range(repeats):
            sampling = Sampling(
                max_tokens=new_tokens + 1, temperature=temperature, seed=seed, ignore_eos=True
            )
            for scheduler.speculates in speeds:
                speeds[scheduler.speculates].append(_speed(runtime, prompt, sampling))
        label = f"{case}, with and without --speculate {most}"
        yield Comparison(label, "tokens/s", median(speeds[True]), median(speeds[False]))
    scheduler.speculates = True


def _speed(runtime: Runtime, prompt: list[int], sampling: Sampling) -> float:
    """After the first token."""
    times, start = [], runtime.starter(prompt, sampling)

    def timed(sink: Sink) -> Request:
        def note(event: Output | Exception) -> None:
            times.append(time.perf_counter())
            sink(event)

        return start(note)

    list(streams.stream(runtime.engine, [timed]))
    return (len(times) - 1) / (times[-1] - times[0])
