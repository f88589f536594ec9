"""Which proposer a plan takes, and what gives way to it."""

import json

import pytest

from raysharded import InputError
from raysharded.config import LoadOptions
from raysharded.launch import Launcher
from tests import support
from tests.models.mtp import save_with_mtp
from tests.planning.plans import CONFIGS

QWEN = CONFIGS / "shapes" / "qwen3.5-27b"


def plan(model=QWEN, **options):
    return Launcher(LoadOptions(model=model, **options)).plan()


def test_the_default_proposer_and_its_number_of_drafts():
    llama, sizes = CONFIGS / "shapes" / "smollm2-135m", {"gpu_memory": [80], "quantize": "int4"}
    plans = [
        plan(**sizes),
        plan(**sizes, speculate=12),
        plan(**sizes, speculate=0),
        plan(llama, **sizes),
        plan(llama, **sizes, draft_model=llama),
    ]
    assert [(each.proposer, each.limits.max_drafts) for each in plans] == [
        *(("MTP", 3), ("MTP", 7), (None, 0), ("n-grams", 7), ("draft model", 4))
    ]
    assert plans[0].drafter.storage.label == "int4 in groups of 128"
    assert plans[2].stages[0].draft_bytes == 0


def test_only_the_last_stage_has_the_layer_and_a_second_embedding():
    whole, split = (plan(gpu_memory=sizes, quantize="none") for sizes in ([80], [48, 48]))
    parameters, table = 424_699_392, 248320 * 5120  # The published count, and the embedding's.
    assert whole.stages[0].draft_weight_bytes == pytest.approx(2 * parameters + 0.523 * table, 1e-3)
    assert split.stages[0].draft_bytes == 0 and split.stages[0].config.drafter is None
    assert split.stages[1].draft_weight_bytes == whole.stages[0].draft_weight_bytes + 2 * table


def test_mtp_gives_way_after_the_adapters_and_before_all_else():
    seen = []
    for gib in (26, 23.5, 22):
        ours, plain = plan(gpu_memory=[gib]), plan(gpu_memory=[gib], speculate=0)
        assert ours.storage.label == plain.storage.label
        assert ours.limits.context >= min(plain.limits.context, 32768)
        assert ours.limits.step_tokens == plain.limits.step_tokens
        assert ours.stages[0].peak_bytes <= ours.stages[0].budget_bytes
        seen.append((ours.proposer, ours.spare_adapters))
        assert ("no room for the MTP layer" in ours.speculation_line) == (ours.proposer != "MTP")
    assert seen == [("MTP", 3), ("MTP", 0), ("n-grams", 0)]


def test_a_draft_model_that_does_not_suit_is_refused(tiny, tmp_path):
    def refusal(draft):
        with pytest.raises(InputError) as caught:
            plan(tiny, draft_model=draft)
        return str(caught.value)

    other = support.save_llama(tmp_path / "other", num_hidden_layers=1)
    stored = json.loads((other / "tokenizer.json").read_text())
    vocabulary = stored["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    (other / "tokenizer.json").write_text(json.dumps(stored))
    assert "has another tokenizer: its token 283 is 'y', and the model's 'x'" in refusal(other)
    assert "it has 49152 tokens" in refusal(CONFIGS / "shapes" / "smollm2-135m")
    save_with_mtp(tmp_path / "hybrid", "qwen3_5")
    assert "has recurrent layers" in refusal(tmp_path / "hybrid")
    assert refusal(tmp_path).startswith("--draft-model: ")
