import random

from raysharded.stage.model_runner import ModelRunner
from tests import support


def test_a_step_cut_into_single_tokens_computes_the_same(tiny, tmp_path, monkeypatch):
    """That is how a GPU runs short prompts in its decode graphs."""
    support.save_adapter(tiny, tmp_path)
    rng, run = random.Random(0), ModelRunner.run
    prompts = [support.random_prompt(rng.randint(1, 60), seed) for seed in range(12)]
    settings = {"adapter": {"a": tmp_path}, "step_tokens": 24, "prefix_cache": False}
    with support.load_in_process(tiny, **settings) as model:
        expected = model.generate(prompts, support.greedy(4), adapter="a")
        monkeypatch.setattr(
            ModelRunner, "run", lambda stage, step: run(stage, step.token_by_token())
        )
        for cache in model._runtime.executor.stages[0]._caches:
            cache.zero_()
        assert model.generate(prompts, support.greedy(4), adapter="a") == expected
