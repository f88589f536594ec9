import random
from collections import deque
from itertools import chain
from unittest.mock import patch

import numpy as np
import pytest

from raysharded.engine.scheduler import Scheduler
from raysharded.engine.sequence import Sequence
from raysharded.kernels.interface import blocks_for
from raysharded.layers.caches import window_blocks
from raysharded.protocol import SchedulerOutput
from raysharded.stage.limits import Limits, Pools
from raysharded.tokenization.images import PromptImage

GROUPS = ["full", "window", "full window", "recurrent", "full recurrent", "full window recurrent"]


class Answer(Sequence):
    longest = 0
    tokens_left = property(lambda self: self.longest - len(self.tokens))


class Stage:
    """A model of what a stage holds, which learns of blocks only from the steps' changes. A slot's
    or a state's value depends on the salt and on every token and image up to its own."""

    def __init__(self, rng):
        self.slots, self.states, self.tables, self.tokens, self.rng = {}, {}, {}, {}, rng

    def run(self, spans, cache):
        """For each span: its new tokens, of which all but the last are accepted drafts."""
        copies, freed = cache.take_updates()
        for source, target in copies:
            self.states[target] = self.states.get(source)
        for row in freed:
            self.states.pop(row, None)
        exact, news = [], []
        for span in spans:
            sequence, row = span.sequence, span.sequence.row
            if span.is_new:
                self.tokens[row] = list(sequence.tokens)
            for windowed, _, first, blocks in cache.take_new_blocks(sequence):
                self.tables.update({(windowed, row, i): b for i, b in enumerate(blocks, first)})
            tokens, count = self.tokens[row], span.stop - span.start
            start = min(span.start, len(tokens) - 1)
            accepted = self.rng.randrange(count) if span.is_decode else 0
            news.append([self.rng.randrange(2) for _ in range(accepted + bool(span.sample))])
            drafted = tokens + news[-1][:accepted] + [9] * count
            exact.append((sequence, drafted, start, start + count))
            tokens += news[-1]
            if cache.is_recurrent:
                assert not start or self.states[row] == value(sequence, tokens, start)
                stop = start + (1 + accepted if span.is_decode else count)
                self.states[row] = value(sequence, tokens, stop)
        for group in cache.groups:
            for own in exact:
                self.slots.update(self._contents(group, *own))
            for sequence, tokens, start, stop in exact:
                oldest = max(start + 1 - group.window, 0) if group.window else 0
                read = self._contents(group, sequence, tokens, oldest, stop)
                assert read.items() <= self.slots.items()
        return news

    def _contents(self, group, sequence, tokens, start, stop):
        table, key = group.table(sequence), (bool(group.window), sequence.row)
        assert start // 16 >= table.first and stop <= 16 * table.stop
        return {
            (group.window, self.tables[*key, p // 16], p % 16): value(sequence, tokens, p + 1)
            for p in range(start, stop)
        }


def value(sequence, tokens, count):
    images = tuple(image for image in sequence.images if image.start < count)
    return sequence.cache_salt, bytes(tokens[:count]), images


def some_images(rng, length, longest):
    """From few enough places and contents that sequences have some in common."""
    starts = [start for start in range(3, length - longest + 1, 29) if rng.random() < 0.7]
    return tuple(
        PromptImage(start, longest, 1, 1, b"", rng.choice([b"x", b"y"])) for start in starts
    )


@pytest.mark.parametrize("seed", range(216))
def test_every_step_reads_its_own_tokens_and_every_sequence_ends(seed):
    """Steps run against a model of the pools, amid sharing, drafts, preemption and losses.
    The last seeds have offloaded experts."""
    rng, groups = random.Random(seed), GROUPS[seed % len(GROUPS)]
    context, losses, window = rng.randint(8, 170), seed // len(GROUPS) % 4, rng.randint(1, 50)
    image_tokens = rng.randint(2, 28) if 120 <= seed < 168 or seed >= 204 else 0
    whole_images = image_tokens > 0 and "recurrent" not in groups

    def any_pipeline():
        tokens, whole = rng.randint(image_tokens if whole_images else 1, 40), blocks_for(context)
        least = (whole, min(whole, window_blocks(window, tokens)), 1)
        names = ("full", "window", "recurrent")
        sizes = zip(names, least, strict=True)
        pools = Pools(*((name in groups) * (size + rng.randint(0, 8)) for name, size in sizes))
        sizes = (context, pools, tokens, rng.randint(1, tokens), window)
        depth = rng.randint(1, 4)
        limits = Limits(
            *sizes,
            whole_images=whole_images,
            stages=depth,
            max_drafts=rng.choice([0, 7]),
            streamed_tokens=rng.randint(1, 50) if seed >= 168 else 0,
        )
        return limits, depth, rng.randint(0, 1)

    def next_step():
        for sequence in scheduler.running:
            if sequence.suspect and sequence.pending <= 0:
                spans = scheduler.take_suspect(sequence)
                if spans and spans[0].stop >= sequence.suspect.stop:
                    sequence.suspect = range(0)
                return spans
        spans = scheduler.schedule(is_idle=not in_flight)
        assert all(s.stop <= s.sequence.suspect.start for s in spans if s.sequence.suspect)
        return spans

    scheduler, stage, in_flight, live = Scheduler(*any_pipeline()), Stage(rng), deque(), {}
    stems = [[rng.randrange(2) for _ in range(context)] for _ in range(2)]
    arrivals = [rng.choice(stems)[: rng.randint(1, context - 1)] for _ in range(20)]

    for _ in range(100_000):
        if arrivals and rng.random() < 0.3:
            sequence = Answer(arrivals.pop(), rng.choice([b"a", b"b"]), rng.random() < 0.9)
            if image_tokens:
                sequence.images = some_images(rng, len(sequence.tokens), image_tokens)
            live[sequence] = sequence.longest = rng.randint(len(sequence.tokens) + 1, context)
            scheduler.add(sequence)
        if live and rng.random() < 0.005:
            del live[cancelled := rng.choice(list(live))]
            scheduler.remove(cancelled)
        if rng.random() < 0.002:
            scheduler.distrust_cache()
        if losses and in_flight and rng.random() < 0.05:
            for span, _ in chain.from_iterable(in_flight):
                if span.current:
                    known = len(span.sequence.tokens)
                    span.sequence.suspect = range(min(span.start, known - 1), min(span.stop, known))
            losses, stage, in_flight = losses - 1, Stage(rng), deque()
            scheduler.restart(*any_pipeline())
        limits = scheduler.limits
        # Asked again, since a call may only admit or preempt a suspect.
        while len(in_flight) < scheduler.most_in_flight and (
            spans := next_step() or next_step() or next_step()
        ):
            sizes = [span.stop - span.start for span in spans]
            assert min(sizes) > 0 and sum(sizes) <= limits.step_tokens
            assert len(spans) <= limits.step_sequences
            kinds = [0 if span.is_decode else min(span.stop - span.start, 2) for span in spans]
            assert kinds == sorted(kinds)
            if any(kinds):
                assert all(span.stop == span.start + 1 for span in spans if span.is_decode)
            for span in spans:
                own = span.sequence
                assert span.stop <= (own.longest - 1 if span.is_decode else len(own.tokens))
            for span in spans if whole_images else ():
                cuts = (span.start, span.stop)
                assert not any(x.start < cut < x.stop for x in span.sequence.images for cut in cuts)
            in_flight.append(list(zip(spans, stage.run(spans, scheduler.cache), strict=True)))
        assert in_flight or not live, "stalled"
        if in_flight and limits.streamed_tokens:
            record_time(scheduler, [span for span, _ in in_flight[0]], decode=0.25)
        for span, tokens in in_flight.popleft() if in_flight else ():
            if span.current and tokens:
                span.sequence.tokens += tokens
                scheduler.settle(span, len(tokens))
                if len(span.sequence.tokens) == live[span.sequence]:
                    del live[span.sequence]
                    scheduler.remove(span.sequence)
        scheduler.audit()
        if not arrivals and not live:
            break
    assert not live and scheduler.cache.used == 0


def record_time(scheduler, spans, decode):
    """A step with a prompt takes a second."""
    step = SchedulerOutput(
        np.array([sizes_of(spans)] * 3), num_decodes=sum(s.is_decode for s in spans)
    )
    scheduler.record_time(step, decode if step.num_decodes == len(spans) else 1.0)


def decoding(scheduler, count):
    """That many sequences, each with a first token."""
    for _ in range(count):
        scheduler.add(Sequence([0]))
    for span in scheduler.schedule():
        span.sequence.tokens.append(0)
        scheduler.settle(span, 1)
    return scheduler


def test_decodes_make_room_for_an_image_that_must_be_whole():
    scheduler = decoding(Scheduler(Limits(64, Pools(100), 20, 8, whole_images=True), depth=1), 4)
    scheduler.add(Sequence([0] * 30, images=(PromptImage(0, 18, 1, 1, b"", b"x"),)))
    assert [span.stop - span.start for span in scheduler.schedule()] == [1, 1, 18]


def test_decodes_are_spread_over_the_steps_in_flight():
    scheduler = decoding(Scheduler(Limits(64, Pools(100), 64, 64), depth=3), 11)
    assert [len(scheduler.schedule()) for _ in range(4)] == [4, 4, 3, 0]


def test_each_group_of_decodes_runs_one_step_ahead():
    scheduler = decoding(Scheduler(Limits(64, Pools(100), 64, 64), depth=3, lookahead=1), 11)
    with patch.object(Sequence, "tokens_left", 9):
        steps = [[span.sequence for span in scheduler.schedule()] for _ in range(7)]
    assert [len(step) for step in steps] == [4, 4, 3, 4, 4, 3, 0] and steps[3:6] == steps[:3]


def test_a_short_prompt_gets_its_share_beside_a_long_one():
    scheduler = Scheduler(Limits(32768, Pools(4096), 2048, 8), depth=1)
    scheduler.add(Sequence([0] * 30000))
    assert sizes_of(scheduler.schedule()) == [2048]
    scheduler.add(Sequence([1] * 100))
    scheduler.add(Sequence([2] * 9000))
    assert sizes_of(scheduler.schedule()) == [100, 974, 974]


def test_prompts_that_share_steps_finish_one_image_before_they_begin_another():
    """The first stage keeps few images' embeddings, and would encode the others for each chunk."""
    scheduler, chunks = Scheduler(Limits(4096, Pools(1024), 512, 8), depth=1), []
    for index in range(4):
        starts = (index + 3, 1500)
        images = tuple(PromptImage(at, 1200, 1, 1, b"", bytes([index, at % 7])) for at in starts)
        scheduler.add(Sequence([index] * 2750, images=images))
    for spans in iter(scheduler.schedule, []):
        for span in spans:
            chunks += span.sequence.images_in(span.start, span.stop)
        assert sum(bool(x.image_across(x.num_computed_tokens)) for x in scheduler.running) <= 1
    assert len(set(chunks)) == 8 and len(chunks) <= 8 * 4


def test_chunks_follow_the_measured_time_while_anything_decodes():
    scheduler = decoding(Scheduler(Limits(32768, Pools(4096), 4096, 8), depth=1), 1)
    scheduler.add(Sequence([1] * 30000))
    for seconds_per_token, expected in ((25e-6, 1000), (1e-3, 257)):
        for _ in range(8):
            spans = scheduler.schedule()
            spans[0].sequence.tokens.append(0)
            scheduler.settle(spans[0], 1)
            step = SchedulerOutput(np.array([sizes_of(spans)] * 3), num_decodes=1)
            scheduler.prefill_budget.record(step, seconds_per_token * sum(sizes_of(spans)))
        assert expected - 128 <= sum(sizes_of(spans)) <= expected
    scheduler.remove(spans[0].sequence)
    assert sizes_of(scheduler.schedule()) == [4096]


def test_long_twins_compute_their_prefix_once():
    scheduler = Scheduler(Limits(4096, Pools(2048), 512, 8), depth=1)
    for question in range(4):
        scheduler.add(Sequence([7] * 3200 + [question] * 3))
    assert sum(sum(sizes_of(spans)) for spans in iter(scheduler.schedule, [])) == 3200 + 4 * 3


def sizes_of(spans):
    return [span.stop - span.start for span in spans]


def test_one_long_prompt_keeps_every_stage_busy():
    scheduler = Scheduler(Limits(4096, Pools(256), 512, 8), depth=2)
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
    scheduler = Scheduler(Limits(256, Pools(64), 256, 8), depth=1)
    for question in range(4):
        scheduler.add(Sequence([7] * 100 + [question] * 3))
    assert [(s.start, s.stop) for s in scheduler.schedule()] == [(0, 103), *[(96, 103)] * 3]
    assert scheduler.cache.used == 6 + 4


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    scheduler = Scheduler(Limits(96, Pools(6), 96, 8), depth=1)
    a, b = [1] * 33, [2] * 33
    assert [run_alone(scheduler, tokens) for tokens in (a, b, a, [3] * 47)] == [0, 0, 32, 0]
    assert (run_alone(scheduler, a), scheduler.cache.used) == (32, 0)
    assert run_alone(scheduler, b) == 16
    assert run_alone(scheduler, a[:32]) == 16  # The last token has to run.


def test_a_window_frees_the_blocks_behind_it():
    scheduler = Scheduler(Limits(4096, Pools(window=100), 32, 8, window=64), depth=1)
    scheduler.add(Sequence(list(range(1000))))
    held = [scheduler.cache.used for _ in iter(scheduler.schedule, [])]
    assert len(held) == 32 and max(held) == 7


def test_a_prefix_hit_needs_only_the_blocks_in_its_window():
    scheduler = Scheduler(Limits(4096, Pools(window=8), 32, 8, window=64), depth=1)
    prompt = list(range(1000))
    assert [run_alone(scheduler, p) for p in (prompt, [*prompt, 1, 2], prompt[:500])] == [0, 992, 0]


def hybrid(states):
    return Scheduler(Limits(1024, Pools(full=256, states=states), 256, 8), depth=1)


def test_recurrent_state_resumes_only_from_a_snapshot():
    scheduler, prompt = hybrid(states=4), list(range(100))
    asked = (prompt, prompt, prompt[:70], [*prompt, *prompt])
    assert [run_alone(scheduler, tokens) for tokens in asked] == [0, 80, 0, 80]


def test_state_is_saved_where_two_prompts_parted():
    scheduler = hybrid(states=3)
    asked = ([7] * 100 + [question] * 90 for question in range(4))
    assert [run_alone(scheduler, tokens) for tokens in asked] == [0, 0, 96, 96]


def test_prompts_that_arrive_together_wait_for_their_prefix_s_state():
    scheduler = hybrid(states=6)
    for question in range(4):
        scheduler.add(Sequence([7] * 100 + [question] * 90))
    steps = iter(scheduler.schedule, [])
    assert sum(span.stop - span.start for spans in steps for span in spans) == 96 + 4 * 94


def test_a_finished_request_s_row_is_reported_once():
    scheduler = Scheduler(Limits(64, Pools(full=8, states=2), 64, 8, shares_prefixes=False), 1)
    assert [run_alone(scheduler, [1] * 40) for _ in range(2)] == [0, 0]
    assert [scheduler.cache.take_updates() for _ in range(2)] == [([], [0]), ([], [])]


def offloading(streamed=8192, depth=1, lookahead=0, **pools):
    limits = Limits(2**16, Pools(2**13, **pools), 8192, 16, 128, streamed_tokens=streamed)
    return Scheduler(limits, depth, lookahead)


def prefill(scheduler, *prompts):
    """Each step's chunks."""
    for sequence in (sequences := [Sequence(tokens) for tokens in prompts]):
        scheduler.add(sequence)
    steps = [[s for s in spans if not s.is_decode] for spans in iter(scheduler.schedule, [])]
    for sequence in sequences:
        scheduler.remove(sequence)
    return [sizes_of(spans) for spans in steps if spans]


@pytest.mark.parametrize("pools", [{}, {"states": 8}, {"window": 600}])
@pytest.mark.parametrize(("streamed", "depth"), [(8192, 1), (8192, 2), (5000, 1), (5000, 2)])
@pytest.mark.parametrize("decodes", [0, 3])
def test_a_prompt_that_fits_a_step_streams_experts_once(pools, streamed, depth, decodes):
    scheduler = decoding(offloading(streamed, depth, **pools), decodes)
    for length in (8192, 8191, 24):
        assert prefill(scheduler, [length] * length) == [[length]]


@pytest.mark.parametrize("seed", range(12))
def test_a_streaming_step_is_short_only_if_no_prompt_is_left(seed):
    """Prompts arrive at any time, and stay as decodes."""
    rng = random.Random(seed)
    streamed, pools = rng.choice([2000, 8192, 20000]), rng.choice([{}, {"states": 16}])
    scheduler = offloading(streamed, rng.randint(1, 3), **pools)
    arrivals = [[index] * rng.randint(1, rng.choice([50, 12000])) for index in range(10)]
    while arrivals or not all(each.is_decoding for each in scheduler.running):
        while arrivals and rng.random() < 0.6:
            scheduler.add(Sequence(arrivals.pop()))
        spans = scheduler.schedule(is_idle=True)
        chunks = sizes_of(span for span in spans if not span.is_decode)
        if chunks and not all(each.is_decoding for each in scheduler.running):
            assert sum(chunks) > min(streamed, 8192) - 16
        record_time(scheduler, spans, decode=0.25)
        for span in (span for span in spans if span.sample):
            span.sequence.tokens.append(0)
            scheduler.settle(span, 1)


def test_chunks_overlap_the_stages_if_each_is_worth_streaming_for():
    assert prefill(offloading(2048, depth=2), [1] * 8192) == [[4096], [4096]]


def test_chunks_beside_decodes_are_worth_streaming_for():
    assert prefill(decoding(offloading(2048), 1), [1] * 7000) == [[2048], [2048], [2904]]


def test_prompts_take_turns_at_whole_streaming_steps():
    steps = prefill(offloading(), [1] * 16384, [2] * 8000, [3] * 100)
    assert steps == [[8192], [8000, 100, 92], [8100]]


def test_an_open_image_does_not_cut_a_streaming_step_short():
    scheduler = offloading()
    for index in range(2):
        scheduler.add(Sequence([index] * 16384, images=(PromptImage(8000, 400, 1, 1, b"", b"x"),)))
    assert [sizes_of(spans) for spans in iter(scheduler.schedule, [])] == [[8192]] * 4


@pytest.mark.parametrize("seed", range(6))
def test_a_conversation_resumes_within_a_streaming_step_of_its_end(seed):
    """The template rewrites each answer, and a short prompt makes chunks end between blocks."""
    rng = random.Random(seed)
    scheduler, chat = offloading(rng.choice([3000, 8192]), rng.randint(1, 2), states=6), []
    for turn in range(12):
        new = rng.randint(20, 5000)
        chat += [turn] * new
        short = [100 + turn] * rng.randint(1, 15)
        computed = sum(map(sum, prefill(scheduler, short, [*chat, 99, 99])))
        assert computed - new < 8192 + 64
    assert len(chat) > 2 * 8192


def test_a_streaming_step_ends_early_only_for_a_shared_prefix_that_repays_it():
    scheduler = offloading(2048, states=8)
    asked = [
        [prefix] * prefix + [question] * 50 for prefix in (1600, 3200) for question in range(3)
    ]
    steps = [prefill(scheduler, tokens) for tokens in asked]
    assert steps == [[[1650]], [[1650]], [[1650]], [[3250]], [[3200], [50]], [[50]]]


def test_prompts_wait_for_their_prefix_s_state_only_if_that_repays_a_streaming_step():
    for prefix, expected in ((1600, [[1650] * 3]), (3200, [[3200], [50] * 3])):
        asked = ([7] * prefix + [question] * 50 for question in range(3))
        assert prefill(offloading(2048, states=8), *asked) == expected


def kinds_of_steps(scheduler, count):
    """P for each step with a prompt, which takes as long as four of the others."""
    in_flight, kinds = deque(), ""
    while len(kinds) < count:
        while len(in_flight) < scheduler.most_in_flight and (
            spans := scheduler.schedule(is_idle=not in_flight)
        ):
            in_flight.append(spans)
        record_time(scheduler, spans := in_flight.popleft(), decode=0.25)
        kinds += "d" if all(span.is_decode for span in spans) else "P"
        for span in (span for span in spans if span.sample):
            span.sequence.tokens.append(0)
            scheduler.settle(span, 1)
    return kinds


@pytest.mark.parametrize(("depth", "lookahead"), [(1, 0), (1, 1), (2, 0), (2, 1)])
@patch.object(Sequence, "tokens_left", 999)
def test_decodes_get_as_much_time_as_streaming_steps(depth, lookahead):
    scheduler = decoding(offloading(8192, depth, lookahead), 3)
    scheduler.add(Sequence([1] * 65000))
    kinds = kinds_of_steps(scheduler, 50).rstrip("d")
    burst = scheduler.most_in_flight
    assert kinds.count("P") == 8 and "P" * (burst + 1) not in kinds
    assert 4 * (8 - burst) <= kinds.count("d") <= 5 * 8


def test_a_prompt_does_not_wait_for_decodes_that_did_not_wait_or_cannot_run():
    scheduler = offloading()
    scheduler.add(Sequence([1] * 100))
    assert kinds_of_steps(scheduler, 1) == "P"
    scheduler.add(Sequence([2] * 20000))
    assert kinds_of_steps(scheduler, 2) == "Pd"
    assert sizes_of(scheduler.schedule(is_idle=True)) == [1]  # Its token never comes.
    assert sizes_of(scheduler.schedule(is_idle=True)) == [8192]
