"""Training as transformers and peft do it, in one process, and rows for both to learn."""

import json
import math
import random

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import get_scheduler

from raysharded.training.batches import Batches
from tests import support


def random_rows(count, seed=0, longest=40):
    """Of uneven lengths, each with a prompt that does not count."""
    chance, rows = random.Random(seed), []
    for _ in range(count):
        ids = support.random_prompt(chance.randint(4, longest), chance.getrandbits(30), 60)
        prompt = chance.randrange(1, len(ids))
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def with_adapter(dense, adapter, trainable=False):
    base = support.load_oracle(dense) if not isinstance(dense, torch.nn.Module) else dense
    return PeftModel.from_pretrained(base, adapter, is_trainable=trainable).to(support.DEVICE)


def batch_loss(model, rows):
    """One padded batch, with transformers' own loss."""
    longest = max(len(row["input_ids"]) for row in rows)

    def padded(values, filler):
        return torch.tensor(
            [v + [filler] * (longest - len(v)) for v in values], device=model.device
        )

    return model(
        input_ids=padded([row["input_ids"] for row in rows], 0),
        attention_mask=padded([[1] * len(row["input_ids"]) for row in rows], 0),
        labels=padded([row["labels"] for row in rows], -100),
    ).loss


def train(model, rows, steps, batch_size, lr, schedule="linear", weight_decay=0.0, seed=42):
    """The losses and the gradients' norms. Only the order of the rows is taken from raysharded."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr, weight_decay=weight_decay)
    name = {"constant": "constant_with_warmup"}.get(schedule, schedule)
    rates = get_scheduler(name, optimizer, math.ceil(0.03 * steps), steps)
    order, losses, norms = Batches(rows, batch_size, seed), [], []
    for step in range(steps):
        loss = batch_loss(model, order[step])
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(weights, 1.0).item())
        optimizer.step()
        rates.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, norms


def read_log(output):
    return [json.loads(line) for line in (output / "log.jsonl").read_text().splitlines()]


def read_adapter(folder, file="adapter_model"):
    return load_file(folder / f"{file}.safetensors")


def assert_same_adapter(first, second, tolerance=1e-4):
    first, second = read_adapter(first), read_adapter(second)
    assert first.keys() == second.keys()
    assert max(support.relative_error(first[name], second[name]) for name in first) <= tolerance
