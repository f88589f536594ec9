"""One small checkpoint per family, the same under any version of torch and transformers.

`python -m tests.release.golden` writes what they give to golden.json, if transformers agrees.
Run it only to add a family: the stored values are those of a release.
"""

import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from tests import support

FILE = Path(__file__).with_name("golden.json")
FORMS = ("none", "nf4")
PROMPT = [3 + 7 * index**2 % 43 for index in range(37)]
POSITIONS = [0, 17, 36]
"""Of the prompt, whose logits are stored."""
NEW_TOKENS = 16
TOLERANCE = 2e-4
"""The largest absolute difference in logits, which reach about 4."""

_VOCABULARY, _HIDDEN, _WIDTH, _LAYERS, _HEADS, _KV_HEADS, _EXPERTS = 48, 64, 128, 3, 4, 2, 4
_SIZES = {
    "vocab_size": _VOCABULARY,
    "hidden_size": _HIDDEN,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": _HEADS,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
    "rope_theta": 5e4,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA = _SIZES | {
    "intermediate_size": _WIDTH,
    "num_key_value_heads": _KV_HEADS,
    "rms_norm_eps": 1e-5,
}
_LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
CONFIGS = {
    "llama": _LLAMA | {"rope_scaling": _LLAMA3_SCALING},
    "mistral": _LLAMA | {"sliding_window": 20},
    "qwen2": _LLAMA | {"tie_word_embeddings": True},
    "qwen3": _LLAMA | {"head_dim": 32},
    "mixtral": _LLAMA | {"num_local_experts": _EXPERTS, "num_experts_per_tok": 2},
    "qwen3_moe": _LLAMA
    | {"head_dim": 32, "num_experts": _EXPERTS, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": _WIDTH, "norm_topk_prob": True},
    "falcon": _SIZES | {"new_decoder_architecture": True, "num_kv_heads": _KV_HEADS},
}


def _mlp_shapes(prefix, gate="gate_proj", up="up_proj", down="down_proj"):
    shapes = {gate: (_WIDTH, _HIDDEN), up: (_WIDTH, _HIDDEN), down: (_HIDDEN, _WIDTH)}
    return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


def _layer_shapes(family):
    size = CONFIGS[family].get("head_dim", _HIDDEN // _HEADS)
    queries, keys = _HEADS * size, _KV_HEADS * size
    if family == "falcon":
        norms = ("ln_attn.weight", "ln_attn.bias", "ln_mlp.weight", "ln_mlp.bias")
        return dict.fromkeys(norms, (_HIDDEN,)) | {
            "self_attention.query_key_value.weight": (queries + 2 * keys, _HIDDEN),
            "self_attention.dense.weight": (_HIDDEN, queries),
            "mlp.dense_h_to_4h.weight": (4 * _HIDDEN, _HIDDEN),
            "mlp.dense_4h_to_h.weight": (_HIDDEN, 4 * _HIDDEN),
        }
    shapes = {
        "input_layernorm.weight": (_HIDDEN,),
        "post_attention_layernorm.weight": (_HIDDEN,),
        "self_attn.o_proj.weight": (_HIDDEN, queries),
    }
    for letter, outputs in (("q", queries), ("k", keys), ("v", keys)):
        shapes[f"self_attn.{letter}_proj.weight"] = (outputs, _HIDDEN)
        if family == "qwen2":
            shapes[f"self_attn.{letter}_proj.bias"] = (outputs,)
    if family.startswith("qwen3"):
        shapes |= {"self_attn.q_norm.weight": (size,), "self_attn.k_norm.weight": (size,)}
    if "num_experts_per_tok" not in CONFIGS[family]:
        return shapes | _mlp_shapes("mlp")
    block, *names = ("block_sparse_moe", "w1", "w3", "w2") if family == "mixtral" else ("mlp",)
    for expert in range(_EXPERTS):
        shapes |= _mlp_shapes(f"{block}.experts.{expert}", *names)
    return shapes | {f"{block}.gate.weight": (_EXPERTS, _HIDDEN)}


def _shapes(family):
    if family == "falcon":
        layers, shapes = "transformer.h", {"transformer.ln_f.bias": (_HIDDEN,)}
        embedding, norm = "transformer.word_embeddings", "transformer.ln_f"
    else:
        layers, shapes, embedding, norm = "model.layers", {}, "model.embed_tokens", "model.norm"
    shapes |= {f"{embedding}.weight": (_VOCABULARY, _HIDDEN), f"{norm}.weight": (_HIDDEN,)}
    if not CONFIGS[family]["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (_VOCABULARY, _HIDDEN)
    for index in range(_LAYERS):
        shapes |= {f"{layers}.{index}.{n}": shape for n, shape in _layer_shapes(family).items()}
    return shapes


def _tensor(name, shape):
    # NumPy guarantees RandomState's stream, unlike Generator's.
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) == 2:
        return torch.from_numpy(values * shape[1] ** -0.5).float()
    return torch.from_numpy(values * 0.2 + name.endswith("weight")).float()


def save(family, folder, transform=None):
    """`transform` replaces the matrices that `--quantize` packs."""
    tensors = {name: _tensor(f"{family}.{name}", shape) for name, shape in _shapes(family).items()}
    for name, tensor in tensors.items():
        dense = tensor.dim() == 1 or any(part in name for part in ("embed", "lm_head", ".gate."))
        if transform and not dense:
            tensors[name] = transform(tensor).cpu()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps({"model_type": family} | CONFIGS[family]))
    return folder


def outputs(folder, form):
    with support.load_in_process(folder, quantize=form, stages=2) as model:
        [answer] = model.generate([PROMPT], support.greedy(NEW_TOKENS))
        return answer.token_ids, model.logits(PROMPT)[POSITIONS]


def _checked_entry(family, form, folder):
    tokens, logits = outputs(save(family, folder), form)
    transform = None if form == "none" else support.through_bitsandbytes(form)
    oracle = support.load_oracle(save(family, folder, transform))
    expected = support.oracle_logits(oracle, PROMPT + tokens[:-1])
    difference = (logits - expected[POSITIONS]).abs().max().item()
    best = expected[len(PROMPT) - 1 :].topk(2)
    margin = (best.values[:, 0] - best.values[:, 1]).min().item()
    print(f"{family} {form}: {difference:.1e} from transformers, nearest tie {margin:.1e}")
    assert difference < TOLERANCE / 10 and margin > 2 * TOLERANCE
    assert tokens == best.indices[:, 0].tolist()
    return {"tokens": tokens, "logits": logits.double().round(decimals=5).tolist()}


def main():
    lines = ['"version": 1']
    for family in CONFIGS:
        for form in FORMS:
            with tempfile.TemporaryDirectory() as folder:
                entry = _checked_entry(family, form, Path(folder))
            lines.append(f'"{family} {form}": {json.dumps(entry)}')
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
