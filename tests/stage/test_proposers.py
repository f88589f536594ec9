"""Drafts from an MTP layer and from a draft model: what they are, and that they change no token."""

import json
import random
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

from raysharded import Sampling
from raysharded.engine.core import Engine
from raysharded.engine.local import LocalExecutor
from raysharded.engine.streams import gather, stream
from raysharded.stage.input_batch import InputBatch
from raysharded.stage.proposers.draft_length import DraftLength, draft_cost
from raysharded.stage.proposers.draft_loop import DraftLoop
from raysharded.stage.proposers.draft_model import DraftModelProposer
from tests import flaky, support
from tests.engine.test_grammar import FLAGS, matcher_for
from tests.models import test_qwen_vision as qwen
from tests.models.mtp import load_oracles, mtp_pass, save_with_mtp
from tests.models.vision import format_of, make_prompt, random_pixels
from tests.support import greedy, load_in_process, random_prompt

PROMPTS = [random_prompt(length, length, 150) for length in (14, 13, 5)]
# The hotter it is, the more the noise decides, which drafts share. So random drafters hit too.
SEEDED = Sampling(
    max_tokens=22, temperature=2.5, top_p=0.95, presence_penalty=0.5, seed=3, ignore_eos=True
)


@pytest.fixture(scope="module")
def options_of(tmp_path_factory, tiny):
    made = {}

    def make(kind):
        if kind not in made:
            folder = tmp_path_factory.mktemp("model")
            if kind == "draft model":  # With a window, and fewer tokens than its target.
                shape = {"model_type": "mistral", "sliding_window": 8, "num_hidden_layers": 1}
                support.save_llama(folder, vocab_size=len(support.VOCABULARY) - 2, **shape)
                made[kind] = {"folder": tiny, "draft_model": folder}
            else:
                save_with_mtp(folder, kind)
                made[kind] = {"folder": folder}
        return made[kind] | {"max_context": 128}

    return make


@pytest.fixture
def exact_head(monkeypatch):
    monkeypatch.setattr("raysharded.stage.proposers.weights._draft_head", lambda head: head)


@pytest.fixture
def proposals(monkeypatch):
    """Each is a request's tokens, and the drafts that were to follow them."""
    seen, launch = [], DraftLoop.launch

    def recording(self, batch, *others):
        drafts = launch(self, batch, *others)

        def record():
            seen.extend((batch.requests[i].tokens[:], own) for i, own in drafts().items())
            return drafts()

        return replace(drafts, read=record)

    monkeypatch.setattr(DraftLoop, "launch", recording)
    return seen


@contextmanager
def drafting(model, always=True):
    scheduler = model._runtime.engine.scheduler
    scheduler.speculates = scheduler.fixes_drafts = always
    yield model._runtime.engine
    scheduler.speculates, scheduler.fixes_drafts = True, False


def answers(model):
    return [[x.token_ids for x in model.generate(PROMPTS, how)] for how in (greedy(22), SEEDED)]


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen4_exp", "deepseek_v3", "draft model"])
def test_tokens_are_those_of_plain_decoding(options_of, kind, monkeypatch):
    """Also through preemption, and the loss of a stage and then of a device."""
    flaky.hurry(monkeypatch)
    with flaky.load_flaky(**options_of(kind), stages=2, step_timeout=60, step_tokens=16) as model:
        with drafting(model, always=False):
            expected = answers(model)
        with drafting(model) as engine:
            workers, plan = flaky.parts(model)[0], engine.active.plan
            smaller = support.with_pools(plan, plan.limits.pools._replace(full=6))
            engine.adopt(engine.active.executor, smaller)
            assert answers(model) == expected
            assert engine.scheduler.preemptions
            assert 10 < engine.accepted_draft_tokens < engine.draft_tokens - 10

            workers.hazard = flaky.nth(9, "step")
            assert [x.token_ids for x in model.generate(PROMPTS, SEEDED)] == expected[1]
            workers.remove(0)
            accepted = engine.accepted_draft_tokens
            assert [x.token_ids for x in model.generate(PROMPTS, SEEDED)] == expected[1]
            assert engine.losses == 2 and len(engine.active.plan.stages) == 1
            assert engine.accepted_draft_tokens > accepted


@pytest.mark.parametrize("kind", ["qwen3_5", "draft model"])
def test_a_step_is_launched_before_its_drafts_are_read(options_of, kind, monkeypatch):
    def run():
        with load_in_process(**options_of(kind)) as model, drafting(model) as engine:
            return answers(model), engine.accepted_draft_tokens

    (expected, accepted), unread = run(), []
    # In this process a step would end before the next is sent, so they are sent in pairs.
    launch, run_steps, read = Engine._launch, LocalExecutor._run, InputBatch.read_drafts
    monkeypatch.setattr(LocalExecutor, "lookahead", 1)
    monkeypatch.setattr(LocalExecutor, "_run", lambda _: None)
    monkeypatch.setattr(Engine, "_launch", lambda x: launch(x) or run_steps(x.active.executor))
    monkeypatch.setattr("raysharded.stage.stopwatch.Stopwatch.has_stopped", lambda _: False)
    monkeypatch.setattr(
        InputBatch, "read_drafts", lambda x: unread.extend(x.unread_drafts) or read(x)
    )
    assert run() == (expected, pytest.approx(accepted, rel=0.2))
    assert len(unread) > 20 and accepted > 10


def test_tokens_stay_the_same_with_an_image_and_with_a_grammar(tmp_path):
    settings = qwen.multimodal("qwen3_5", qwen.DENSE | {"mtp_num_hidden_layers": 1})
    qwen.save_with_processor(tmp_path, settings)
    support.save_tokenizer(tmp_path)
    stored, layer = load_file(tmp_path / "model.safetensors"), "model.language_model.layers.1."
    own = {k.replace(layer, "mtp.layers.0."): x.clone() for k, x in stored.items() if layer in k}
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        own[f"mtp.{name}.weight"] = torch.zeros(64)
    own["mtp.fc.weight"] = torch.eye(64).repeat(1, 2)
    save_file(stored | own, tmp_path / "model.safetensors")

    with load_in_process(tmp_path, stages=2, step_tokens=16, max_context=128) as model:
        runtime, runs = model._runtime, []
        tokens, images = make_prompt(format_of(model), 5, random_pixels((32, 56), 0), 14)
        # Drafts know no grammar, so without a bias it would refuse nearly all of them.
        bias = dict.fromkeys((support.VOCABULARY[letter] for letter in "truefals"), 100)
        guided = Sampling(max_tokens=100, temperature=8, seed=1, logit_bias=bias)
        for always in (True, False):
            starters = [
                runtime.starter(tokens, SEEDED, images=images),
                runtime.starter([5], guided, matcher=matcher_for(runtime, FLAGS)),
            ]
            with drafting(model, always) as engine:
                outputs = dict(gather(list(stream(engine, starters))))
            runs.append([outputs[index].token_ids for index in range(2)])
        assert runtime.plan.proposer == "MTP" and engine.accepted_draft_tokens > 5
    assert runs[0] == runs[1] and len(json.loads(outputs[1].text)) == 6


def test_mtp_drafts_are_transformers(options_of, proposals, exact_head, monkeypatch):
    """After chunks, a prefix hit, and steps without drafts whose hidden states were kept."""
    lengths = iter([0, 0, 0, 3, 3, 0, 2] * 20)
    monkeypatch.setattr(DraftLength, "choose", lambda *_: next(lengths))
    options, prompt = options_of("glm4_moe"), random_prompt(37, vocabulary=150)
    with load_in_process(**options, stages=2, step_tokens=16) as model:
        for own in (prompt, [*prompt[:35], 9]):
            model.generate([own], greedy(9))
        assert model._runtime.engine.scheduler.cached_tokens == 32
    oracle, mtp = load_oracles(options["folder"])
    assert len(proposals) > 5
    for tokens, drafts in proposals:
        ids = torch.tensor([tokens])
        hidden = oracle.model(ids[:, :-1]).last_hidden_state
        for draft in drafts:
            output = mtp_pass(mtp, hidden, ids[:, 1:])[:, -1:]
            assert oracle.lm_head(output).argmax() == draft
            hidden, ids = torch.cat((hidden, output), 1), torch.tensor([[*ids[0], draft]])


def test_a_model_accepts_all_its_own_drafts(tiny, exact_head, monkeypatch):
    """So its cache is whole after rests, after a prefix hit, and when it catches up in parts."""
    lengths, filled, fill = iter([4, 4, 0, 0, 0, 1, 3] * 40), [], DraftModelProposer.fill
    monkeypatch.setattr(DraftLength, "choose", lambda *_: next(lengths))
    monkeypatch.setattr(
        DraftModelProposer, "fill", lambda self, x: fill(self, x) or filled.extend(x.starts)
    )
    prompt = random_prompt(50)
    with load_in_process(tiny, draft_model=tiny, step_tokens=16) as model:
        engine = model._runtime.engine
        model.generate([prompt, PROMPTS[0]], greedy(40))
        filled.clear()
        model.generate([[*prompt, 7]], SEEDED.model_copy(update={"presence_penalty": 0}))
        assert engine.accepted_draft_tokens == engine.draft_tokens > 40
        assert min(filled) == 48


def test_a_cache_of_nan_costs_only_drafts(options_of, monkeypatch):
    monkeypatch.setattr(DraftModelProposer, "fill", lambda *_: None)
    with load_in_process(**options_of("draft model")) as model:
        for layer in model._runtime.executor.stages[0]._drafter.attention_layers():
            with torch.inference_mode():
                layer.kv_cache.fill_(torch.nan)
        with drafting(model) as engine:
            drafted = answers(model)
        with drafting(model, always=False):
            assert drafted == answers(model) and engine.draft_tokens > 100


def test_a_trained_mtp_layer_is_accepted(tmp_path):
    """Each token follows from the one before the last, which only the hidden state tells MTP."""
    save_with_mtp(tmp_path, "glm4_moe")
    (model, mtp), generator = load_oracles(tmp_path), torch.Generator().manual_seed(0)
    successors = torch.randperm(16, generator=generator)

    def texts(count, length):
        columns = [*torch.randint(16, (2, count), generator=generator)]
        while len(columns) < length:
            columns.append(successors[columns[-2]])
        return torch.stack(columns, 1)

    stored = load_file(tmp_path / "model.safetensors")
    trained = dict(model.named_parameters())
    for name, values in mtp.layers[0].named_parameters():
        name = name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        trained[f"model.layers.2.{name}"] = values
    trained = {name: values for name, values in trained.items() if name in stored}
    model.requires_grad_(False), mtp.requires_grad_(False)
    optimizer = torch.optim.Adam([x.requires_grad_() for x in trained.values()], 3e-3)
    for _ in range(80):
        ids, loss = texts(8, 24), 0
        hidden = model.model(ids).last_hidden_state
        for ahead in (1, 2, 3):  # The model, the layer, and the layer on its own output.
            logits = model.lm_head(hidden[:, 1:-1])
            loss += cross_entropy(logits.mT, ids[:, ahead + 1 :])
            hidden = ahead < 3 and mtp_pass(mtp, hidden[:, :-1], ids[:, ahead:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    save_file(stored | {k: x.detach() for k, x in trained.items()}, tmp_path / "model.safetensors")

    expected = texts(3, 24).tolist()
    options = {"stages": 2, "speculate": 2, "max_context": 64}
    with load_in_process(tmp_path, **options) as ours, drafting(ours) as engine:
        outputs = ours.generate([text[:4] for text in expected], greedy(20))
    assert [x.token_ids for x in outputs] == [text[4:] for text in expected]
    assert engine.accepted_draft_tokens > 0.9 * engine.draft_tokens > 25


def simulate(length, steps, accepts):
    """The number of drafts in each step. `accepts` says by step whether all are accepted."""
    start, drafts, counts = 0, 0, []
    for step in range(steps):
        length.observe(start, drafts)
        start, drafts = start + 1 + drafts * accepts(step), length.choose(3)
        counts.append(drafts)
    return counts


def test_the_length_follows_acceptance_down_to_rare_probes_and_back():
    counts = simulate(DraftLength(cost=0.1), 1500, lambda step: not 100 < step < 900)
    assert set(counts[:100]) == {3} == set(counts[-100:])
    assert 0 < sum(counts[130:900]) <= 4
    assert sum(simulate(DraftLength(cost=1.0), 1000, lambda _: True)) < 10


@pytest.mark.parametrize(
    ("cost", "rate", "least_speed"),
    [(0.5, 0.3, 0.99), (0.5, 0.6, 0.98), (0.5, 0.9, 1.25), (0.7, 0.7, 0.98), (0.7, 0.97, 1.15)],
)
def test_costly_drafts_lose_little_and_gain_where_they_can(cost, rate, least_speed):
    rng, length = random.Random(0), DraftLength(cost)
    start = drafts = time = 0
    for _ in range(3000):
        length.observe(start, drafts)
        start += 1 + next((index for index in range(drafts) if rng.random() > rate), drafts)
        time += 1 + (drafts and 0.1 + cost * drafts)
        drafts = length.choose(3)
    assert start / time > least_speed


def test_with_offloaded_experts_drafts_cost_more_in_a_batch():
    """Half of one token's step is its own fetching, and so 8 of 9 parts of eight tokens' step."""
    for streamed_tokens, expected in ((0, [0.5, 0.5]), (8192, [0.5, 8 / 9])):
        config = Mock(draft_cost=0.5, limits=Mock(streamed_tokens=streamed_tokens))
        assert [draft_cost(config, decodes) for decodes in (1, 8)] == pytest.approx(expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["qwen3_5_moe", "qwen4_exp", "deepseek_v3", "draft model"])
def test_graphs_draft_as_plain_kernels_do(options_of, kind):
    """In 16 bits a near tie may go either way, and an answer then takes another course."""
    options, runs = options_of(kind) | {"dtype": "float16"}, []
    for kernels in ("auto", "torch"):
        with load_in_process(**options, kernels=kernels) as model, drafting(model) as engine:
            tokens = [x.token_ids for x in model.generate(PROMPTS, SEEDED)]
            runs.append((tokens, engine.accepted_draft_tokens))
    (fast, accepted), (plain, expected) = runs
    assert sum(map(list.__eq__, fast, plain)) >= 2
    assert accepted == pytest.approx(expected, rel=0.15) and accepted > 10
