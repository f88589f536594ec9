"""The older tools' templates, and their presets shrunk to small models."""

import json
from dataclasses import replace

from raysharded.checkpoint.presets import PRESETS

WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further "
    "context. Write a response that appropriately completes the request.\n\n### Instruction:\n{}"
    "\n\n### Input:\n{}\n\n### Response:\n"
)
WITHOUT_INPUT = (
    "Below is an instruction that describes a task. Write a response that appropriately completes "
    "the request.\n\n### Instruction:\n{}\n\n### Response:\n"
)
LONG = {"max_position_embeddings": 1024}


def shrink(monkeypatch, name, folder):
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    small = replace(PRESETS[name], config=config, tokenizer=str(folder))
    monkeypatch.setitem(PRESETS, name, small)
