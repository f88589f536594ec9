"""Which proposer a plan takes, and what gives way to it."""

import json

import pytest
import torch

from raysharded import InputError
from raysharded.config import LoadOptions
from raysharded.launch import Launcher
from raysharded.stage.model_runner import ModelRunner
from tests import support
from tests.models.mtp import save_with_mtp
from tests.planning.plans import CONFIGS
from tests.planning.test_memory import traced
from tests.steps import run_step, step_of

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


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen4_exp", "deepseek_v3", "draft model"])
def test_the_last_stage_stays_within_its_plan(tmp_path, tiny, kind):
    if kind == "draft model":
        options = {
            "model": tiny,
            "draft_model": support.save_llama(tmp_path, tie_word_embeddings=True),
        }
    else:
        save_with_mtp(tmp_path, kind)
        options = {"model": tmp_path}
    sizes = {"stages": 2, "max_batch": 4, "step_tokens": 64, "max_context": 128}
    launcher = Launcher(LoadOptions(**options, **sizes, quantize="int4", group_size=32))
    planned = launcher.plan().stages[-1]
    without = plan(options["model"], **sizes, quantize="int4", group_size=32, speculate=0)

    def loaded(config):
        stage = ModelRunner(config, torch.device("cpu"))
        return stage, *traced(lambda: list(stage.load(launcher.checkpoint.files)))[1:]

    (stage, held, peak), plain = loaded(planned.config), without.stages[-1]
    added = planned.draft_weight_bytes + planned.kv_bytes - plain.kv_bytes
    assert 0 <= held - loaded(plain.config)[1] - added < 2**16  # The loop's buffers.
    step_peak = traced(lambda: run_step(stage, step_of([(64, 64)])))[2]
    assert max(peak, held + step_peak) <= planned.peak_bytes - planned.adapter_bytes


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
