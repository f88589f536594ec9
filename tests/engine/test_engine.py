"""The engine through ShardedModel, with stages in this process."""

import asyncio
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from raysharded import InputError, RayShardedError, Sampling, StageError
from tests import support
from tests.support import VOCABULARY, byte_tokens, greedy, load_in_process, random_prompt


@pytest.fixture(scope="module")
def model(tiny):
    with load_in_process(tiny, stages=2) as loaded:
        yield loaded


def is_idle(model):
    scheduler = model._runtime.engine.scheduler
    return not scheduler.waiting and scheduler.cache.used == 0


def test_a_seed_gives_the_same_tokens_alone_batched_split_and_replayed(tiny):
    prompts = [random_prompt(5 + 7 * n, n) for n in range(10)]
    settings = {"max_tokens": 40, "ignore_eos": True, "top_p": 0.9, "frequency_penalty": 0.3}
    samplings = [Sampling(seed=n if n % 3 else None, **settings) for n in range(10)]
    with load_in_process(tiny) as model:
        alone = [model.generate([p], s)[0] for p, s in zip(prompts, samplings, strict=True)]
    with load_in_process(
        tiny, stages=3, step_tokens=16, max_context=112, kv_memory="96KiB"
    ) as model:
        together = model.generate(prompts, samplings)
        assert model._runtime.engine.scheduler.preemptions > 0
        support.wait_until(lambda: is_idle(model))
    assert [a == b for a, b in zip(alone, together, strict=True)] == [n % 3 > 0 for n in range(10)]


def test_repetition_penalty_and_logprobs_match_transformers(model, oracle):
    prompt = random_prompt(30)
    [output] = model.generate([prompt], greedy(30, repetition_penalty=1.8, logprobs=1))
    assert output.token_ids == support.oracle_greedy(oracle, prompt, 30, repetition_penalty=1.8)
    table = support.oracle_logits(oracle, prompt + output.token_ids)[29:-1].log_softmax(-1)
    expected = table[range(30), output.token_ids].tolist()
    assert [entry.logprob for entry in output.logprobs] == pytest.approx(expected, abs=1e-3)


def test_threads_and_event_loops_share_the_model(model):
    prompts = [random_prompt(4 + n, n) for n in range(8)]
    expected = model.generate(prompts, greedy(12))

    async def twins():
        streamed = [piece.text async for piece in model.astream(prompts[0], greedy(12))]
        assert "".join(streamed) == expected[0].text
        return await asyncio.gather(model.agenerate(prompts, greedy(12)), model.alogits(prompts[0]))

    with ThreadPoolExecutor(8) as pool:
        threaded = pool.map(lambda prompt: model.generate([prompt], greedy(12))[0], prompts)
        outputs, logits = asyncio.run(twins())
    assert list(threaded) == outputs == expected
    assert logits[-1].argmax() == expected[0].token_ids[0]


def test_every_listed_end_token_stops(tiny, tmp_path, script):
    folder = shutil.copytree(tiny, tmp_path / "model")
    support.edit_json(folder / "generation_config.json", eos_token_id=[2, VOCABULARY["z"]])
    with load_in_process(folder) as model:
        ids = script("a", "z")
        [output] = model.generate([[1, 270]])
        assert (output.text, output.token_ids, output.finish_reason) == ("a", ids, "stop")
        script("a", "z", "</s>", "b")
        [output] = model.generate([[1, 270]], greedy(4))
        assert (output.text, output.finish_reason) == ("azb", "length")


def test_min_tokens_puts_off_the_end(tiny, oracle, tmp_path):
    folder, prompt = shutil.copytree(tiny, tmp_path / "model"), random_prompt(9)
    ends = [2, *support.oracle_greedy(oracle, prompt, 2)]
    support.edit_json(folder / "generation_config.json", eos_token_id=ends)
    with load_in_process(folder) as model:
        short, long = model.generate(
            [prompt] * 2, [Sampling(max_tokens=6, min_tokens=n, temperature=0) for n in (0, 6)]
        )
    assert short.token_ids == ends[1:2]
    assert long.token_ids == support.oracle_greedy(oracle, prompt, 6, suppress_tokens=ends)


@pytest.mark.parametrize(
    ("tokens", "settings", "text", "reason"),
    [
        (["aE", "N", "Db"], {"stop": "END"}, "a", "stop"),
        (["aE", "N", "</s>"], {"stop": "END"}, "aEN", "stop"),
        (["aE", "N"], {"stop": "END", "max_tokens": 2}, "aEN", "length"),
        (["▁the", "<unk>", "▁a", "</s>"], {}, " the a", "stop"),
        ([*byte_tokens("🙂中"), "</s>"], {}, "🙂中", "stop"),
        (byte_tokens("🙂🙂"), {"max_tokens": 5}, "🙂\ufffd", "length"),
    ],
)
def test_text_is_the_same_streamed_or_not(model, script, tokens, settings, text, reason):
    script(*tokens)
    [output] = model.generate(["the"], Sampling(**settings))
    assert (output.text, output.finish_reason) == (text, reason)
    script(*tokens)
    pieces = list(model.stream("the", Sampling(**settings)))
    assert "".join(piece.text for piece in pieces) == text
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [reason]


def test_the_context_ends_an_answer(model):
    [output] = model.generate([random_prompt(250)], greedy(100))
    assert (len(output.token_ids), output.finish_reason) == (6, "length")
    assert model.logits(random_prompt(256)).shape == (256, len(VOCABULARY))


def test_leaving_a_stream_stops_its_work(model):
    stream = model.stream([5], greedy(250))
    next(stream)
    [request] = model._runtime.engine.scheduler.running
    stream.close()
    support.wait_until(lambda: is_idle(model))
    assert len(request.tokens) < 250


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        ([5] * 256, "256 tokens, and 1 more must fit"),
        ("a " * 400, "is 256 tokens. However, your prompt resulted in 402"),
        ("a" * 10**7, "more than 256 tokens"),
        ([5, 9999], "9999 is outside"),
        ([-1], "-1 is outside"),
        ([1.5], "list of token ids"),
        (None, "list of token ids"),
        ("\ud800", "not valid Unicode"),
    ],
    ids=range(10),
)
def test_bad_prompts(model, prompt, message):
    with pytest.raises(InputError, match=message):
        model.generate(["fine", prompt])
    with pytest.raises(InputError, match=message):
        model.stream(prompt)
    assert is_idle(model)


def test_a_huge_text_is_refused_after_tokenizing_only_its_start(model, monkeypatch):
    tokenizer, sizes = model._runtime.tokenizer, []
    reader, encode = replace(model._runtime.prompts, context=100_000), tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, _: sizes.append(len(text)) or encode(text)
    )
    with pytest.raises(InputError, match="more than 100000 tokens"):
        reader.read("b" * 550_000)
    assert sum(sizes) < 300_000
    assert len(reader.read(" the" * 99_000)) == 99_002


def test_a_stage_that_raises_fails_only_that_step(model, monkeypatch):
    expected = model.generate(["the"], greedy(5))
    with monkeypatch.context() as patch:
        patch.setattr("raysharded.stage.sampler.Sampler.sample", lambda *_: 1 / 0)
        with pytest.raises(StageError, match="Stage 1 failed with ZeroDivisionError"):
            model.generate(["the", "a"], greedy(5))
    assert model.generate(["the"], greedy(5)) == expected
    support.wait_until(lambda: is_idle(model))


def test_float16_overflow_fails_one_request_and_leaves_its_blocks_harmless(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    # Only token 7 has a first feature, and the first layer's values blow that feature up.
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][7, 0] = 100
    tensors["model.layers.0.self_attn.v_proj.weight"][:, 0] = 60000
    save_file(tensors, folder / "model.safetensors")
    with load_in_process(folder, dtype="float16") as model, ThreadPoolExecutor() as pool:
        expected = model.generate([[5, 6]], greedy(3))
        broken = pool.submit(model.generate, [[7] * 30], greedy(3))
        assert model.generate([[5, 6]], greedy(3)) == expected
        with pytest.raises(StageError, match="--dtype bfloat16"):
            broken.result()
        with pytest.raises(StageError, match="--dtype bfloat16"):
            model.logits([7] * 30)
        assert model.generate([[5, 6]] * 2, greedy(3)) == expected * 2


def test_closing_fails_requests_under_way(tiny):
    model = load_in_process(tiny)
    stream = model.stream([5], greedy(250))
    next(stream)
    model.close()
    for use in (lambda: list(stream), lambda: model.generate([[5]]), lambda: model.logits([5])):
        with pytest.raises(RayShardedError, match="closed"):
            use()
    model.close()


def test_a_fork_is_refused_instead_of_hanging(model, monkeypatch):
    monkeypatch.setattr("os.getpid", lambda: -1)
    with pytest.raises(RayShardedError, match="forked process"):
        model.generate([[5]])


def test_the_engine_imports_without_ray_or_bitsandbytes():
    code = (
        "import sys; sys.modules.update(ray=None, bitsandbytes=None); import raysharded.cli.bench"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_copied_sampling_is_checked_like_a_new_one(tiny):
    with load_in_process(tiny) as model, pytest.raises(InputError, match="top_p"):
        model.generate([[5]], Sampling().model_copy(update={"top_p": 7}))
