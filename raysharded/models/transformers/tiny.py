"""Tiny random versions of transformers models, for comparing implementations.

The rules go by field name, so that they also apply to model types added later.
"""

import json
import math
import re
from typing import Any, cast

import torch
from torch import nn

Config = dict[str, Any]

HIDDEN, HEADS, VOCAB, CONTEXT = 64, 4, 320, 256
# With few indexer heads, ReLU makes many scores exactly zero and top-k has ties.
INDEXER_HEADS = 16
_HIDDEN = r"hidden_size|d_model|n_embd"
_HEADS = r"(num|n|encoder|decoder)_(\w*attention_)?heads?|attention_heads"
_DEPTH = r"num_hidden_layers|n_layers?|num_(layers|blocks)|depth|layers|(num_)?(en|de)coder_layers"
# Upper limits for integer fields. The first match applies.
_LIMITS = {
    r"ngram_vocab_size_base|\w*hash\w*_vocab": 101,
    r"(?!type_)\w*vocab_size\w*|vocab_offset": VOCAB,
    r"split_ngram_parts|heads_per_ngram|n_groups|o_groups|mamba_n_groups|index_num_heads": 2,
    r"n_group|num_expert_groups?|linear_num_key_heads|index_num_sink_tokens": 2,
    r"topk_group": 1,
    r"vision_feature_layer": 0,
    r"num_experts_per_tok(en)?|top_k_experts|moe_(k|top_?k)|experts_per_token": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 8,
    r"index_n_heads": INDEXER_HEADS,
    r"index_(kpool|compression|block_size|topk_blocks|num_local_tokens)|zero_expert_num": 4,
    r"index_pool_size": 32,
    r"index_topk|indexer_budget|\w*compress_rat\w+|\w*compressed\w*_attention": 8,
    r"\w*sliding_window(_size)?|(\w*attention_)?window_(size|len)|local_attention": 16,
    r"(mamba_|attention_)?chunk_size|rel_extent|floor_scale|log_scaling_n_floor": 16,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"linear_num_(value_)?heads|(swa|num_sliding)_\w*attention_heads\w*": HEADS,
    r"qk_rope_head_dim|rotary_dim|\w*(dt|time_step)_rank|d_rel": 8,
    r"(qk_nope|v|linear\w*)_head_dim|mamba_head_?dim|\w*(state_size|d_state)": 16,
    r"hidden_size_per_layer_input|router_hidden_size": 16,
    r"base_channels|share_expert_dim": 32,
    r"q_lora_rank": 48,
    r"\w+_head_dim|\w*rank|(moe|\w*expert)\w*_(intermediate|hidden|latent)_size": 32,
    r"mamba_d_ssm": 2 * HIDDEN,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|[dn]_inner|d_?ff|dim_ff|mlp_dim": 96,
    r"\w*hidden_(size|dim)\w*|\w*(emb|embed|embedding|proj|projection|put|out|in)_dim": HIDDEN,
    r"\w*(embedding|_input|_output)_size|lru_width|\w*_channels?|codebook_dim": HIDDEN,
    r"\w*multiple_of|make_\w+_divisible_by": 16,
}
_CONTEXT = r"max_(target_positions|position_embeddings|seq_len)|n_positions|n_ctx|context_length"
# Fields that list layer numbers, count leading layers, or count trailing layers.
_LAYER_IDS = r"\w+_(layers|layer_ids|layers?_indices|idxs|indexes)"
_ONE_BASED = r"ple_layer_ids|kda_layers|full_attn_layers"
_LEADING = r"first_k_dense\w*|(num_dense|max_window|n_input)_layers|\w*layer_\w*(start|end)\w*"
_TRAILING = r"num_kv_shared_layers|n_output_layers"
# Lists whose length can equal the depth by chance.
_NOT_PER_LAYER = r"token|architectures|multipliers|time_step|(kernel|patch|image|group)_size$"


def tiny_config(raw: Config) -> Config:
    """Shrinks a config.json, keeping each kind of layer and the options that affect arithmetic.

    Special token ids that no longer fit move to the end of the vocabulary.
    """
    from transformers import AutoConfig, PreTrainedConfig

    # transformers writes infinity as {"__float__": "Infinity"}.
    raw = json.loads(
        json.dumps(raw), object_hook=lambda d: float(d["__float__"]) if "__float__" in d else d
    )
    # The round trip fills in defaults and turns legacy patterns into per-layer lists.
    # A subclass's to_dict may turn them back, so the base class's is used.
    full = PreTrainedConfig.to_dict(AutoConfig.for_model(**raw))
    return _shrink(json.loads(json.dumps(full)), {}, tower=False)


def _find(config: Config, pattern: str) -> list[str]:
    return [k for k, v in config.items() if type(v) is int and v > 0 and re.fullmatch(pattern, k)]


def _first(config: Config, pattern: str) -> int:
    return next((config[key] for key in _find(config, pattern)), 0)


def _shrink(old: Config, tokens: dict[int, int], tower: bool) -> Config:
    def shrink(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _shrink(value, tokens, tower or bool(re.search("vis|audio|vq|image", key)))
        if isinstance(value, list):
            return [shrink(key, item) for item in value]
        if type(value) is not int:
            return value
        if re.search(r"token_(ids?|index)$|suppress_tokens$", key) and value >= VOCAB:
            return tokens.setdefault(value, VOCAB - 1 - len(tokens))
        return min(value, next((n for p, n in _LIMITS.items() if re.fullmatch(p, key)), value))

    new = {key: shrink(key, value) for key, value in old.items()}
    new.pop("use_mtp", None)  # generate would look for draft weights in a checkpoint.
    _shrink_heads(old, new)
    _shrink_depth(old, new, tower)
    # Scaled RoPE depends on the context length, and has no table that grows with it.
    if "original_max_position_embeddings" not in json.dumps(old):
        new.update(dict.fromkeys(_find(old, _CONTEXT), CONTEXT))
    return new


def _shrink_heads(old: Config, new: Config) -> None:
    hidden, heads = _first(old, _HIDDEN), _first(old, _HEADS)
    new.update(dict.fromkeys(_find(old, _HIDDEN), HIDDEN))
    new.update(dict.fromkeys(_find(old, _HEADS), HEADS))
    new.update(dict.fromkeys(_find(old, "indexer_n_heads"), INDEXER_HEADS))
    for key in _find(old, r"(?!index)\w*(key_value|kv|kv_n)_heads|num_query_groups"):
        new[key] = HEADS if old[key] == heads else min(old[key], 2)
    for key in _find(old, r"head_dim|d_head|dim_head|d_kv|kv_channels"):
        new[key] = HIDDEN // HEADS * (1 if old[key] * heads == hidden else 2)
    for key in _find(old, "attention_hidden_size"):
        new[key] = HIDDEN * old[key] // hidden
    if _find(old, "mamba_d_head"):
        width = new.get("mamba_d_ssm") or HIDDEN * new.get("mamba_expand", 2)
        new["mamba_d_head"] = width // _first(new, "mamba_(n|num)_heads")
    if counts := old.get("num_attention_heads_per_layer"):
        new["num_attention_heads_per_layer"] = [HEADS if n == heads else 2 * HEADS for n in counts]
    if _find(old, "qk_rope_head_dim") and "qk_nope_head_dim" in old:
        if old["qk_nope_head_dim"] == old["qk_rope_head_dim"]:
            new["qk_nope_head_dim"] = new["qk_rope_head_dim"]
        for key in _find(old, "head_dim|qk_head_dim"):
            nope = new["qk_nope_head_dim"] if old[key] > old["qk_rope_head_dim"] else 0
            new[key] = new["qk_rope_head_dim"] + nope
    for index, layer in (old.get("per_layer_config") or {}).items():
        for key in _find(layer, "head_dim|num_key_value_heads"):
            if old.get(key) and "qk_nope_head_dim" not in layer:
                ratio = min(max(layer[key] / old[key], 0.5), 2)
                new["per_layer_config"][index][key] = max(1, int(new[key] * ratio))
    # These RoPE lists have one entry, or one count, for each rotated pair.
    rope = new.get("rope_parameters") or {}
    for params in (rope, *(v for v in rope.values() if isinstance(v, dict))):
        head_dim = new.get("head_dim") or HIDDEN // HEADS
        pairs = int(head_dim * (params.get("partial_rotary_factor") or 1)) // 2
        for key in ("short_factor", "long_factor"):
            if factors := params.get(key):
                params[key] = [factors[i * len(factors) // pairs] for i in range(pairs)]
        if sections := params.get("mrope_section"):
            scaled = [size * pairs // sum(sections) for size in sections]
            scaled[sections.index(min(sections))] += pairs - sum(scaled)
            params["mrope_section"] = scaled


def _shrink_depth(old: Config, new: Config, tower: bool) -> None:
    depth = _first(old, _DEPTH) or len(old.get("layers_block_type") or ())
    if not depth:
        return
    lists = {k: v for k, v in old.items() if isinstance(v, list) and not k.startswith("mtp_")}
    ids = {
        key: [i - bool(re.fullmatch(_ONE_BASED, key)) for i in value]
        for key, value in lists.items()
        if re.fullmatch(_LAYER_IDS, key) and all(type(i) is int for i in value)
        if len(set(value)) == len(value) and "source" not in key
    }
    per_layer = [k for k, v in lists.items() if len(v) == depth and k not in ids]
    per_layer = [k for k in per_layer if not re.search(_NOT_PER_LAYER, k)]
    sources = [key for key in per_layer if "source" in key]
    overrides = {int(i): v for i, v in (new.get("per_layer_config") or {}).items()}
    leading, trailing = _find(old, _LEADING), _find(old, _TRAILING)

    def kind(i: int) -> str:
        # A list with many distinct values holds a per-layer number, not a kind of layer.
        values = [old[k][i] for k in per_layer if len(set(map(str, old[k]))) <= 4]
        values += [old[k][i] == i for k in sources] + [i in value for value in ids.values()]
        values += [i < old[k] for k in leading] + [i >= depth - old[k] for k in trailing]
        return str([values, overrides.get(i)])

    kinds = [kind(i) for i in range(depth)]
    chosen = {0, depth - 1, *map(kinds.index, kinds)}
    for i in range(depth):
        # A second layer of a kind shows state that is wrongly shared between layers.
        if len(chosen) < 6 and sum(kinds[j] == kinds[i] for j in chosen) < 2:
            chosen.add(i)
    chosen |= {old[key][i] for key in sources for i in chosen}
    spare = [i for i in range(depth) if i not in chosen]
    keep = sorted([*chosen, *spare[: max(0, 4 - len(chosen))]])
    if tower:
        keep = [min((i for value in ids.values() for i in value if 0 <= i < depth), default=0)]

    new.update({key: min(old[key], len(keep)) for key in _find(old, _DEPTH)})
    new.update({key: [new[key][i] for i in keep] for key in per_layer})
    new.update({key: [keep.index(old[key][i]) for i in keep] for key in sources})
    new.update({key: sum(i < old[key] for i in keep) for key in leading})
    new.update({key: sum(i >= depth - old[key] for i in keep) for key in trailing})
    for key, value in ids.items():
        base = bool(re.fullmatch(_ONE_BASED, key))
        new[key] = [j + base for j, i in enumerate(keep) if i in value]
    if overrides:
        new["per_layer_config"] = {
            str(j): overrides[i] for j, i in enumerate(keep) if i in overrides
        }
    # The config derives these again from the other layer counts.
    new.update(dict.fromkeys(_find(old, "n_recurrent_layers|num_layers_per_stack")))
    for key in _find(old, r"n_layers_per_\w+_block"):
        new[key] = math.gcd(2, *(new[k] for k in leading))
    for key in _find(old, r"\w+_layer_period"):
        offset = key.replace("period", "offset")
        new[key] = min(old[key], len(keep))
        new[offset] = old[offset] * new[key] // old[key]


@torch.no_grad()
def randomize(model: nn.Module, seed: int = 0) -> None:
    """Gives a freshly built float32 model weights under which mistakes change the logits.

    Runs the model on text to bring the logits' standard deviation near 1.
    """
    generator = torch.Generator().manual_seed(seed)
    # Some norms multiply by 1 + weight, and start from zero.
    offsets = {id(p): float(not p.any()) for p in model.parameters()}
    saved = model.state_dict(keep_vars=True)
    for name, tensor in {id(t): (name, t) for name, t in saved.items()}.values():
        owner = model.get_submodule(name.rpartition(".")[0])
        _fill(name, tensor, owner, generator)

    def rescale(weight: torch.Tensor, factor: float) -> None:
        offset = offsets[id(weight)] if weight.ndim == 1 else 0
        weight.add_(offset).mul_(factor).sub_(offset)

    # Attention scores near 1 depend on position without amplifying rounding errors.
    for module in model.modules():
        scaling, head_dim = getattr(module, "scaling", None), getattr(module, "head_dim", None)
        query = getattr(module, "q_norm", None) or getattr(module, "q_proj", None)
        weight = getattr(query, "weight", None)
        if isinstance(scaling, float) and head_dim and weight is not None:
            rescale(weight, 1.2 / (scaling * head_dim**0.5))

    # Set the logits' scale through the last norm, since the head may be tied to the embedding.
    norms: list[nn.Module] = []
    hooks = [
        module.register_forward_hook(lambda module, *_: norms.append(module))
        for module in model.modules()
        if "Norm" in type(module).__name__ and getattr(module, "weight", None) is not None
    ]
    training = model.training
    try:
        tokens = torch.randint(8, 64, (1, 24), generator=generator)
        for _ in range(2):  # Soft caps and biases make one step inexact.
            std = float(model.eval()(input_ids=tokens, use_cache=False).logits.std())
            if 1e-6 < std < 1e6:
                last = norms[-1] if norms else cast(Any, model).get_output_embeddings()
                rescale(last.get_parameter("weight"), 1 / std)
    finally:
        model.train(training)
        for hook in hooks:
            hook.remove()


def _fill(name: str, tensor: torch.Tensor, owner: nn.Module, generator: torch.Generator) -> None:
    if not tensor.numel():
        return
    start = tensor.flatten()[0].item()
    constant = bool((tensor == start).all())
    if not tensor.is_floating_point():
        # Hash routing: each token needs distinct experts. Other tables are built valid.
        if constant and tensor.ndim == 2 and (experts := getattr(owner, "num_experts", 0)):
            order = torch.rand(len(tensor), experts, generator=generator).argsort()
            tensor.copy_(order[:, : tensor.shape[1]])
        return
    if not (constant or tensor.requires_grad):
        return  # A computed table, such as sinusoidal positions.
    noise = torch.randn(tensor.shape, generator=generator)
    if name.endswith(("dt_bias", "dt_proj.bias")):
        tensor.copy_(0.5 * noise - 3)  # Slow decay, so that recurrent state matters.
    elif name.endswith("A_log"):
        tensor.copy_(0.3 * noise)
    elif constant and start:
        tensor.mul_(1 + 0.3 * noise.tanh())
    elif tensor.ndim < 2 or name.endswith("bias"):
        tensor.copy_(noise * (1 if "sink" in name else 0.1))
    else:
        fan_in = tensor[0].numel() if "conv" in name.lower() else tensor.shape[-1]
        tensor.copy_(noise * fan_in**-0.5)
