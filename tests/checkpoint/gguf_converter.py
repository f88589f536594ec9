"""A small stand-in for llama.cpp's converter, for where that is absent. Names come from the `gguf`
package."""

import re
from types import SimpleNamespace

import gguf
import torch

from tests.checkpoint.gguf_models import LINEAR, SLIDING

ARCHITECTURES = {
    **{"llama": "llama", "mixtral": "llama", "falcon": "falcon", "gpt_oss": "gpt-oss"},
    **{"qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe", "gemma4_text": "gemma4"},
    **{"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe", "deepseek_v3": "deepseek2"},
    **{"glm4_moe": "glm4moe", "minimax_m2": "minimax-m2", "qwen4_exp_text": "qwen4exp"},
}
# The first of these settings that a config has.
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size ffn_hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads num_kv_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.key_length_mla": "qk_head_dim",
    "attention.value_length_mla": "v_head_dim",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
    "attention.compress_ratios": "indexer_compress_ratio",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "qk_rope_head_dim",
}
RENAMED = {
    r"e_score_correction_bias$": "gate.e_score_correction.bias",
    r"gate\.gate\.": "gate.",
    r"dt_bias$": "dt_proj.bias",
    r"(sinks|layer_scalar)$": r"\1.weight",
}
# The `gguf` package does not have them yet.
QWEN4_NAMES = {
    r"(hc|input_mix_weight|block)_(norm|down|up|inject)(_weight)?": r"\2",
    r"model\.hyper_connection_mixer\.": "output_hc_",
    r"model\.layers\.(\d+)\.attn_hyper_connection\.": r"blk.\1.hc_attn_",
    r"model\.layers\.(\d+)\.mlp_hyper_connection\.": r"blk.\1.hc_ffn_",
    r"model\.layers\.(\d+)\.self_attn\.indexer\.(.)_layernorm": r"blk.\1.indexer.\2_norm",
    r".*\.ngram_embedding": "per_layer_token_embd",
    r"model\.layers\.(\d+)\.ple\.(\w+?)(_proj)?\.weight": r"blk.\1.ple_\2.weight",
}
VISION_KEYS = {
    "block_count": "depth num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_heads num_attention_heads",
    "patch_size": "patch_size",
    "spatial_merge_size": "spatial_merge_size",
}
VISION_RENAMED = {
    r"^model\.visual": "visual",
    r"visual\.merger\.linear_fc1": "mm.0",
    r"visual\.merger\.linear_fc2": "mm.2",
    r"visual\.merger\.norm": "v.post_ln",
    r"model\.vision_tower\.encoder": "vision_model.model",
    r"\.linear\.weight": ".weight",
    r"_table$": "_table.weight",
}


def convert(model):
    """The metadata and the float32 tensors."""
    config = model.config.to_dict()
    architecture = ARCHITECTURES[config["model_type"]]
    metadata = {f"{architecture}.{key}": x for key, x in _metadata(config, architecture).items()}
    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    kind = kinds[architecture.replace("qwen4exp", "qwen35moe")]
    names, tensors = gguf.get_tensor_name_map(kind, config["num_hidden_layers"]), {}
    for name, values in model.state_dict().items():
        if name == "lm_head.weight" and config["tie_word_embeddings"]:
            continue
        for pattern, other in RENAMED.items():
            name = re.sub(pattern, other, name)
        for pattern, other in QWEN4_NAMES.items() if architecture == "qwen4exp" else ():
            name = re.sub(pattern, other, name)
        if not values.is_floating_point():
            key = name.rpartition(".")[2].replace("ngram_heads", "head")
            metadata[f"{architecture}.ple.{key}"] = values.tolist()
            continue
        block = re.sub(r"\D*(\d+).*", r"blk.\1.", name)
        for own, each in _changed(name, values, config, architecture).items():
            usual = names.get_name(name, (".weight", ".bias")) or name
            tensors[usual if own is None else block + own] = each.numpy()
    if (divisors := _divisors(model, config)) is not None:
        tensors["rope_freqs.weight"] = divisors.numpy()
    return {"general.architecture": architecture} | metadata, tensors


def convert_multimodal(model, processor):
    """The metadata and the tensors of the language model, and those of its projector."""
    state, text, vision = model.state_dict(), model.config.text_config, model.config.vision_config
    own = {k.replace("language_model.", ""): x for k, x in state.items() if "vis" not in k}
    decoder = SimpleNamespace(config=text, model=model.model.language_model, state_dict=own.copy)
    stated = ((key, name) for key, names in VISION_KEYS.items() for name in names.split())
    keys = {key: getattr(vision, name) for key, name in stated if hasattr(vision, name)}
    keys |= {name: list(getattr(processor, name)) for name in ("image_mean", "image_std")}
    metadata = {"general.architecture": "clip", "clip.vision.projection_dim": text.hidden_size}
    metadata |= {f"clip.vision.{key}": value for key, value in keys.items()}
    if model.config.model_type == "gemma4":
        metadata["clip.vision.projector_type"] = "gemma4v"
    else:
        metadata["clip.projector_type"] = "qwen3vl_merger"
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, keys["block_count"]), {}
    for name, values in ((k, x) for k, x in state.items() if "vis" in k):
        for pattern, other in VISION_RENAMED.items():
            name = re.sub(pattern, other, name)
        name = names.get_name(name, ("." + name.rpartition(".")[2],)) or name
        if values.ndim == 5:
            values, tensors[f"{name}.1"] = values.unbind(2)
        elif name == "v.patch_embd.weight":
            values = values.unflatten(1, (vision.patch_size, -1, 3)).permute(0, 3, 1, 2)
        tensors[name] = torch.atleast_1d(values)
    return convert(decoder), (metadata, {name: x.numpy() for name, x in tensors.items()})


def _metadata(config, architecture):
    rotary, kinds = config["rope_parameters"], config.get("layer_types") or []
    known = config | rotary.get("full_attention", rotary)
    stated = ((key, name) for key, names in KEYS.items() for name in names.split()[::-1])
    metadata = {key: known[name] for key, name in stated if known.get(name) is not None}
    if "partial_rotary_factor" in rotary:
        metadata["rope.dimension_count"] = int(config["head_dim"] * rotary["partial_rotary_factor"])
    if "mrope_section" in rotary:
        metadata["rope.dimension_sections"] = [*rotary["mrope_section"], 0]
    if rotary.get("rope_type") in ("linear", "yarn"):
        scaling = {"type": rotary["rope_type"], "factor": rotary["factor"]}
        scaling["original_context_length"] = rotary.get("original_max_position_embeddings", 1)
        scaling["yarn_beta_fast"] = rotary.get("beta_fast", 32.0)
        scaling["yarn_log_multiplier"] = 0.1 * rotary.get("mscale_all_dim", 0)
        metadata |= {f"rope.scaling.{key}": value for key, value in scaling.items()}
    if LINEAR in kinds:
        metadata["attention.recurrent_layers"] = [kind == LINEAR for kind in kinds]
        metadata["ssm.inner_size"] = metadata["ssm.time_step_rank"] * known["linear_value_head_dim"]
    if architecture == "qwen4exp":
        metadata["ple.layers"] = [layer - 1 for layer in config["ple_layer_ids"]]
        metadata["ple.eos_token_id"] = config["eos_token_id"]
        hashes = (config["ngram_size"] - 1) * config["heads_per_ngram"]
        metadata["embedding_length_per_layer_input"] = config["ple_embed_dim"] // hashes
    if architecture == "gemma4":
        layers = [config["per_layer_config"].get(str(index), {}) for index in range(len(kinds))]
        layers, width = [config | own for own in layers], config["intermediate_size"]
        shared = config["num_kv_shared_layers"]
        metadata |= {
            "attention.sliding_window_pattern": [kind == SLIDING for kind in kinds],
            "attention.head_count_kv": [layer["num_key_value_heads"] for layer in layers],
            "attention.key_length": layers[-1]["head_dim"],
            "attention.key_length_swa": config["head_dim"],
            "rope.freq_base_swa": rotary[SLIDING]["rope_theta"],
            "feed_forward_length": [width] * (len(kinds) - shared) + [2 * width] * shared,
        }
    return metadata


def _divisors(model, config):
    rotary = config["rope_parameters"]
    if "full_attention" in rotary:
        return torch.where(model.model.rotary_emb.full_attention_inv_freq > 0, 1.0, 1e30)
    if rotary["rope_type"] != "llama3":
        return None
    scaled = model.model.rotary_emb.inv_freq
    return rotary["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled


def _changed(name, values, config, architecture):
    """By the name within a layer, or None for the usual one."""
    if ".experts." in name:
        return _experts(name, values, transposed=architecture == "gpt-oss")
    if "router." in name and "scale" in name:
        return {f"ffn_{'down_exps' if 'expert' in name else 'gate_inp'}.scale": values}
    if "correction" in name:
        return {"exp_probs_b.bias": values}
    if "kv_b_proj" in name:
        by_head = values.unflatten(0, (config["num_attention_heads"], -1))
        keys, values = by_head.tensor_split([config["qk_nope_head_dim"]], 1)
        return {"attn_k_b.weight": keys.mT, "attn_v_b.weight": values}
    if "index_qk_proj" in name:
        queries, keys = values.tensor_split([-config["indexer_head_dim"]])
        return {"indexer.q_proj.weight": queries, "indexer.k_proj.weight": keys}
    if "query_key_value" in name:
        size = config["hidden_size"] // config["num_attention_heads"]
        groups = values.unflatten(0, (config["num_kv_heads"], -1, size))
        values = torch.cat([x.flatten(0, 2) for x in groups.tensor_split([-2, -1], 1)])
    elif architecture == "llama" and re.search("[qk]_proj", name):
        halves = values.unflatten(0, (-1, 2, config["head_dim"] // 2))
        values = halves.transpose(1, 2).flatten(0, 2)
    elif architecture.startswith(("qwen35", "qwen4")):
        values = _qwen35(name, values, config)
    return {None: values}


def _experts(name, values, transposed):
    suffix = "bias" if name.endswith("_bias") else "weight"
    values = values.mT if transposed and suffix == "weight" else values
    if "down_proj" in name:
        return {f"ffn_down_exps.{suffix}": values}
    gate, up = (values[:, ::2], values[:, 1::2]) if transposed else values.chunk(2, 1)
    return {f"ffn_gate_exps.{suffix}": gate, f"ffn_up_exps.{suffix}": up}


def _qwen35(name, values, config):
    values, key_heads = values.squeeze(), config["linear_num_key_heads"]
    if "norm" in name:
        return values if "linear_attn" in name else values + 1
    if "linear_attn" not in name:
        return values
    values = -values.exp() if "A_log" in name else values
    has_keys = "qkv" in name or "conv1d" in name
    skipped = 2 * key_heads * config["linear_key_head_dim"] * has_keys
    dim = int("out_proj" in name)
    keys, rest = values.transpose(0, dim).tensor_split([skipped])
    heads = rest.unflatten(0, (key_heads, config["linear_num_value_heads"] // key_heads, -1))
    return torch.cat((keys, heads.transpose(0, 1).flatten(0, 2))).transpose(0, dim)
