"""llama.cpp on the CPU, timed by its own benchmark on the model's GGUF file, or else on random Q4_0
weights of the same shape."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import torch

from raysharded.bench.llama_shape import LlamaShape, llama_shape
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.formats.ggml import BLOCKS
from raysharded.errors import InputError, RayShardedError
from raysharded.planning.caches import CacheMemory
from raysharded.planning.footprint import Footprint
from raysharded.stage.device import usable_cores

_PROGRAM = "llama-batched-bench"


class LlamaCpp:
    def __init__(self, checkpoint: Checkpoint, folder: str) -> None:
        if not shutil.which(_PROGRAM):
            raise InputError(f"it needs {_PROGRAM} on the PATH")
        self.name, model = self.name_for(checkpoint), checkpoint.spec
        self._layers = range(model.num_layers)
        self._caches = CacheMemory(model, torch.float16, kv_int8=False)
        if file := checkpoint.gguf_file:
            footprint = Footprint(model, checkpoint.storage, torch.float32)
            self._file, self.weight_bytes = file, footprint.read_per_step(self._layers)
        else:
            spec = llama_shape(model)
            if spec is None or spec.hidden_size % 32 or spec.intermediate % 32:
                raise InputError("it is given only Llama's layers, with widths in multiples of 32")
            self._file = Path(folder, "random.gguf")
            self.weight_bytes = _write_random_model(spec, self._file)
        self._window = model.window or 0

    @staticmethod
    def name_for(checkpoint: Checkpoint) -> str:
        return "llama.cpp gguf" if checkpoint.gguf_file else "llama.cpp Q4_0"

    def cache_bytes(self, context: float) -> float:
        return self._caches(self._layers).traffic(round(context), self._window)

    def time_prefill(self, prompt: list[int]) -> float:
        return self._run(1, len(prompt), 1)["t_pp"]

    def time_decode(self, prompts: list[list[int]], new_tokens: int) -> float:
        return self._run(len(prompts), len(prompts[0]), new_tokens)["t_tg"]

    def _run(self, batch: int, prompt_tokens: int, new_tokens: int) -> dict[str, float]:
        flags = {"-m": self._file, "-t": len(usable_cores()), "--output-format": "jsonl", "-ngl": 0}
        flags |= {"-npp": prompt_tokens, "-ntg": new_tokens, "-npl": batch}
        flags["-c"] = max(batch * (prompt_tokens + new_tokens), 256)  # Its warm-up needs room too.
        command = [_PROGRAM, *(str(word) for flag in flags.items() for word in flag)]
        brief = os.environ | {"GGML_NO_BACKTRACE": "1"}  # So that the last line is the reason.
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=brief)
        for line in done.stdout.splitlines():
            if line.startswith("{"):
                return json.loads(line)
        last_words = done.stderr.strip().rpartition("\n")[2]
        raise RayShardedError(f"{_PROGRAM} gave no result: {last_words}")


def _write_random_model(spec: LlamaShape, file: Path) -> int:
    """The bytes of its weights. The embedding is the head too, and is in 8 bits."""
    writer, chance, total = gguf.GGUFWriter(file, "llama"), np.random.default_rng(0), 0
    writer.add_tokenizer_model("no_vocab")
    writer.add_layer_norm_rms_eps(spec.norm_eps)
    for key, value in {
        "vocab_size": spec.vocab_size,
        "context_length": spec.longest_context,
        "block_count": spec.num_layers,
        "embedding_length": spec.hidden_size,
        "feed_forward_length": spec.intermediate,
        "attention.head_count": spec.heads,
        "attention.head_count_kv": spec.kv_heads,
        "attention.key_length": spec.head_dim,
        "attention.value_length": spec.head_dim,
    }.items():
        writer.add_uint32(f"llama.{key}", value)

    def add(name: str, outputs: int, inputs: int, kind: str = "Q4_0") -> int:
        values, size = BLOCKS[kind]  # A block begins with its float16 scale.
        blocks = chance.integers(256, size=(outputs, inputs // values, size), dtype="u1")
        blocks[..., :2] = np.array([inputs**-0.5 / 8], np.float16).view(np.uint8)
        rows = blocks.reshape(outputs, -1)
        writer.add_tensor(f"{name}.weight", rows, raw_dtype=gguf.GGMLQuantizationType[kind])
        return rows.nbytes

    hidden, inner, gain = spec.hidden_size, spec.intermediate, np.ones(spec.hidden_size, np.float32)
    mixed, shared = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    shapes = {"attn_q": (mixed, hidden), "attn_k": (shared, hidden), "attn_v": (shared, hidden)}
    shapes |= {"attn_output": (hidden, mixed), "ffn_down": (hidden, inner)}
    shapes |= {"ffn_gate": (inner, hidden), "ffn_up": (inner, hidden)}
    for layer in range(spec.num_layers):
        total += sum(add(f"blk.{layer}.{name}", *shape) for name, shape in shapes.items())
        for norm in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{norm}.weight", gain)
    writer.add_tensor("output_norm.weight", gain)
    total += add("token_embd", spec.vocab_size, hidden, "Q8_0")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return total
