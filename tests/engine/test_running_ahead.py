"""Steps that follow others, and guesses, change no token."""

import random

import pytest

from raysharded import Sampling
from raysharded.engine.local import LocalExecutor
from raysharded.engine.scheduler import Scheduler
from raysharded.stage.model_runner import ModelRunner
from raysharded.stage.proposers.ngram import NgramLookup
from tests import flaky, support
from tests.support import greedy, load_in_process, oracle_greedy


@pytest.fixture
def followers(monkeypatch):
    return feed_back(monkeypatch)


def feed_back(monkeypatch):
    """Pipelines in this process take a lookahead. Gives the decodes that made use of it."""
    followed, take = [], Scheduler._take_decode

    def noting(scheduler, sequence):
        if sequence.pending < 1:
            followed.append(sequence)
        return take(scheduler, sequence)

    monkeypatch.setattr(LocalExecutor, "lookahead", 1)
    monkeypatch.setattr(Scheduler, "_take_decode", noting)
    return followed


@pytest.fixture(scope="module")
def requests(tiny):
    """Prompts and their settings. A bias towards a few tokens makes the answers repeat."""
    chance, prompts, settings = random.Random(0), [], []
    for index in range(9):
        prompts.append(support.random_prompt(chance.randint(1, 6), index) * chance.randint(1, 9))
        own = {"max_tokens": chance.randint(1, 60), "seed": index, "logprobs": 1, "min_tokens": 1}
        own |= {"temperature": chance.choice([0, 0.3]), "presence_penalty": 0.5 * (index == 4)}
        bias = dict.fromkeys(range(40, 40 + chance.choice([1, 2, 3])), 20.0)
        settings.append(Sampling(**own, logit_bias=bias, stop=["!!!!!!"] if index % 2 else []))
    with load_in_process(tiny, prefix_cache=False, speculate=0) as plain:
        return prompts, settings, plain.generate(prompts, settings)


def assert_same(outputs, expected):
    for ours, theirs in zip(outputs, expected, strict=True):
        assert (ours.token_ids, ours.text) == (theirs.token_ids, theirs.text)
        assert ours.finish_reason == theirs.finish_reason
        wanted = [entry.logprob for entry in theirs.logprobs]
        assert [entry.logprob for entry in ours.logprobs] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("speculate", [0, 7])
@pytest.mark.parametrize("options", [{"stages": 1}, {"stages": 3, "kv_memory": "70KiB"}])
def test_answers_are_those_of_plain_decoding(tiny, requests, followers, speculate, options):
    prompts, settings, expected = requests
    with load_in_process(tiny, speculate=speculate, max_context=128, **options) as model:
        assert_same(model.generate(prompts, settings), expected)
        for prompt, own, output in zip(*requests, strict=True):
            assert_same(model.generate([prompt], own), [output])
        engine = model._runtime.engine
        assert engine.generated_tokens == 2 * sum(len(each.token_ids) for each in expected)
    assert followers and (0 < engine.accepted_draft_tokens < engine.draft_tokens) == bool(speculate)


def test_an_answer_is_cached_with_the_keys_of_its_true_tokens(tiny, oracle, requests, followers):
    with load_in_process(tiny, speculate=7) as model:
        for prompt, own, _ in zip(*requests, strict=True):
            longer = prompt + model.generate([prompt], own)[0].token_ids + [5]
            [output] = model.generate([longer], greedy(4))
            assert output.token_ids == oracle_greedy(oracle, longer, 4)
        assert model._runtime.engine.scheduler.cached_tokens > 200


@pytest.mark.parametrize("step", [3, 8, 15])
def test_a_stage_may_die_at_any_step(tiny, requests, followers, monkeypatch, step):
    flaky.hurry(monkeypatch)
    prompts, settings, expected = (each[:4] for each in requests)
    with flaky.load_flaky(tiny, speculate=3) as model:
        workers, engine = flaky.parts(model)
        workers.hazard = flaky.nth(step, "step")
        assert_same(model.generate(prompts, settings), expected)
        assert engine.losses == 1


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_p": 0.9, "presence_penalty": 1}])
def test_a_step_launched_before_its_token_is_known_computes_the_same(tiny, monkeypatch, settings):
    sampling, prompt = Sampling(max_tokens=40, seed=1, ignore_eos=True, **settings), [5] * 70
    dtype = "bfloat16" if support.DEVICE.type == "cuda" else "float32"
    options = {"dtype": dtype, "prefix_cache": False, "speculate": 0}
    with load_in_process(tiny, **options) as model:
        expected = model.generate([prompt], sampling)
    feed_back(monkeypatch)
    # In this process a step would end before the next is sent, so they are sent in pairs.
    run, unread, forward = LocalExecutor._run, [], ModelRunner.forward
    monkeypatch.setattr(LocalExecutor, "_run", lambda e: len(e._answers) > 1 and run(e))
    monkeypatch.setattr("raysharded.stage.stopwatch.Stopwatch.has_stopped", lambda _: False)
    with load_in_process(tiny, **options) as model:
        monkeypatch.setattr(
            ModelRunner,
            "forward",
            lambda stage, batch: unread.append(batch.num_unread) or forward(stage, batch),
        )
        assert model.generate([prompt], sampling) == expected
    assert sum(unread) == 20


def steps_to_write(text, prompt_length, cost=0.0):
    """And the wrong guesses."""
    proposer, known, steps, wrong = NgramLookup(), prompt_length, 0, 0
    proposer.cost = cost
    while known < len(text):
        draft_tokens = proposer.propose(text[:known], 15)
        pairs = zip([*draft_tokens, None], text[known:], strict=False)
        right = next((index for index, (a, b) in enumerate(pairs) if a != b), len(draft_tokens))
        known, steps, wrong = known + right + 1, steps + 1, wrong + len(draft_tokens) - right
    return steps, wrong


def test_a_copy_takes_few_steps():
    text = random.Random(0).sample(range(150_000), 400)
    assert steps_to_write(text * 2, 400)[0] < 35


def test_guesses_that_never_hold_become_rare():
    text = [token for unique in range(10, 410) for token in (1, 2, unique)]
    assert steps_to_write(text, 6)[1] < len(text) / 20


@pytest.mark.parametrize("cost", [0.3, 0.6, 1.0])
@pytest.mark.parametrize("rate", [0.3, 0.6, 0.8, 0.99])
def test_costly_guesses_lose_little_and_gain_where_they_can(cost, rate):
    """A copy, in which that share of the tokens is right."""
    rng = random.Random(0)
    copy = [token if rng.random() < rate else 1000 + token for token in range(1000)]
    steps, wrong = steps_to_write([*range(1000), *copy], 1000, cost)
    time = steps + cost * (wrong + len(copy) - steps)
    assert time < (0.8 if rate > 0.9 and cost < 1 else 1.01) * len(copy)
