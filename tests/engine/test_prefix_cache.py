import pytest

from raysharded import InputError, StageError
from raysharded.stage.model_runner import ModelRunner
from tests import support
from tests.support import greedy, load_in_process, random_prompt

STEM = random_prompt(70)


def cached_tokens(model):
    return model._runtime.engine.scheduler.cached_tokens


def assert_as_transformers(model, oracle, prompts):
    for prompt, output in zip(prompts, model.generate(prompts, greedy(6, logprobs=0)), strict=True):
        assert output.token_ids == support.oracle_greedy(oracle, prompt, 6)
        first = support.oracle_logits(oracle, prompt)[-1].log_softmax(-1).max().item()
        assert output.logprobs[0].logprob == pytest.approx(first, abs=1e-4)


@pytest.mark.parametrize(("on", "saved"), [(True, 64 + 48 + 32), (False, 0)])
def test_prompts_share_within_one_step_and_later(tiny, oracle, on, saved):
    with load_in_process(tiny, stages=2, prefix_cache=on) as model:
        assert_as_transformers(model, oracle, [STEM, [*STEM[:64], 5], STEM[:64]])
        assert_as_transformers(model, oracle, [[*STEM[:40], 9, *STEM[41:]], STEM[16:]])
        assert cached_tokens(model) == saved
        assert (
            support.relative_error(model.logits(STEM), support.oracle_logits(oracle, STEM)) < 1e-4
        )


def test_a_later_turn_reuses_the_answer_too(tiny, oracle):
    with load_in_process(tiny) as model:
        [answer] = model.generate([STEM], greedy(30))
        assert_as_transformers(model, oracle, [[*STEM, *answer.token_ids, 5]])
        assert cached_tokens(model) == 96


def test_prompts_that_rotate_differently_share_nothing(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    folder = support.save_llama(tmp_path, rope_parameters=rope, max_position_embeddings=48)
    with load_in_process(folder) as model:
        for length in (40, 60, 70):
            [output] = model.generate([STEM[:length]], greedy(1, logprobs=0))
            logits = support.oracle_logits(support.load_oracle(folder), STEM[:length])
            assert output.logprobs[0].logprob == pytest.approx(
                logits[-1].log_softmax(-1).max().item(), abs=1e-4
            )
        assert cached_tokens(model) == 0


def test_a_failed_step_leaves_nothing_to_share(tiny, oracle, monkeypatch):
    with load_in_process(tiny, stages=2) as model:
        with monkeypatch.context() as patch:
            patch.setattr(ModelRunner, "forward", lambda *_: 1 / 0)
            with pytest.raises(StageError):
                model.generate([STEM], greedy(1))
        assert_as_transformers(model, oracle, [STEM])


def test_borrowing_blocks_that_overflowed_does_no_harm(tiny, monkeypatch):
    with load_in_process(tiny) as model:
        expected = model.generate([STEM], greedy(4))
        for layer in model._runtime.executor.stages[0].model.attention_layers():
            layer.kv_cache.fill_(float("nan"))
        assert model.generate([STEM], greedy(4)) == expected


def test_a_stream_made_before_an_unload_does_not_get_the_base_model(tiny, tmp_path):
    support.save_adapter(tiny, tmp_path)
    with load_in_process(tiny, adapter={"mine": tmp_path}) as model:
        stream = model.stream(STEM, adapter="mine")
        model.unload_adapter("mine")
        with pytest.raises(InputError, match="unloaded"):
            next(stream)
        [stage] = model._runtime.executor.stages
        assert not any(
            getattr(module, "lora", None)
            for module in stage.model.modules()
            if hasattr(module, "matrices")
        )
