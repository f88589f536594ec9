"""The layouts of the formats that `--quantize` can make only with random weights."""

from __future__ import annotations

from raysharded.checkpoint.formats import DENSE
from raysharded.checkpoint.formats.base import Format
from raysharded.checkpoint.formats.ggml import BLOCKS, ENCODINGS, Ggml
from raysharded.checkpoint.formats.schemes import MXFP4_SCHEME, NVFP4_SCHEME, Scheme
from raysharded.layers.weights import LinearSpec
from raysharded.models.spec import ModelSpec

FLOAT_FORMATS = {
    "fp8": Scheme("fp8", 8, 128),
    "fp8-row": Scheme("fp8", 8),
    "nvfp4": NVFP4_SCHEME,
    "mxfp4": MXFP4_SCHEME,
}
# What llama-quantize takes where a row is not made of whole blocks of 256. IQ types take IQ4_NL.
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_VALUES = (".v_proj", ".qkv_proj", ".in_proj_qkv", ".query_key_value", ".kv_b_proj")
_DOWN = (".down_proj", ".w2", ".dense_4h_to_h")


def random_formats(spec: ModelSpec, name: str) -> dict[str, Format]:
    """See `Storage.formats`."""
    if name not in FLOAT_FORMATS:
        return _gguf_formats(spec, name)
    return {
        part: Format(FLOAT_FORMATS[name].encoding(linear.inputs)) if linear.quantizable else DENSE
        for linear in spec.linears()
        for part in linear.names
    }


def _gguf_formats(spec: ModelSpec, name: str) -> dict[str, Format]:
    usual = name.removesuffix("_M")
    kinds = dict.fromkeys(_given_more_bits(spec) if name != usual else (), "Q6_K")
    for head in (spec.lm_head, *[spec.embedding_matrix] * spec.tied):
        kinds[head] = "Q8_0" if usual == "Q8_0" else "Q6_K"
    formats = {
        part: _fitted(kinds.get(part, usual), linear.inputs) if _is_packed(linear) else DENSE
        for linear in spec.linears()
        for part in linear.names
    }
    for table in (tensor for tensor in spec.tensors() if tensor.may_be_packed):
        formats[table.matrix_name] = _fitted(kinds.get(table.matrix_name, usual), table.shape[1])
    return formats


def _is_packed(linear: LinearSpec) -> bool:
    """All but routers and the gates of shared experts."""
    return linear.quantizable or (linear.lora == "train" and linear.outputs > 1)


def _fitted(kind: str, inputs: int) -> Format:
    if inputs % 32:
        return DENSE
    if inputs % BLOCKS[kind][0]:
        kind = _FALLBACKS.get(kind, "IQ4_NL")
    return Ggml(ENCODINGS[kind], kind=kind)


def _given_more_bits(spec: ModelSpec) -> list[str]:
    """In a mix: the value and down projections of the first and the last eighth of the layers,
    and of every third layer between."""
    count = spec.num_layers
    first, last = count // 8, 7 * count // 8
    return [
        name
        for layer in range(count)
        if not first <= layer < last or (layer - first) % 3 == 2
        for weight in spec.weights_by_place[layer]
        if isinstance(weight, LinearSpec)
        for name in weight.names
        if name.endswith((*_VALUES, *_DOWN))
    ]
