"""Build transformers' model without weights, and put tensors into it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto as auto
from transformers.utils import logging as transformers_logging

from raysharded.models.config import transformers_config


def auto_class(raw: dict[str, Any]) -> Any:
    """A multimodal model keeps its wrapper, since the names of its tensors come from that."""
    if raw.get("model_type") in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        text_only = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(raw["model_type"])
        if text_only not in (raw.get("architectures") or ()):
            return AutoModelForImageTextToText
    return AutoModelForCausalLM


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its warnings are about options and packages that we do not use."""
    level = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(level)


def build(raw: dict[str, Any], attention: str, dtype: torch.dtype) -> Any:
    """Its parameters are on the meta device. Its buffers are real, and on the CPU."""
    config = transformers_config(raw)
    for each in (config, config.get_text_config(decoder=True)):
        each.return_dict, each.output_hidden_states, each.output_attentions = True, False, False
        if getattr(each, "output_router_logits", False):
            each.output_router_logits = False
    # Vision and audio towers never run, and some know only transformers' own implementations.
    text = config.get_text_config(decoder=True)
    towers = {
        key: attention if getattr(config, key) is text else "eager" for key in config.sub_configs
    }
    with quiet_transformers(), torch.device("meta"):
        model = auto_class(raw).from_config(
            config,
            dtype=dtype,
            attn_implementation={"": attention, **towers},
            experts_implementation="eager",
            trust_remote_code=False,
        )
    for module in model.modules():
        # It would look for padding among the token ids, which makes the host wait for the GPU.
        vars(module)["warn_if_padding_and_no_attention_mask"] = lambda *_: None
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    for name, buffer in model.named_buffers(remove_duplicate=False):
        put(model, name, torch.zeros_like(buffer, device="cpu"))
    with torch.random.fork_rng([]):
        model.initialize_weights()  # As `from_pretrained` fills the buffers that no file has.
    return model.eval().requires_grad_(False)


def put(model: nn.Module, name: str, value: Tensor) -> Tensor:
    """Replace a parameter or a buffer. Returns what the model now holds."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    if attribute in module._parameters:
        value = nn.Parameter(value, requires_grad=False)
    setattr(module, attribute, value)
    return value


def absent(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """In place of a tensor that another stage has. It takes no memory, and any use of it shows as
    NaN in the logits."""
    value = torch.nan if dtype.is_floating_point else 1
    return torch.full((), value, dtype=dtype, device=device).expand(shape)


def kept_in_float32(model: Any, dtype: torch.dtype) -> re.Pattern[str]:
    """Matches the tensors that transformers would load as float32 in a model of this dtype."""
    globs = (glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype))
    return re.compile("|".join(globs) or "(?!)")
