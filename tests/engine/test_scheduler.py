import random
from collections import deque
from itertools import chain

import pytest

from raysharded.engine.scheduler import Scheduler, Sequence
from raysharded.kernels.interface import blocks_for
from raysharded.stage.model_runner import Limits


def contents(sequence, positions):
    """What each slot must hold: it depends on the lineage and on every token up to its own."""
    return {
        (sequence.blocks[p // 16], p % 16): (sequence.cache_salt, sequence.tokens[: p + 1])
        for p in positions
    }


@pytest.mark.parametrize("seed", range(60))
def test_every_step_reads_its_own_tokens_and_every_sequence_ends(seed):
    """Steps run against a model of the pool, amid sharing, cancelling, pre-emption and losses."""
    rng = random.Random(seed)
    context, losses = rng.randint(8, 120), seed % 4

    def any_pipeline():
        tokens, blocks = rng.randint(1, 40), blocks_for(context) + rng.randint(0, 12)
        return Limits(context, blocks, tokens, rng.randint(1, tokens)), rng.randint(1, 4)

    def next_step():
        for sequence in scheduler.running:
            if sequence.suspect and sequence.pending <= 0:
                span = scheduler.take_suspect(sequence)
                if span.stop >= sequence.suspect.stop:
                    sequence.suspect = range(0)
                return [span]
        spans = scheduler.schedule()
        assert all(s.stop <= s.sequence.suspect.start for s in spans if s.sequence.suspect)
        return spans

    limits, depth = any_pipeline()
    scheduler, pool, in_flight, live = Scheduler(limits, depth), {}, deque(), {}
    stems = [[rng.randrange(2) for _ in range(context)] for _ in range(2)]
    arrivals = [rng.choice(stems)[: rng.randint(1, context - 1)] for _ in range(20)]

    for _ in range(100_000):
        if arrivals and rng.random() < 0.3:
            sequence = Sequence(arrivals.pop(), rng.choice([b"a", b"b"]), rng.random() < 0.9)
            live[sequence] = rng.randint(len(sequence.tokens) + 1, context)
            scheduler.add(sequence)
        if live and rng.random() < 0.005:
            del live[cancelled := rng.choice(list(live))]
            scheduler.remove(cancelled)
        if rng.random() < 0.002:
            scheduler.distrust_cache()
        if losses and in_flight and rng.random() < 0.05:
            for span, _ in chain.from_iterable(in_flight):
                if span.current:
                    span.sequence.suspect = range(span.start, span.stop)
            losses, pool, in_flight, (limits, depth) = losses - 1, {}, deque(), any_pipeline()
            scheduler.restart(limits, depth)
        # Asked twice, since a call may only admit a suspect.
        while len(in_flight) < depth and (spans := next_step() or next_step()):
            sizes = [span.stop - span.start for span in spans]
            assert min(sizes) > 0 and sum(sizes) <= limits.step_tokens
            assert len(spans) <= limits.step_sequences
            assert sizes == sorted(sizes, key=lambda size: size > 1)
            assert all(span.stop <= len(span.sequence.tokens) for span in spans)
            for span in spans:
                pool.update(contents(span.sequence, range(span.start, span.stop)))
            for span in spans:
                assert contents(span.sequence, range(span.stop)).items() <= pool.items()
            in_flight.append([(span, span.stop == len(span.sequence.tokens)) for span in spans])
        assert in_flight or not live, "stalled"
        for span, sampling in in_flight.popleft() if in_flight else ():
            if span.current and sampling:
                span.sequence.tokens.append(rng.randrange(2))
                if len(span.sequence.tokens) == live[span.sequence]:
                    del live[span.sequence]
                    scheduler.remove(span.sequence)
        scheduler.audit()
        if not arrivals and not live:
            break
    assert not live and scheduler.pool.free == limits.kv_blocks


def test_decodes_are_spread_over_the_steps_in_flight():
    scheduler = Scheduler(Limits(64, 100, 64, 64), depth=3)
    for _ in range(11):
        scheduler.add(Sequence([0]))
    assert [len(scheduler.schedule()) for _ in range(4)] == [4, 4, 3, 0]


def test_one_long_prompt_keeps_every_stage_busy():
    scheduler = Scheduler(Limits(4096, 256, 512, 8), depth=2)
    scheduler.add(Sequence([0] * 4000))
    assert [(s.start, s.stop) for _ in range(2) for s in scheduler.schedule()] == [
        (0, 512),
        (512, 1024),
    ]


def run_alone(scheduler, tokens):
    scheduler.add(sequence := Sequence(tokens))
    while scheduler.schedule():
        pass
    scheduler.remove(sequence)
    return sequence.cached_tokens


def test_prompts_that_arrive_together_compute_their_prefix_once():
    scheduler = Scheduler(Limits(256, 64, 256, 8), depth=1)
    for question in range(4):
        scheduler.add(Sequence([7] * 100 + [question] * 3))
    assert [(s.start, s.stop) for s in scheduler.schedule()] == [(0, 103), *[(96, 103)] * 3]
    assert scheduler.pool.used == 6 + 4


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    scheduler = Scheduler(Limits(96, 6, 96, 8), depth=1)
    a, b = [1] * 33, [2] * 33
    assert [run_alone(scheduler, tokens) for tokens in (a, b, a, [3] * 47)] == [0, 0, 32, 0]
    assert (run_alone(scheduler, a), scheduler.pool.used) == (32, 0)
    assert run_alone(scheduler, b) == 16
    assert run_alone(scheduler, a[:32]) == 16  # The last token has to run.
