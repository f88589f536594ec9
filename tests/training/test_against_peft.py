"""The arithmetic of training, with transformers and peft as the oracle."""

import numpy as np
import pytest

from raysharded import InputError
from tests import support
from tests.checkpoint.packers import Packing, pack_folder
from tests.models.families import FAMILIES
from tests.support import load_in_process, load_oracle, save_adapter, save_llama
from tests.training import reference
from tests.training.reference import random_rows, read_adapter, read_log, with_adapter

ROWS = random_rows(14)
RUN = {"steps": 20, "batch_size": 4, "lr": 3e-3}
FORMATS = {
    "gptq": ({}, Packing("gptq", group=32, order="own")),
    "early gptq": ({}, Packing("early")),
    "awq": ({}, Packing("awq", group=32)),
    "falcon int8": ({"model_type": "falcon"}, Packing("int8")),
    "nf4": ({}, None),
}


@pytest.mark.parametrize("name", FORMATS)
def test_twenty_steps_give_pefts_losses_over_any_split(tmp_path, name):
    family, packing = FORMATS[name]
    folder = save_llama(tmp_path / "model", num_hidden_layers=3, **family)
    if packing:
        options, dense = {}, load_oracle(pack_folder(folder, packing))
    else:
        pytest.importorskip("bitsandbytes")
        options, dense = (
            {"quantize": "nf4"},
            load_oracle(folder, support.through_bitsandbytes("nf4")),
        )
    save_adapter(
        folder / "dense" if packing else folder, tmp_path / "start", target_modules="all-linear"
    )
    oracle = with_adapter(dense, tmp_path / "start", trainable=True)
    losses, norms = reference.train(oracle, ROWS, **RUN)
    assert losses[-1] < losses[0] - 0.5
    assert max(norms) > 1  # So clipping takes part.

    for stages, micro in ((1, None), (2, 1), (3, 2)):
        output = tmp_path / f"over-{stages}"
        with load_in_process(folder, stages=stages, **options) as model:
            start = {"adapter": tmp_path / "start", "micro_batch_size": micro}
            result = model.finetune(ROWS, output, name="new", **start, **RUN)
            print("largest difference:", np.abs(np.subtract(result.losses, losses)).max())
            assert result.losses == pytest.approx(losses, abs=1e-4)
            assert [entry["grad_norm"] for entry in read_log(output)] == pytest.approx(norms, 1e-3)
            prompt = support.random_prompt(30)
            expected = support.oracle_logits(oracle, prompt).detach()
            assert support.relative_error(model.logits(prompt, adapter="new"), expected) < 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_trains_and_peft_loads_the_result(tmp_path, family):
    if "some dense" in family:  # Older ones take a dense layer's MLP for the experts'.
        pytest.importorskip("peft", minversion="0.22")
    folder, run = save_llama(tmp_path / "model", **FAMILIES[family]), RUN | {"steps": 4}
    with load_in_process(folder, stages=2) as model:
        model.finetune(ROWS, tmp_path / "start", steps=1, lr=0)
        result = model.finetune(ROWS, tmp_path / "end", name="new", **run)
        oracle = with_adapter(folder, tmp_path / "start", trainable=True)
        losses, norms = reference.train(oracle, ROWS, **run)
        assert result.losses == pytest.approx(losses, abs=1e-4)
        assert [e["grad_norm"] for e in read_log(tmp_path / "end")] == pytest.approx(norms, 1e-3)
        support.assert_matches(model, with_adapter(folder, tmp_path / "end"), adapter="new")


@pytest.mark.parametrize(
    ("settings", "run"),
    [
        ({"target_modules": ["lm_head", "k_proj"]}, {"schedule": "cosine", "weight_decay": 0.5}),
        (
            {
                "use_rslora": True,
                "rank_pattern": {"3.self_attn.q_proj": 7},
                "layers_to_transform": [3, 4],
            },
            {"schedule": "constant"},
        ),
    ],
    ids=["head", "patterns"],
)
def test_any_adapter_can_be_trained_further(tiny, tmp_path, settings, run, monkeypatch):
    monkeypatch.setattr("raysharded.stage.training_loss.loss_rows", lambda *_: 7)
    save_adapter(tiny, tmp_path / "start", **settings)
    run = RUN | {"steps": 6} | run
    losses, _ = reference.train(with_adapter(tiny, tmp_path / "start", True), ROWS, **run)
    with load_in_process(tiny, stages=3, adapter={"old": tmp_path / "start"}) as model:
        result = model.finetune(ROWS, tmp_path / "end", adapter="old", name="new", **run)
        assert result.losses == pytest.approx(losses, abs=1e-4)
        support.assert_matches(model, with_adapter(tiny, tmp_path / "end"), adapter="new")


@pytest.mark.parametrize("micro_batch_size", [1, 2])
def test_gradients_are_the_mean_over_all_of_a_batchs_tokens(tiny, tmp_path, micro_batch_size):
    """Field case 18. After one step, AdamW's first moment is a tenth of the gradient."""
    short, long = support.random_prompt(9, 1), support.random_prompt(45, 2)
    rows = [
        {"input_ids": short, "labels": [-100] * 6 + short[6:]},
        {"input_ids": long, "labels": [-100] * 5 + long[5:]},
    ]
    save_adapter(tiny, tmp_path / "start", target_modules="all-linear")
    oracle = with_adapter(tiny, tmp_path / "start", trainable=True)
    reference.batch_loss(oracle, rows).backward()
    with load_in_process(tiny, stages=3) as model:
        settings = {"steps": 1, "max_grad_norm": 0, "micro_batch_size": micro_batch_size}
        model.finetune(rows, tmp_path / "end", adapter=tmp_path / "start", **settings)
    moments = read_adapter(tmp_path / "end/checkpoint-1", "first_moment")
    gradients = {
        n.replace(".default", ""): p.grad for n, p in oracle.named_parameters() if p.requires_grad
    }
    assert moments.keys() == gradients.keys()
    assert max(support.relative_error(10 * moments[n], gradients[n]) for n in moments) < 1e-4


def test_validation_loss_is_pefts_on_the_rows_held_out(tiny, tmp_path):
    rows = [ROWS[0]] * 5
    with load_in_process(tiny, stages=2) as model:
        result = model.finetune(
            rows, tmp_path, steps=5, lr=1e-2, val_set_size=2, eval_steps=2, lora_dropout=0.5
        )
    assert list(result.val_losses) == [2, 4, 5]
    expected = reference.batch_loss(with_adapter(tiny, tmp_path), rows[:2]).item()
    assert result.val_losses[5] == pytest.approx(expected, abs=1e-4)


def test_float16_finds_its_loss_scale_without_losing_a_step(tiny, tmp_path, monkeypatch):
    from raysharded.training import rates, trainer

    with load_in_process(tiny, stages=2) as model:
        exact = model.finetune(ROWS, tmp_path / "exact", **RUN | {"steps": 6}).losses
    scale = rates.LossScale(2.0**40)
    monkeypatch.setattr(trainer, "LossScale", lambda: scale)
    with load_in_process(tiny, stages=2, dtype="float16") as model:
        rounded = model.finetune(ROWS, tmp_path / "rounded", **RUN | {"steps": 6}).losses
    assert rounded == pytest.approx(exact, abs=2e-2)
    assert 2**10 < scale.value < 2**24


def test_a_mixtures_experts_are_refused_by_name(tmp_path):
    with (
        load_in_process(save_llama(tmp_path, **FAMILIES["mixtral"])) as model,
        pytest.raises(InputError, match=r"'w1'.*q_proj.*experts"),
    ):
        model.finetune(ROWS, tmp_path / "out", target_modules=["w1"])
    assert not (tmp_path / "out").exists()
