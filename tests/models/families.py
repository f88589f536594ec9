"""Each family, with the options that change its arithmetic."""

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 2}
FAMILIES = {
    "mistral": {"model_type": "mistral", "sliding_window": 9, "head_dim": 24},
    "mistral, no window": {"model_type": "mistral", "sliding_window": None},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True} | WINDOW,
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "attention_bias": True} | WINDOW,
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 30},
    "qwen3_moe": {"model_type": "qwen3_moe", "norm_topk_prob": True} | EXPERTS,
    "qwen3_moe, some dense": {
        "model_type": "qwen3_moe",
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
    }
    | EXPERTS,
    "falcon 7b": {"model_type": "falcon"},
    "falcon 40b": {
        "model_type": "falcon",
        "new_decoder_architecture": True,
        "num_kv_heads": 2,
        "bias": True,
    },
    "falcon 11b": {
        "model_type": "falcon",
        "new_decoder_architecture": True,
        "num_kv_heads": 2,
        "num_ln_in_parallel_attn": 1,
        "ffn_hidden_size": 96,
        "tie_word_embeddings": False,
    },
    "falcon, sequential": {"model_type": "falcon", "multi_query": False, "parallel_attn": False},
}
