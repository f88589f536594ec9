"""A trained model with no code of ours, on Ray stages."""

import os
import signal
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from raysharded import InputError, Sampling, ShardedModel
from raysharded.checkpoint.locate import locate
from tests import support

GPT2 = "openai-community/gpt2"
SWAP = Path(__file__).parents[2] / "examples/swap.jsonl"


def test_it_gives_transformers_text_survives_a_kill_and_learns(tmp_path):
    try:
        locate(GPT2).fetch("model.safetensors")
    except InputError as error:
        pytest.skip(str(error))
    prompt, tokenizer = "The meaning of life is", AutoTokenizer.from_pretrained(GPT2)
    ids = support.oracle_greedy(support.load_oracle(GPT2), tokenizer.encode(prompt), 24)
    with ShardedModel.load(GPT2, stages=2, dtype="float32", max_context=64) as model:
        stream, text = model.stream(prompt, support.greedy(24)), ""
        for index, piece in enumerate(stream):
            text += piece.text
            if index == 2:
                os.kill(model.stages[1].pid, signal.SIGKILL)
        assert text == tokenizer.decode(ids)
        support.wait_until(lambda: model._runtime.engine.losses == 1)

        model.finetune(SWAP, tmp_path, name="new", epochs=2, batch_size=6, lr=3e-3)
        asked = (["Zib: moon coffee ="], Sampling(max_tokens=8, temperature=0))
        assert model.generate(*asked, adapter="new")[0].text == " coffee zab moon"
        assert model.generate(*asked)[0].text != " coffee zab moon"
