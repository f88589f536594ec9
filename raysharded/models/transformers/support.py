"""Which of transformers' models can run here, and what to tell the user about one."""

from __future__ import annotations

import math
from typing import Any

import transformers
from transformers.models.auto import modeling_auto as auto

from raysharded.errors import InputError, summary
from raysharded.layers.weights import TensorSpec
from raysharded.models.config import transformers_config
from raysharded.models.transformers.model import TransformersModel
from raysharded.models.transformers.probe import probe
from raysharded.models.transformers.structure import Structure, UnsupportedError

_DECODERS = (
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
# transformers lists these as causal models too, though no decoder-only checkpoint has their type.
_HALVES = {
    *("bert-generation", "musicgen", "musicgen_melody", "trocr", "whisper", "xlnet"),
    *("vision-encoder-decoder", "pix2struct", "udop", "florence2"),
}
_NOTABLE_DENSE_SHARE = 0.1


def is_encoder_or_half(model_type: str) -> bool:
    if model_type in _HALVES or model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return True
    return model_type in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES


def transformers_model(raw: dict[str, Any], path: str) -> TransformersModel:
    kind, classes = raw.get("model_type"), raw.get("architectures") or []

    def refusal(reason: str) -> InputError:
        named = f"{classes} " if classes else ""
        return InputError(
            f"{path} has the unsupported architecture {named}(model_type {kind!r}): "
            f"{reason.rstrip('.')}."
        )

    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise refusal(
            f"transformers {transformers.__version__} does not have it, and a checkpoint's own "
            "code is never run. A later transformers may have it"
        )
    if is_encoder_or_half(kind) or raw.get("is_encoder_decoder"):
        raise refusal("it is an encoder, or half of an encoder-decoder model")
    known = {mapping[kind] for mapping in _DECODERS if kind in mapping}
    # Checkpoints that came with their own code may spell the class otherwise.
    if not known or (classes and known.isdisjoint(classes) and not _looks_causal(str(classes))):
        raise refusal("it is not a causal language model")
    transformers_config(raw)  # What this raises is about the config's values.
    try:
        model = TransformersModel(probe(raw))
    except UnsupportedError as error:
        raise refusal(str(error)) from None
    except Exception as error:
        raise refusal(
            f"a pass over text fails with {type(error).__name__}: {summary(error)}"
        ) from None
    model.summary = _summary(kind, model.structure)
    return model


def _looks_causal(classes: str) -> bool:
    return any(
        word in classes.lower() for word in ("forcausallm", "lmhead", "conditionalgeneration")
    )


def _summary(kind: str, structure: Structure) -> str:
    if structure.is_paged:
        line = f"{kind} runs on transformers' layers, with the paged KV cache."
        if structure.why_no_graphs:
            line += f" CUDA graphs are off, because {structure.why_no_graphs}."
    else:
        grows = any(state.grows for state in structure.states.values())
        line = (
            f"{kind} runs on transformers' layers, with a transformers cache for each request, "
            f"because {structure.why_not_paged}. A step's requests run one after another, and "
            f"these are off: {'prefix caching, ' * grows}CUDA graphs, speculative decoding and "
            "the int8 KV cache."
        )
        if structure.resumes_token_by_token:
            line += " After a prompt's first chunk, its layers take one token at a time."
    in_layers = [
        spec for place, spec in TransformersModel(structure).weights() if isinstance(place, int)
    ]
    dense = sum(math.prod(spec.shape) for spec in in_layers if isinstance(spec, TensorSpec))
    linears = (spec for spec in in_layers if not isinstance(spec, TensorSpec))
    share = dense / (dense + sum((x.num_experts or 1) * x.outputs * x.inputs for x in linears))
    if share > _NOTABLE_DENSE_SHARE:
        line += f" {share:.0%} of its layers' weights are not in linears, and cannot be quantized."
    return line
