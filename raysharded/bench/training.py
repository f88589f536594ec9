"""Train on random tokens: raysharded through a whole run, and transformers with peft beside it."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass
from itertools import product
from statistics import median
from typing import Any

import numpy as np
import torch

from raysharded.bench.report import Row
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import TrainOptions
from raysharded.runtime import Runtime
from raysharded.training import lora, rows
from raysharded.training.output import Output
from raysharded.training.recipe import Recipe, TrainRequest
from raysharded.training.snapshots import LogEntry
from raysharded.tuning import Tuning

log = logging.getLogger(__name__)

CASE = "training"

_UNTIMED_STEPS = 2


@dataclass(frozen=True)
class TrainingBench:
    """The first two steps compile and capture, and are not timed."""

    options: TrainOptions
    tokens: int
    repeats: int

    def recipe(self, checkpoint: Checkpoint, output: Output) -> Recipe:
        run = {
            "steps": self.repeats + _UNTIMED_STEPS,
            "cutoff_len": self.tokens,
            "save_steps": 0,
            "val_set_size": 0,
        }
        shape = (self.options.batch_size, self.tokens)
        ids = np.random.default_rng(0).integers(checkpoint.spec.vocab_size, size=shape).tolist()
        made = [rows.Row("random", rows.Tokens(each, [True] * self.tokens)) for each in ids]
        train_request = TrainRequest(TrainOptions.layered(self.options.stated, run))
        return Recipe(train_request, lambda encoder: encoder.encode(made), checkpoint, output)

    def ours(self, name: str, runtime: Runtime, recipe: Recipe) -> Row:
        entries: list[LogEntry] = []
        Tuning(runtime, recipe, None, entries.append).wait()
        speed = median(entry["tokens_per_second"] for entry in entries[_UNTIMED_STEPS:])
        return Row(name, CASE, self.options.batch_size, speed)

    def peer(self, name: str, model: Any, recipe: Recipe, dtype: torch.dtype) -> list[Row]:
        """With one example at a time and with the whole batch at once, each with activation
        checkpointing and without. Those that run out of memory are left out."""
        from peft import LoraConfig, get_peft_model

        options, device = self.options, model.device
        config = lora.peft_config(recipe.model.spec, recipe.targets, "", options.lora_dropout)
        config |= {"inference_mode": False, "base_model_name_or_path": None}
        # transformers is renaming these.
        word = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
        switches = [getattr(model, f"{word}_checkpointing_{x}") for x in ("disable", "enable")]
        model = get_peft_model(model, LoraConfig(**config)).train()
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, options.lr, weight_decay=0, fused=True)
        batch = torch.tensor(
            np.stack([example.tokens for example in recipe.training]), device=device
        ).long()

        def step(size: int) -> float:
            began = time.perf_counter()
            for ids in batch.split(size):
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
                (loss * len(ids) / len(batch)).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            weights[0].flatten()[0].item()
            return time.perf_counter() - began

        found, on_gpu = [], device.type == "cuda"
        for recomputes, size in product((True, False), sorted({1, len(batch)})):
            switches[recomputes]()
            if on_gpu:
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats(device)
            system = f"{name}, {size} at a time" + ", no recomputation" * (not recomputes)
            try:
                seconds = median([step(size) for _ in range(self.repeats + 1)][1:])
            except torch.OutOfMemoryError:
                log.info("%s runs out of memory.", system)
                optimizer.zero_grad()
                continue
            peak = torch.cuda.max_memory_reserved(device) if on_gpu else None
            found.append(
                Row(system, CASE, len(batch), batch.numel() / seconds, allocator_peak_bytes=peak)
            )
        return found
