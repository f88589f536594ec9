"""A tiny model of each family, and what it takes to compare its GGUF file with transformers."""

import copy
from itertools import cycle

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
VOCAB_SIZE = 320
IMAGE_TOKENS = {"<|image_pad|>": 316, "<|image>": 317, "<|image|>": 318, "<image|>": 319}
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
}
GQA = SIZES | {"num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 96}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
LLAMA3 = YARN | {
    "rope_type": "llama3",
    "original_max_position_embeddings": 32,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRID = GQA | {
    "layer_types": [LINEAR, FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    },
}
HYBRID_MOE = HYBRID | ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 64}
DEEPSEEK_MOE = ROUTED | {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
}
LATENT = (SIZES | DEEPSEEK_MOE) | {
    "intermediate_size": 96,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
GEMMA = GQA | {
    "model_type": "gemma4_text",
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 20,
    "final_logit_softcapping": 4.0,
}
FAMILIES = {
    "llama": GQA | {"model_type": "llama", "rope_parameters": LLAMA3, "tie_word_embeddings": True},
    "llama with biases": GQA
    | {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0},
    },
    "mistral": GQA | {"model_type": "mistral", "sliding_window": None},
    "mixtral": GQA | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": GQA | {"model_type": "qwen2", "rope_parameters": YARN | {"beta_fast": 8.0}},
    "qwen3": GQA | {"model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3_moe": (GQA | ROUTED)
    | {"model_type": "qwen3_moe", "num_experts": 4, "norm_topk_prob": True},
    # A value head is narrower than any block here, and as wide as some in the mixture.
    "qwen3_5": HYBRID
    | {"model_type": "qwen3_5_text", "linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "qwen3_5_moe": HYBRID_MOE | {"model_type": "qwen3_5_moe_text"},
    "qwen4_exp": HYBRID_MOE
    | {
        "model_type": "qwen4_exp_text",
        "output_gate_type": "sigmoid",
        "hc_count": 3,
        "hc_lowrank": 32,
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 12,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [1],
        "ple_embed_dim": 128,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 50,
        "split_ngram_parts": 4,
        "eos_token_id": 9,
    },
    "falcon 7B": SIZES | {"model_type": "falcon", "num_kv_heads": 1},
    "falcon 40B": SIZES
    | {"model_type": "falcon", "new_decoder_architecture": True, "num_kv_heads": 2},
    "gpt_oss": GQA
    | {
        "model_type": "gpt_oss",
        "intermediate_size": 64,
        "sliding_window": 12,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": YARN | {"truncate": False},
    },
    "gemma4 small": GEMMA
    | {
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCAB_SIZE,
    },
    "gemma4 mixture": GEMMA
    | {
        "layer_types": [SLIDING, FULL],
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "glm4_moe": (GQA | DEEPSEEK_MOE)
    | {"model_type": "glm4_moe", "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": LATENT
    | {"model_type": "glm4_moe_lite", "mlp_layer_types": ["dense", "sparse"], "rms_norm_eps": 1e-5},
    "deepseek_v3": LATENT
    | {
        "model_type": "deepseek_v3",
        "scoring_func": "sigmoid",
        "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
    },
    "minimax_m2": GQA
    | {
        "model_type": "minimax_m2",
        "rotary_dim": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "bos_token_id": None,
        "eos_token_id": None,
    },
}
# Those that the `gguf` package can make.
TYPES = (Type.Q4_0, Type.Q8_0, Type.Q5_1, Type.F16, Type.MXFP4, Type.Q4_1, Type.BF16, Type.Q5_0)


def add_vocabulary(writer):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
    words = [f"word{index}" for index in range(len(tokens), VOCAB_SIZE - len(IMAGE_TOKENS))]
    kinds += [gguf.TokenType.NORMAL] * len(words) + [gguf.TokenType.CONTROL] * len(IMAGE_TOKENS)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*tokens, *words, *IMAGE_TOKENS])
    writer.add_token_scores([0.0] * VOCAB_SIZE)
    writer.add_token_types(kinds)


def write(path, metadata, tensors, types=None):
    """`tensors` are float32 arrays. Those that `types` names are packed."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if isinstance(value, list) and value and type(value[0]) is int:
            writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.INT64)
        elif key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    if "tokenizer.ggml.model" not in metadata and metadata["general.architecture"] != "clip":
        add_vocabulary(writer)
    for name, values in tensors.items():
        kind = (types or {}).get(name, Type.F32)
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(path):
    """The metadata, and the tensors as the `gguf` package dequantizes them."""
    reader = gguf.GGUFReader(path)
    fields = (field for field in reader.fields.values() if not field.name.startswith("GGUF."))
    tensors = {
        each.name: gguf.dequantize(each.data, each.tensor_type).reshape(each.shape[::-1])
        for each in reader.tensors
    }
    return {field.name: field.contents() for field in fields}, tensors


def mixed_types(tensors):
    """Another type for each matrix in turn."""
    names = [
        name
        for name, values in tensors.items()
        if values.ndim > 1 and values.shape[-1] % 32 == 0 and name.endswith(".weight")
    ]
    return dict(zip(names, cycle(TYPES), strict=False))


def _matrices(model):
    return [parameter for parameter in model.parameters() if parameter.ndim > 1]


def numbered(model):
    """A copy whose matrices count from 1 up. A converter only moves their values, so its output
    for this copy shows where each one went."""
    model, start = copy.deepcopy(model), 1
    for matrix in _matrices(model):
        matrix.copy_(torch.arange(start, start := start + matrix.numel()).view_as(matrix))
    assert start <= 2**24
    return model


def with_values_of(path, numbers, model):
    """A copy of transformers' model with the file's values. `numbers` are the converted tensors
    of the `numbered` model."""
    model = copy.deepcopy(model)
    matrices = _matrices(model)
    flat = torch.cat([matrix.flatten() for matrix in matrices])
    for name, values in read(path)[1].items():
        if values.ndim > 1 and name in numbers:
            places = torch.tensor(numbers[name]).long().flatten() - 1
            flat[places] = torch.tensor(values).flatten()
    for matrix, values in zip(matrices, flat.split([x.numel() for x in matrices]), strict=True):
        matrix.copy_(values.view_as(matrix))
    return model
