"""The README's example."""

from pathlib import Path

import pytest

from raysharded import Sampling
from tests import support
from tests.training.reference import with_adapter

SWAP = Path(__file__).parents[2] / "examples/swap.jsonl"
UNSEEN = {"Zib: moon coffee =": " coffee zab moon", "Zib: rocket salad =": " salad zab rocket"}


def test_smollm2_in_nf4_learns_a_made_up_task(smollm, tmp_path):
    pytest.importorskip("bitsandbytes")
    prompts, answers = list(UNSEEN), list(UNSEEN.values())
    with support.load_in_process(smollm, quantize="nf4", stages=2, max_context=64) as model:
        model.finetune(SWAP, tmp_path, name="new", epochs=3, lr=1e-3)
        for adapter in (None, "new"):
            outputs = model.generate(
                prompts, Sampling(max_tokens=8, temperature=0), adapter=adapter
            )
            assert ([output.text for output in outputs] == answers) == bool(adapter), outputs
        tokens = model._runtime.prompts.read(prompts[0])
        oracle = with_adapter(
            support.load_oracle(smollm, support.through_bitsandbytes("nf4")), tmp_path
        )
        expected = support.oracle_logits(oracle, tokens)
        assert support.relative_error(model.logits(tokens, adapter="new"), expected) < 1e-4
