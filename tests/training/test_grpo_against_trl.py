"""On the same rollouts, GRPO's figures and gradient are those of TRL's trainer."""

import pytest
import torch
from transformers import AutoTokenizer

from tests import support
from tests.support import load_in_process, relative_error, save_adapter, save_llama
from tests.training.reference import read_adapter, read_log, with_adapter
from tests.training.rewarded import RUN, Recorder, low_ids

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

WORDS = ("apple", "a berry", "the cherry")
SIZE, WEIGHTS = 4, [1.0, 0.5, 0.0]
# Few tokens are likely, and one of them ends the text: completions differ in length, and repeat.
BIAS = {2: 9.0, 280: 9.0, 281: 9.0}


def by_ids(completion_ids, word, **_):
    """It does not apply to one row, and ties another's completions."""
    own = zip(low_ids(completion_ids), word, strict=True)
    return [{"apple": None, "a berry": 1.0}.get(word, value) for value, word in own]


async def by_text(completions, word, **_):
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    return [None if own == "a berry" else len(text) for text, own in zip(texts, word, strict=True)]


def trl_step(folder, start, policy, rows, rollouts, beta, temperature, scratch):
    model = with_adapter(folder, start, trainable=True)
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<unk>")
    settings = trl.GRPOConfig(
        output_dir=scratch,
        per_device_train_batch_size=len(rows),
        num_generations=SIZE,
        beta=beta,
        temperature=temperature,
        reward_weights=WEIGHTS[:2],
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
    )
    dataset = datasets.Dataset.from_list(rows)
    trainer = trl.GRPOTrainer(
        model, [by_ids, by_text], settings, train_dataset=dataset, processing_class=tokenizer
    )
    trained = {name.replace(".default", ""): x for name, x in model.named_parameters()}
    for name, matrix in read_adapter(policy).items():
        trained[name].data.copy_(matrix)
    trainer._generate_single_turn = lambda *_: (rollouts, None, None)
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    loss = trainer.compute_loss(model, trainer._generate_and_score_completions(rows))
    loss.backward()
    figures = {name: values[-1] for name, values in trainer._metrics["train"].items()}
    return loss.item(), figures, {name: trained[name].grad for name in read_adapter(policy)}


@pytest.mark.skipif(support.DEVICE.type != "cpu", reason="TRL is set up for the CPU")
@pytest.mark.parametrize(
    ("stages", "beta", "temperature", "chats"),
    [(1, 0.0, 1.0, False), (3, 0.0, 0.7, True), (1, 0.5, 1.3, True), (3, 0.5, 1.0, False)],
)
def test_a_step_is_trls(tmp_path, stages, beta, temperature, chats):
    """The second step, when the policy has left the adapter that it began from."""
    folder, start, output = tmp_path / "model", tmp_path / "start", tmp_path / "out"
    save_llama(folder, num_hidden_layers=3)
    save_adapter(folder, start, target_modules="all-linear")
    ask = (lambda word: [{"role": "user", "content": word}]) if chats else str
    rows, seen = [{"prompt": ask(word), "word": word} for word in WORDS], Recorder()
    run = RUN | {"steps": 2, "batch_size": 3, "num_generations": SIZE, "micro_batch_size": 3}
    run |= {"beta": beta, "temperature": temperature, "logit_bias": BIAS, "max_grad_norm": 0}
    run |= {"reward": [by_ids, by_text, seen], "reward_weights": WEIGHTS, "save_steps": 1}
    with load_in_process(folder, stages=stages) as model:
        model.finetune(rows, output, adapter=start, **run | {"lr": 5e-3})
    call, entry = seen.calls[1], read_log(output)[1]
    rollouts, rows = call["completion_ids"], [{"prompt": ask(w), "word": w} for w in call["word"]]
    assert len({len(ids) for ids in rollouts}) > 1
    assert len(set(zip(call["word"], map(tuple, rollouts), strict=True))) < len(rollouts)

    first, second = output / "checkpoint-1", output / "checkpoint-2"
    loss, figures, gradients = trl_step(
        folder, start, first, rows, rollouts, beta, temperature, tmp_path / "trl"
    )
    assert entry["loss"] == pytest.approx(loss, abs=1e-5)
    before, after = (read_adapter(each, "first_moment") for each in (first, second))
    ours = torch.cat([(after[name] - 0.9 * before[name]).flatten() / 0.1 for name in gradients])
    assert relative_error(ours, torch.cat([x.flatten() for x in gradients.values()])) < 1e-4
    names = {"reward": "reward", "reward_std": "reward_std", "tied": "frac_reward_zero_std"}
    names |= {"length": "completions/mean_length", "truncated": "completions/clipped_ratio"}
    names |= {"rewards/by_ids": "rewards/by_ids/mean", "rewards/by_text_std": "rewards/by_text/std"}
    names |= {"kl": "kl"} if beta else {}
    assert {name: entry[name] for name in names} == pytest.approx(
        {name: figures[theirs] for name, theirs in names.items()}, rel=1e-4
    )
    assert entry["kl"] > 1e-3 and entry["tied"] > 0
