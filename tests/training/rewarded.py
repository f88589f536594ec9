"""Prompts and rewards for the tests of GRPO."""

import json
from pathlib import Path

PROMPTS = [
    {"prompt": f"{word} " * 8 + "then", "letter": word[0]}
    for word in ("apple", "berry", "cherry", "date", "elder")
]
"""Each has a few blocks of tokens."""
RUN = {"objective": "grpo", "batch_size": 2, "num_generations": 3, "max_new_tokens": 5}
RUN |= {"lr": 2e-2, "warmup_steps": 0, "schedule": "constant", "target_modules": ["v_proj"]}


def low_ids(completion_ids, **_):
    return [-sum(ids) / len(ids) / 100 for ids in completion_ids]


class Recorder:
    """The reward `low_ids`, which keeps the keywords of each call."""

    def __init__(self):
        self.calls = []

    def __call__(self, **keywords):
        self.calls.append(keywords)
        return low_ids(**keywords)


def read_samples(output):
    return [json.loads(line) for line in (Path(output) / "samples.jsonl").read_bytes().splitlines()]
