"""DPO, with TRL's trainer as the oracle."""

import json
import math
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partialmethod

import pytest
from transformers import AutoTokenizer

from raysharded import InputError
from raysharded.cli import main
from raysharded.launch import Launcher
from raysharded.stage import train_commands
from raysharded.training.batches import Batches
from raysharded.training.pipeline_schedule import PipelineSchedule
from tests import flaky, support
from tests.support import load_in_process, save_adapter
from tests.training.reference import assert_same_adapter, read_log, with_adapter, write_rows
from tests.training.test_recovery import at_update

FIGURES = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "reward_margin": "rewards/margins",
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
    "chosen_logprob": "logps/chosen",
    "rejected_logprob": "logps/rejected",
}
# Nothing follows the end token, which TRL would count.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{{ '<s>assistant\n' * add_generation_prompt }}"
)


def random_pairs(count, seed=0):
    chance = random.Random(seed)

    def words():
        return "".join(f" {word}" for word in chance.choices("abcdefgh", k=chance.randint(2, 6)))

    return [
        {"prompt": f"the{words()}", "chosen": f" y{words()}", "rejected": f" n{words()}"}
        for _ in range(count)
    ]


def as_chat(row):
    asked = {"role": "user", "content": row["prompt"]}
    return {
        side: [asked, {"role": "assistant", "content": row[side].strip()}]
        for side in ("chosen", "rejected")
    }


ROWS, HELD_OUT = random_pairs(12), random_pairs(4, seed=1)
SHORT = {"objective": "dpo", "steps": 6, "batch_size": 4, "lr": 1e-2, "save_steps": 2}
SHORT |= {"lora_dropout": 0.2, "val_set_size": 3, "target_modules": ["v_proj", "down_proj"]}


def trl_log(folder, start, rows, held_out, output, **settings):
    """Only the order of the rows is taken from raysharded."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizer, order = AutoTokenizer.from_pretrained(folder), Batches(rows, 4, 42)
    tokenizer.pad_token = tokenizer.eos_token
    config = trl.DPOConfig(
        output,
        max_steps=10,
        per_device_train_batch_size=4,
        learning_rate=3e-3,
        warmup_steps=1,
        train_sampling_strategy="sequential",
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=10,
        save_strategy="no",
        report_to=[],
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=support.DEVICE == "cpu",
        disable_tqdm=True,
        **settings,
    )
    trainer = trl.DPOTrainer(
        with_adapter(folder, start, trainable=True),
        args=config,
        train_dataset=datasets.Dataset.from_list([row for at in range(10) for row in order[at]]),
        eval_dataset=datasets.Dataset.from_list(held_out),
        processing_class=tokenizer,
    )
    trainer.train()
    return trainer.state.log_history


@pytest.mark.parametrize("given", [False, True], ids=["new, texts", "given, chats"])
def test_ten_steps_give_trls_figures_over_any_split(tmp_path, given):
    folder, start = support.save_llama(tmp_path / "model", num_hidden_layers=3), tmp_path / "start"
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    rows, held_out = ([*map(as_chat, own)] if given else own for own in (ROWS, HELD_OUT))
    run = {"objective": "dpo", "steps": 10, "batch_size": 4, "lr": 3e-3, "eval_dataset": held_out}
    if given:
        save_adapter(folder, start, target_modules="all-linear")
        run, settings = run | {"adapter": start, "beta": 0.3}, {"beta": 0.3}
    else:
        with load_in_process(folder) as model:
            model.finetune(rows, start, objective="dpo", steps=1, lr=0)
        run, settings = run | {"cutoff_len": 20}, {"max_length": 20}
    *steps, validation, _ = trl_log(folder, start, rows, held_out, tmp_path / "trl", **settings)
    assert steps[-1]["loss"] < 0.5

    for stages, micro in ((1, None), (3, 1)):
        with load_in_process(folder, stages=stages) as model:
            trained = model.finetune(rows, tmp_path / f"{stages}", micro_batch_size=micro, **run)
        assert (trained.skipped, bool(trained.cut)) == (0, not given)
        log = read_log(tmp_path / f"{stages}")
        print(max(abs(a["loss"] - b["loss"]) for a, b in zip(log, steps, strict=True)))
        for ours, theirs in FIGURES.items():
            expected = pytest.approx([step[theirs] for step in steps], abs=1e-4, rel=1e-4)
            assert [entry[ours] for entry in log] == expected, ours
        # Before the first update, rounding decides which side wins.
        accuracies = [step["rewards/accuracies"] for step in steps[2:]]
        assert [entry["reward_accuracy"] for entry in log[2:]] == accuracies
        for ours, theirs in (FIGURES | {"reward_accuracy": "rewards/accuracies"}).items():
            if ours != "grad_norm":
                expected = pytest.approx(validation[f"eval_{theirs}"], abs=1e-4, rel=1e-4)
                assert log[-1][f"val_{ours}"] == expected, ours


@pytest.fixture(scope="module")
def start(tiny, tmp_path_factory):
    save_adapter(tiny, folder := tmp_path_factory.mktemp("start"))
    return folder


@pytest.fixture(scope="module")
def unbroken(tiny, start, tmp_path_factory):
    with load_in_process(tiny) as model:
        return model.finetune(ROWS, tmp_path_factory.mktemp("unbroken"), adapter=start, **SHORT)


def test_a_resumed_run_has_the_very_same_losses(tiny, start, tmp_path, monkeypatch):
    passes, run = [], PipelineSchedule.run

    def noted(self, batches, *arguments, reference=False):
        if reference:
            assert all(batch.noise is None for batch in batches)
            passes.extend(batch.token_ids.tobytes() for batch in batches)
        return run(self, batches, *arguments, reference=reference)

    def stop(entry):
        if entry["step"] == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(PipelineSchedule, "run", noted)
    own = shutil.copytree(start, tmp_path / "start")
    with load_in_process(tiny, dtype="bfloat16") as model:
        whole = model.finetune(ROWS, tmp_path / "whole", adapter=own, beta=0.2, **SHORT)
        # Three batches and the validation set, in two epochs and four validations.
        assert len(passes) == 4
        assert whole.validations[0]["loss"] == pytest.approx(math.log(2))
        with pytest.raises(KeyboardInterrupt):
            model.finetune(ROWS, tmp_path / "parts", adapter=own, beta=0.2, on_step=stop, **SHORT)
        shutil.rmtree(own)
        resumed = model.finetune(ROWS, tmp_path / "parts", resume=True)
    assert (resumed.losses, resumed.val_losses) == (whole.losses, whole.val_losses)
    assert len(set(passes)) == 4
    assert_same_adapter(tmp_path / "parts", tmp_path / "whole", tolerance=0)


@pytest.mark.parametrize("during", ["reference", "update"])
def test_a_lost_stage_changes_nothing(tiny, start, unbroken, tmp_path, monkeypatch, during):
    flaky.hurry(monkeypatch)
    with flaky.load_flaky(tiny) as model:
        (workers, engine), seen = flaky.parts(model), []

        def in_reference(post, _, order):
            is_work = isinstance(order, train_commands.Work)
            due = is_work and getattr(order.start, "reference", False) and len(seen) == 2
            return due and post == 1 and not engine.losses and "dies"

        in_update = at_update(4, lambda: workers.remove(1))
        workers.hazard = in_reference if during == "reference" else in_update
        trained = model.finetune(ROWS, tmp_path, adapter=start, on_step=seen.append, **SHORT)
        assert engine.losses == 1
    assert trained.losses == pytest.approx(unbroken.losses, abs=1e-5)
    assert trained.val_losses == pytest.approx(unbroken.val_losses, abs=1e-5)


def test_it_runs_while_the_model_serves(tiny, oracle, start, unbroken, tmp_path):
    prompt, answers = support.random_prompt(20), []
    with load_in_process(tiny, stages=2) as model, ThreadPoolExecutor() as threads:
        run = threads.submit(model.finetune, ROWS, tmp_path, adapter=start, name="new", **SHORT)
        while not run.done():
            answers.append(model.generate([prompt], support.greedy(4))[0].token_ids)
        assert run.result().losses == pytest.approx(unbroken.losses, abs=1e-5)
        support.assert_matches(model, with_adapter(tiny, tmp_path), length=10, adapter="new")
    assert answers == [support.oracle_greedy(oracle, prompt, 4)] * max(len(answers), 1)


def test_defaults_and_refusals(tiny, tmp_path):
    with load_in_process(tiny) as model:
        for settings, message in [
            ({"objective": "dpo", "beta": 0}, "--beta 0"),
            ({"objective": "dpo", "train_on_prompt": True}, "--train-on-prompt"),
            ({}, "row 1: .*--objective dpo"),
            ({"resume": True}, "row 1: .*--objective dpo"),
        ]:
            with pytest.raises(InputError, match=message):
                model.finetune(ROWS, tmp_path, **settings)
        model.finetune(ROWS, tmp_path, objective="dpo", steps=1)
    settings = json.loads((tmp_path / "checkpoint-1/state.json").read_text())["settings"]
    assert (settings["lr"], settings["beta"]) == (1e-5, 0.1)


@pytest.mark.parametrize("family", ["llama", "phi"])
def test_a_pair_may_be_longer_than_the_models_context(tmp_path, family, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(Launcher, "start", partialmethod(Launcher.start, in_process=True))
    folder = support.save_llama(tmp_path / "model", model_type=family)
    rows = [{side: text * 99 for side, text in ROWS[0].items()} | {"prompt": "a"}]
    line = (
        f"finetune {folder} --objective dpo --steps 3 --lr 1e-3 --stages 2 --dtype float32 --json"
    )
    line += f" --dataset {write_rows(tmp_path / 'rows.jsonl', rows)} --output {tmp_path / 'out'}"
    assert main(line.split()) == 0
    trained = json.loads(capsys.readouterr().out)
    assert (trained["cut"], trained["losses"][0]) == (1, pytest.approx(math.log(2)))
    assert trained["losses"][2] < 0.6


def test_plan_makes_room_for_a_pair_and_the_reference(tiny, start, capsys):
    def planned(*flags):
        line = f"plan --model {tiny} --train --json --stages 1 --cutoff-len 64 --batch-size 1"
        assert main([*line.split(), *flags]) == 0
        plan = json.loads(capsys.readouterr().out)
        return plan["training_tokens"], plan["stages"][0]["training_bytes"]

    assert (planned()[0], planned("--objective", "dpo")[0]) == (64, 128)
    given = ("--adapter", str(start))
    assert planned(*given, "--objective", "dpo") > planned(*given, "--cutoff-len", "128")
