"""A tiny random model of each transformers model type."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from raysharded.models.transformers.tiny import randomize, tiny_config


def mrope(*sections, **extra):
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **extra}


EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
GEMMA4 = {"num_kv_shared_layers": 12, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0}
GLM4V = {"text_config": {"rope_parameters": mrope(8, 12, 12, partial_rotary_factor=0.5)}}
QWEN2_VL = {"text_config": {"rope_parameters": mrope(16, 24, 24)}}
QWEN4_EXP = {
    "ple_layer_ids": [2],
    "eos_token_id": 2,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
COMPASS = {"rope_parameters": {"full_attention": mrope(24, 24, 16)}}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}

# Full-size settings for types whose default config is unusable or lacks their defining features.
SETTINGS = {
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "bloom": {"n_layer": 4},
    "chameleon": {"vocabulary_map": {"<image>": 319}},
    "cohere_compass": {"text_config": COMPASS},
    "cohere_compass_text": COMPASS,
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 8},
        "ffn_config": {"moe_top_k": 2},
    },
    "deepseek_ocr2": {
        "text_config": {
            **EXPERTS,
            "num_hidden_layers": 4,
            "mlp_layer_types": ["dense"] + ["sparse"] * 3,
        }
    },
    "deepseek_v2": {**EXPERTS, "first_k_dense_replace": 1},
    "deepseek_v3": {"rope_parameters": YARN, "max_position_embeddings": 163840},
    "deepseek_v4": {"num_hidden_layers": 6, "compress_ratios": [0, 0, 4, 128, 4, 128]},
    "dots1": {**EXPERTS, "first_k_dense_replace": 1},
    "emu3": {"vocabulary_map": {"<image>": 319, "<|extra_200|>": 318}},
    "ernie4_5_vl_moe": {"text_config": {"rope_parameters": mrope(22, 22, 20)}},
    "gemma4": {
        "text_config": {
            **GEMMA4,
            "num_kv_shared_layers": 0,  # gemma4_text has them.
            "num_experts": 8,
            "top_k_experts": 2,
            "moe_intermediate_size": 704,
            "enable_moe_block": True,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        }
    },
    "gemma4_text": GEMMA4,
    "glm46v": GLM4V,
    "glm4v": GLM4V,
    "glm4v_moe": GLM4V,
    "glm5_next": {
        "text_config": {
            "num_hidden_layers": 5,
            # A layer can share only the indexer of the layer just before it.
            "layer_types": [
                "linear_attention",
                "indexed_attention",
                "indexed_attention",
                "linear_attention",
                "indexed_attention",
            ],
            "index_topk_pattern": "FFSFF",
        }
    },
    "glm_ocr": QWEN2_VL,
    "glmga": GLM4V,
    "granite": {
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.0078125,
        "logits_scaling": 8.0,
    },
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "granitemoehybrid": {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
    },
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 8, "moe_topk": 2},
    "hunyuan_vl": {"text_config": {"head_dim": 128, "rope_parameters": mrope(16, 16, 16, 16)}},
    "lfm2": {"full_attn_idxs": [2, 5]},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "paddleocr_vl": QWEN2_VL,
    "phi3": {
        "max_position_embeddings": 131072,
        "sliding_window": 2047,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.75,
            "short_factor": [1 + i / 10 for i in range(36)],
            "long_factor": [1.0 + i for i in range(36)],
        },
    },
    "qwen2_5_omni_thinker": {**QWEN2_VL, "vision_start_token_id": 151652},
    "qwen2_5_vl": QWEN2_VL,
    "qwen2_vl": QWEN2_VL,
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 151652},
    "qwen4_exp": {"text_config": QWEN4_EXP},
    "qwen4_exp_text": QWEN4_EXP,
    "starcoder2": {"sliding_window": 4096},
    "step3p7": {"text_config": {"sliding_window": 512}},
    "xlstm": {"qk_dim_factor": 1.0},
}


def model_types():
    return sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})


def tiny_model(model_type):
    """Returns a float32 model in eval mode with eager attention."""
    raw = {"model_type": model_type, **SETTINGS.get(model_type, {})}
    settings = json.dumps(tiny_config(raw))
    multimodal = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM

    def build():
        config = AutoConfig.for_model(**json.loads(settings))
        return auto.from_config(config, dtype=torch.float32, attn_implementation="eager")

    # A width that tiny_config does not know could exhaust memory.
    with torch.device("meta"):
        parameters = build().num_parameters()
    if parameters > 50_000_000:
        raise ValueError(f"{model_type} still has {parameters:,} parameters")
    model = build().eval()
    randomize(model)
    return model


def save_tiny(model_type, folder):
    model = tiny_model(model_type).requires_grad_(False)
    model.save_pretrained(folder)
    return model
