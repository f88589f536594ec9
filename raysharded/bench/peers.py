"""transformers in one process on one device, dense or with bitsandbytes' NF4."""

from __future__ import annotations

import re
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, DynamicCache

from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.models.config import transformers_config
from raysharded.planning.footprint import routed_share


class Transformers:
    """Driven by a bare greedy loop, which is a little faster than its `generate`."""

    def __init__(
        self, name: str, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, nf4: bool
    ) -> None:
        self.name, self._device = name, device
        self._model = load(checkpoint, device, dtype, nf4).eval()
        spec = checkpoint.spec
        self._kv_token_bytes = sum(
            2 * cache.num_kv_heads * cache.head_dim * dtype.itemsize for cache in spec.paged_caches
        )
        read = [*_layers(self._model).parameters(), self._model.get_submodule(spec.lm_head).weight]
        states = [state for weight in read if (state := getattr(weight, "quant_state", None))]
        routed = min(map(routed_share, spec.linears()))
        tensors = (*read, *(state.absmax for state in states))
        self.weight_bytes = round(sum(t.nbytes * (routed if t.dim() == 3 else 1) for t in tensors))

    def cache_bytes(self, context: float) -> float:
        return context * self._kv_token_bytes

    def time_prefill(self, prompt: list[int]) -> float:
        began = time.perf_counter()
        self._step([prompt], DynamicCache())
        return time.perf_counter() - began

    def time_decode(self, prompts: list[list[int]], new_tokens: int) -> float:
        cache = DynamicCache()
        tokens = self._step(prompts, cache)
        began = time.perf_counter()
        for _ in range(new_tokens):
            tokens = self._step(tokens, cache)
        return time.perf_counter() - began

    @torch.inference_mode()
    def _step(self, tokens: list[list[int]], cache: DynamicCache) -> list[list[int]]:
        ids = torch.tensor(tokens, device=self._device)
        # By position, because transformers is renaming the cache's keyword.
        output = self._model(ids, None, None, cache, use_cache=True, logits_to_keep=1)
        return output.logits.argmax(dim=-1).tolist()


def load(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, nf4: bool) -> Any:
    """Where transformers could not open the checkpoint unaided, it gets random weights."""
    files, config = checkpoint.files, transformers_config(checkpoint.config)
    if files and files.source == checkpoint.source and _is_ordinary(checkpoint):
        settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
        quantized = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **settings)}
        return AutoModelForCausalLM.from_pretrained(
            files.source.folder,
            config=config,
            dtype=dtype,
            device_map=device,
            use_safetensors=True,
            use_kernels=False,  # They would come from the hub.
            **quantized if nf4 else {},
        )
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    if nf4:
        _quantize_in_place(_layers(model), device, dtype)
        model.is_loaded_in_4bit = True  # peft goes by this.
    return model


def _layers(model: torch.nn.Module) -> torch.nn.Module:
    lists = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    return max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters()))


def _is_ordinary(checkpoint: Checkpoint) -> bool:
    assert checkpoint.files is not None
    names = {entry.file for entry in checkpoint.files.entries.values()}
    standard = all(re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", name) for name in names)
    return standard and checkpoint.storage.quantization is not None


def _quantize_in_place(module: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name, child in list(module.named_children()):
        if not isinstance(child, torch.nn.Linear):
            _quantize_in_place(child, device, dtype)
            continue
        settings = {"quant_type": "nf4", "compress_statistics": False}
        shape = (child.in_features, child.out_features)
        packed = Linear4bit(*shape, False, compute_dtype=dtype, device="meta", **settings)
        packed.weight = Params4bit(child.weight.data, False, module=packed, **settings).to(device)
        packed.bias = child.bias
        setattr(module, name, packed)
