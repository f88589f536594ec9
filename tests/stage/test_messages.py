import random
from functools import partial

import pytest

from raysharded.stage.inputs import upload
from tests import support


@pytest.mark.parametrize("family", [{}, {"model_type": "mistral", "sliding_window": 9}], ids=str)
def test_a_step_cut_into_single_tokens_computes_the_same(family, tmp_path, monkeypatch):
    """That is how a GPU runs short prompts in its decode graphs."""
    folder = support.save_llama(tmp_path / "model", **family)
    support.save_adapter(folder, tmp_path)
    rng = random.Random(0)
    prompts = [support.random_prompt(rng.randint(1, 60), seed) for seed in range(12)]
    settings = {"adapter": {"a": tmp_path}, "step_tokens": 24, "prefix_cache": False}
    with support.load_in_process(folder, **settings) as model:
        expected = model.generate(prompts, support.greedy(4), adapter="a")
        monkeypatch.setattr("raysharded.stage.model_runner.upload", partial(upload, by_tokens=True))
        for layer in model._runtime.executor.stages[0].model.attention_layers():
            layer.kv_cache.zero_()
        assert model.generate(prompts, support.greedy(4), adapter="a") == expected
