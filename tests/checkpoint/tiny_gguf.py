"""Small GGUF files from the `gguf` package's writer."""

import os
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFValueType, TokenType

from tests import support

LAYERS, WIDTH = 4, 64
SOURCE = Path(os.environ.get("LLAMA_CPP_SOURCE", "llama.cpp"))
"""llama.cpp's source, which is not part of this repository."""

_TOKENS = list(support.VOCABULARY)
_TYPES = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256]
METADATA = {
    "llama.block_count": LAYERS,
    "llama.context_length": 256,
    "llama.embedding_length": WIDTH,
    "llama.feed_forward_length": WIDTH,
    "llama.attention.head_count": 4,
    "llama.attention.head_count_kv": 4,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": _TOKENS,
    "tokenizer.ggml.scores": [-float(index) for index in range(len(_TOKENS))],
    "tokenizer.ggml.token_type": _TYPES + [TokenType.NORMAL] * (len(_TOKENS) - len(_TYPES)),
    "tokenizer.chat_template": "<s>{% for m in messages %}[{{ m.content }}]{% endfor %}:",
}


def write(path, metadata, tensors=(), architecture="llama", **settings):
    """`tensors` are (name, values, type). Returns the file, or the parts of a split set."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **settings)
    for key, value in metadata.items():
        if value is not None:
            kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, values, kind in tensors:
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path) if "split_max_tensors" in settings else path


def write_llama(path, changes=None, kind="Q8_0", **settings):
    """Like Llama 3's, it has a part of its config in a tensor."""
    metadata, random = METADATA | (changes or {}), np.random.default_rng(0)

    def matrix(name, rows=WIDTH):
        values = random.normal(0, 0.15, (rows, WIDTH)).astype(np.float32)
        return f"{name}.weight", values, GGMLQuantizationType[kind]

    def vector(name, size=WIDTH):
        values = random.uniform(1, 2, size).astype(np.float32)
        return f"{name}.weight", values, GGMLQuantizationType.F32

    tensors = [matrix("token_embd", len(_TOKENS))]
    for layer in range(LAYERS):
        linears = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
        tensors += [matrix(f"blk.{layer}.{name}") for name in linears]
        tensors += [vector(f"blk.{layer}.{name}") for name in ("attn_norm", "ffn_norm")]
    tensors += [vector("output_norm"), matrix("output", len(_TOKENS)), vector("rope_freqs", 8)]
    return write(path, metadata, tensors, **settings)


def run_llama_cpp(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    command = [program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-500:]
    return result
