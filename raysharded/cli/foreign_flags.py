"""What to tell a user who passes a flag of vLLM's or llama.cpp's. None of them is an alias."""

from __future__ import annotations

import re

_MEMORY = "Use --gpu-memory with one size in GiB per GPU; the default is all free memory"
_NO_TLS = "The server has no TLS; put a reverse proxy in front of it"
_OFFLOAD = (
    "Leave it out: a mixture's experts that do not fit are offloaded to host memory automatically. "
    "--cpu-memory SIZE limits that memory, and lets a dense model's last layers run on the CPU"
)
_ROPE = "Set rope_scaling or rope_theta with --hf-overrides"
_SPECULATE = "Speculation is on by default; --speculate N and --draft-model MODEL adjust it"
_TEMPLATE_KWARGS = "Send chat_template_kwargs in each chat request"
_THINKING = "Leave it out: reasoning is returned apart, in the format that the chat template uses"


def _per_request(flag: str, parameter: str) -> str:
    return f"Use {flag} with 'generate', or send {parameter} in each request to a server"


# Each key lists flags that get the same advice.
_VLLM = {
    "--max-model-len": "Use --max-context, such as --max-context 32k",
    "--tensor-parallel-size -tp": "Use --stages N, which splits by layers (pipeline parallelism)",
    "--pipeline-parallel-size -pp": "Use --stages",
    "--data-parallel-size -dp": "Use --replicas with 'serve'",
    "--enable-expert-parallel -ep": "There is no expert parallelism; --stages splits by layers",
    "--distributed-executor-backend": "Leave it out: stages always run on Ray",
    "--nnodes --node-rank --master-addr --master-port": "Use --address to join a Ray cluster",
    "--disable-custom-all-reduce": "Leave it out: pipeline stages need no all-reduce",
    "--device-ids": "Use --gpus, such as --gpus 0 2",
    "--gpu-memory-utilization": _MEMORY,
    "--kv-cache-memory-bytes --num-gpu-blocks-override": "Use --kv-memory, such as 4GiB",
    "--kv-cache-dtype": "Use --kv-dtype, which is auto or int8",
    "--block-size": "Leave it out: a KV block always holds 16 tokens",
    "--cpu-offload-gb": _OFFLOAD,
    "--swap-space": "Leave it out: a preempted request is recomputed, not swapped",
    "--quantization -q": (
        "Leave it out for a quantized checkpoint, whose format is detected; for a dense one, use "
        "--quantize"
    ),
    "--load-format": "Leave it out: the format is detected. For dummy, use --random-weights",
    "--max-num-seqs": "Use --max-batch",
    "--max-num-batched-tokens": "Use --step-tokens",
    "--max-num-queued-reqs": "Use --max-queue with 'serve'",
    "--enable-chunked-prefill --no-enable-chunked-prefill": (
        "Leave it out: chunked prefill is always on, and --step-tokens sets the chunk size"
    ),
    "--enable-prefix-caching": "Leave it out: prefix caching is on by default",
    "--no-enable-prefix-caching": "Use --no-prefix-cache",
    "--async-scheduling": "Leave it out: async scheduling is automatic",
    "--enforce-eager": "Use --no-cuda-graphs",
    "--compilation-config --cudagraph-capture-sizes --max-cudagraph-capture-size": (
        "Leave it out: CUDA graphs are captured automatically, unless --no-cuda-graphs is given"
    ),
    "--attention-backend": "Leave it out: kernels are chosen by device, unless --kernels is torch",
    "--speculative-config --spec-method --spec-model --spec-tokens": _SPECULATE,
    "--enable-lora": "Leave it out: LoRA is always on. Load an adapter with --adapter NAME=DIR",
    "--lora-modules": "Use --adapter NAME=DIR, once for each adapter",
    "--max-loras --max-cpu-loras": "Use --max-adapters",
    "--served-model-name": "Use --served-name with 'serve'",
    "--trust-remote-code": "Leave it out: code in a model's repository is never run",
    "--tokenizer-mode": "Leave it out: the tokenizer's type is detected",
    "--download-dir": "Set the environment variable HF_HOME",
    "--generation-config --override-generation-config": (
        "Leave it out: the model's generation_config.json gives the defaults, and each request may "
        "override them"
    ),
    "--max-logprobs": "Leave it out: a request may ask for up to 20 alternatives",
    "--enable-auto-tool-choice --tool-call-parser": (
        "Leave it out: tool calling is on, in the format that the chat template uses"
    ),
    "--reasoning-parser": _THINKING,
    "--default-chat-template-kwargs": _TEMPLATE_KWARGS,
    "--structured-outputs-config": "Leave it out: send response_format in a request",
    "--enable-prompt-tokens-details": "Leave it out: usage always reports cached tokens",
    "--limit-mm-per-prompt": "Leave it out: the limits on images are fixed",
    "--language-model-only": "Use --no-vision",
    "--uvicorn-log-level --enable-log-requests --disable-log-requests --disable-log-stats "
    "--disable-uvicorn-access-log": "Use --log-level with 'serve'",
    "--shutdown-timeout": "Use --drain-timeout with 'serve'",
    "--ssl-keyfile --ssl-certfile": _NO_TLS,
    "--allowed-origins": "Use --cors-origins with 'serve'",
}
_LLAMA_CPP = {
    "-m -hf -hfr --hf-repo -hff --hf-file -mu --model-url": (
        "Put a GGUF file, a model folder or a hub id such as owner/repo:Q4_K_M after the command, "
        "or in --model"
    ),
    "-c --ctx-size": "Use --max-context, which is per request, such as --max-context 32k",
    "-ngl --gpu-layers --n-gpu-layers": f"{_OFFLOAD}. --num-gpus 0 runs all layers on CPUs",
    "-ot --override-tensor -cmoe --cpu-moe -ncmoe --n-cpu-moe": _OFFLOAD,
    "-nkvo --no-kv-offload": (
        "Leave it out: a layer's KV cache stays on its device. --kv-dtype int8 makes it smaller"
    ),
    "-sm --split-mode": "Leave it out: the model is always split by layers, into --stages",
    "-ts --tensor-split": (
        "Use --layers with a number of layers per GPU, or --gpu-memory with a size in GiB per GPU"
    ),
    "-dev --device -mg --main-gpu": "Use --gpus, such as --gpus 0 2, or --num-gpus 0 for CPUs",
    "-fit --fit": "Leave it out: the context and the split are always fitted to the memory",
    "--rpc": "Use --address to join a Ray cluster",
    "-t --threads -tb --threads-batch": "Leave it out: CPU stages share all usable cores",
    "-b --batch-size -ub --ubatch-size": "Use --step-tokens",
    "-np --parallel": "Use --max-batch",
    "-cb --cont-batching": "Leave it out: continuous batching is always on",
    "-fa --flash-attn": "Leave it out: the attention kernel is chosen by device",
    "-ctk --cache-type-k -ctv --cache-type-v": "Use --kv-dtype, which is auto or int8",
    "--cache-prompt --cache-reuse": "Leave it out: prefix caching is on by default",
    "--no-cache-prompt": "Use --no-prefix-cache",
    "--mlock --mmap --no-mmap -lm --load-mode": "Leave it out: each stage loads its own weights",
    "--rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx": _ROPE,
    "-md --model-draft --draft --draft-max": _SPECULATE,
    "--lora --lora-scaled": "Use --adapter with a PEFT adapter's folder",
    "-a --alias": "Use --served-name with 'serve'",
    "--api-key-file": 'Set the environment variable RAYSHARDED_API_KEY="$(cat FILE)"',
    "--ssl-key-file --ssl-cert-file": _NO_TLS,
    "--metrics": "Leave it out: a server always has /metrics",
    "-v --verbose -lv --verbosity": "Use --log-level with 'serve'",
    "--offline": "Set the environment variable HF_HUB_OFFLINE=1",
    "--jinja": "Leave it out: the model's Jinja chat template is always used",
    "--chat-template-file": "Use --chat-template",
    "--chat-template-kwargs": _TEMPLATE_KWARGS,
    "--reasoning-format": _THINKING,
    "-mm -mmu --mmproj-url": "Use --mmproj with a file; one beside the model is found by itself",
    "--no-mmproj": "Use --no-vision",
    "--embedding --embeddings --rerank --reranking": "Only text generation is supported",
    "-p": "Use --prompt with 'generate', or --chat to apply the chat template",
    "-f --file": "Use --prompt \"$(cat FILE)\" with 'generate', or --text with 'perplexity'",
    "-cnv --conversation": "Use --interactive with 'generate'",
    "-no-cnv --no-conversation": "Use --prompt with 'generate', which continues raw text",
    "-st --single-turn": "Use --chat with 'generate', which answers one message",
    "-sys --system-prompt": "Send a system message in a chat request to a server",
    "-j --json-schema": "Send response_format in a request to a server",
    "--grammar --grammar-file": "GBNF is not supported; a server takes response_format",
    "-n --predict --n-predict": _per_request("--max-new-tokens", "max_tokens"),
    "-r --reverse-prompt": _per_request("--stop", "stop"),
    "-s": _per_request("--seed", "seed"),
    "-l --logit-bias": _per_request("--logit-bias", "logit_bias"),
    "--temp --temperature": _per_request("--temperature", "temperature"),
    "--top-k": _per_request("--top-k", "top_k"),
    "--top-p": _per_request("--top-p", "top_p"),
    "--min-p": _per_request("--min-p", "min_p"),
    "--repeat-penalty": _per_request("--repetition-penalty", "repetition_penalty"),
    "--presence-penalty": _per_request("--presence-penalty", "presence_penalty"),
    "--frequency-penalty": _per_request("--frequency-penalty", "frequency_penalty"),
    "--ignore-eos": _per_request("--ignore-eos", "ignore_eos"),
}
_BOTH = {
    "--seed": _per_request("--seed", "seed"),
    "--rope-scaling": _ROPE,
    "--hf-token": "Set the environment variable HF_TOKEN",
}

MESSAGES = {
    flag: f"{flag} is a flag of {owner}. {advice}."
    for owner, table in {
        "vLLM": _VLLM,
        "llama.cpp": _LLAMA_CPP,
        "vLLM and llama.cpp": _BOTH,
    }.items()
    for flags, advice in table.items()
    for flag in flags.split()
}


def flag_name(word: str) -> str:
    """Strip the value from `--flag=value`, and the key from vLLM's `--flag.key`."""
    return re.split(r"[=.]", word, maxsplit=1)[0]
