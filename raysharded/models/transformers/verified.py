"""The model types that `python -m tests.models.sweep` has passed."""

from __future__ import annotations

import transformers

RELEASE = "5.27"
_TYPES = """
afmoe apertus apertus1p5_text arcee aria aria_text axk1 axk2 aya_vision bailing_hybrid bamba beam
biogpt bitnet bloom codegen cohere cohere2 cohere2_moe cohere2_vision cohere_compass
cohere_compass_text cosmos3_edge cosmos3_omni ctrl cwm dbrx deepseek_ocr2 deepseek_v2 deepseek_v3
deepseek_v32 deepseek_v4 deepseek_vl deepseek_vl_hybrid diffllama doge dots1 dots3_note
dots3_note_text emu3 ernie4_5 ernie4_5_moe exaone exaone4 exaone4_5 exaone_moe falcon falcon_h1
falcon_mamba flex_olmo flint fuyu gemma gemma2 gemma3 gemma3_text gemma3n_text gemma4 gemma4_text
gemma4_unified gemma4_unified_text git glm glm4 glm46v glm4_moe glm4_moe_lite glm4v glm4v_moe
glm5_next glm_moe_dsa glm_ocr glmga got_ocr2 gpt-sw3 gpt2 gpt_bigcode gpt_neo gpt_neox
gpt_neox_japanese gpt_oss gptj granite granite4_vision granite_docling granite_swa granitemoe
granitemoe_swa granitemoehybrid granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl
hy_v3 hy_v4 hy_v4_vl hyperclovax hyperclovax_vision_v2 idefics2 idefics3 inkling_text internlm3
internvl iquestcoder jais2 jamba janus jetmoe kimi_k25 kimi_linear kolibri1 kolibri1_1 laguna
lara_mini lfm2 lfm2_moe lfm2_vl lfm3 lfm3_vl lighton_ocr llama llama4 llama4_text llava llava_next
llava_next_video llava_onevision llava_onevision1_5 longcat_flash mamba mamba2 mellum mimo_v2_flash
minicpm3 minicpm5_moe minicpm_ocr minicpmv4_6 minicpmv4_7 minimax_m2 minimax_m3_vl
minimax_m3_vl_text ministral ministral3 mistral mistral3 mistral4 mistral_large4 mixtral mllama
modernbert-decoder molmo2 molmo3 moshi mpt muse_glimmer muse_spark nanochat nemotron nemotron_h
nemotron_h_omni olmo olmo2 olmo3 olmo_hybrid olmoe opt ovis2 ovis2_5 paddleocr_vl paligemma
param2moe persimmon phi phi3 phi4_multimodal phimoe pp_chart2table qianfan_ocr qwen2
qwen2_5_omni_thinker qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text
qwen3_5_text qwen3_moe qwen3_next qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe qwen4 qwen4_exp
qwen4_exp_text qwen4_moe qwen4_moe_text qwen4_text sarvam_mla sarvam_moe seed_oss smollm3 smolvlm
solar_open stablelm starcoder2 step3p7 vaultgemma video_llama_3 video_llava vipllava xglm youtu
zamba zamba2 zaya
"""
TYPES = frozenset(_TYPES.split())


def is_verified(model_type: str) -> bool:
    """Another release of transformers may have changed any model."""
    return model_type in TYPES and transformers.__version__.startswith(f"{RELEASE}.")
