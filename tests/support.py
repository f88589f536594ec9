"""Small models, and transformers as the oracle for them."""

import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from raysharded import InputError, Sampling, ShardedModel
from raysharded.checkpoint.quantize import Quantization
from raysharded.config import LoadOptions
from raysharded.kernels.quantized import QuantizedWeight
from raysharded.launch import Launcher

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CHECKPOINTS = Path(
    os.environ.get("RAYSHARDED_CHECKPOINTS", Path(__file__).parents[2] / "shared/checkpoints")
)
"""Models that other projects' code packed. They are not part of this repository."""
COMMAND = [sys.executable, "-m", "raysharded"]

_PIECES = ["▁", *"abcdefghijklmnopqrstuvwxyzDEN", "aE", "Db", "▁a", "th", "the", "▁the"]
_MERGES = [("a", "E"), ("D", "b"), ("▁", "a"), ("t", "h"), ("th", "e"), ("▁", "the")]
_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *_PIECES]
VOCABULARY = {token: index for index, token in enumerate(_TOKENS)}


def byte_tokens(text):
    return [3 + byte for byte in text.encode()]


def save_tokenizer(folder):
    inner = Tokenizer(models.BPE(VOCABULARY, _MERGES, unk_token="<unk>", byte_fallback=True))
    inner.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    inner.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.chat_template = "<s>{% for m in messages %}[{{ m.content }}]{% endfor %}:"
    tokenizer.save_pretrained(folder)


def llama_config(**overrides):
    settings = {
        "vocab_size": len(VOCABULARY),
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 5,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.15,
    }
    kind = overrides.pop("model_type", "llama")
    if kind == "falcon":
        del settings["intermediate_size"], settings["num_key_value_heads"]
    return AutoConfig.for_model(kind, **settings | overrides)


def save_llama(folder, shard_size="1GB", **overrides):
    """Or, with `model_type`, a model of another family."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(llama_config(**overrides), dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # Norms start as ones and biases as zeros, which hides mix-ups.
            parameter.data.add_(torch.randn_like(parameter) * 0.2)
    model.save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load_oracle(folder, transform=None, dtype=torch.float32):
    """`transform` replaces each layer's matrices, as quantizing would."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval().requires_grad_(False)
    for module in model.base_model.modules():
        if transform and isinstance(module, torch.nn.Linear):
            module.weight.copy_(transform(module.weight))
    return model


def save_adapter(base, folder, **settings):
    """Returns the model with the adapter, as peft runs it."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]} | settings
    model = get_peft_model(load_oracle(base), LoraConfig(task_type="CAUSAL_LM", **settings))
    for name, parameter in model.requires_grad_(False).named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=0.05)
    model.save_pretrained(folder)
    return model.eval()


def through_quantizing(method, group_size):
    def transform(weight):
        quantization = Quantization(method, group_size)
        encoding = quantization.encoding_for(weight.shape[1])
        return QuantizedWeight.pack(
            encoding, *quantization.unpacked(weight.to(DEVICE))
        ).dequantize()

    return transform


def through_bitsandbytes(method):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    def transform(weight):
        # As one row: with AVX-512, bitsandbytes misreads rows that end inside a block.
        packed, state = quantize_4bit(weight.to(DEVICE).reshape(1, -1), quant_type=method)
        return dequantize_4bit(packed, state).reshape(weight.shape)

    return transform


def oracle_logits(model, prompt):
    return model(torch.tensor([prompt], device=model.device)).logits[0].float().cpu()


def oracle_greedy(model, prompt, count, **settings):
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
        **settings,
    )
    return output[0, len(prompt) :].tolist()


def load_in_process(folder, **options):
    options = LoadOptions(model=folder, **{"dtype": "float32", "stages": 1} | options)
    return ShardedModel(Launcher(options, default_quantize="none").start(in_process=True))


def with_pools(plan, pools):
    return replace(plan, limits=replace(plan.limits, pools=pools))


def refusal(folder, **options):
    with pytest.raises(InputError) as caught:
        load_in_process(folder, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def assert_matches(model, oracle, length=45, adapter=None):
    prompt = random_prompt(length)
    assert (
        relative_error(model.logits(prompt, adapter=adapter), oracle_logits(oracle, prompt)) < 1e-4
    )
    [output] = model.generate([prompt], greedy(12), adapter=adapter)
    assert output.token_ids == oracle_greedy(oracle, prompt, 12)


def greedy(count, **settings):
    return Sampling(max_tokens=count, temperature=0, ignore_eos=True, **settings)


def random_prompt(length, seed=0, vocabulary=None):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, vocabulary or len(VOCABULARY), (length,), generator=generator).tolist()


def relative_error(actual, expected):
    actual, expected = actual.double().cpu(), expected.double().cpu()
    return ((actual - expected).norm() / expected.norm()).item()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_command(*arguments, **settings):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **settings)


def alive(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if is_alive(process)]
