"""Train on random tokens: raysharded through a whole run, and transformers with peft beside it."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass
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


@dataclass(frozen=True)
class TrainingBench:
    """The first step compiles, and is not timed."""

    options: TrainOptions
    tokens: int
    repeats: int

    def recipe(self, checkpoint: Checkpoint, output: Output) -> Recipe:
        run = {
            "steps": self.repeats + 1,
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
        speed = median(entry["tokens_per_second"] for entry in entries[1:])
        return Row(name, CASE, self.options.batch_size, speed)

    def peer(self, name: str, model: Any, recipe: Recipe, dtype: torch.dtype) -> list[Row]:
        """With one example at a time, and with the whole batch at once."""
        from peft import LoraConfig, get_peft_model

        options, device = self.options, model.device
        config = lora.peft_config(recipe.model.spec, recipe.targets, "", options.lora_dropout)
        config |= {"inference_mode": False, "base_model_name_or_path": None}
        renamed = getattr(model, "activation_checkpointing_enable", None)
        (renamed or model.gradient_checkpointing_enable)()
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
        for size in sorted({1, len(batch)}):
            if on_gpu:
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats(device)
            seconds = median([step(size) for _ in range(self.repeats + 1)][1:])
            peak = torch.cuda.max_memory_reserved(device) if on_gpu else None
            system = f"{name}, {size} at a time"
            found.append(
                Row(system, CASE, len(batch), batch.numel() / seconds, allocator_peak_bytes=peak)
            )
        return found
