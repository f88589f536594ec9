"""From a trace of transformers' model to the declarations that a family's own file would make."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping

from raysharded.layers.rotary import RotarySpec
from raysharded.layers.weights import LinearSpec, TensorSpec
from raysharded.models.config import context_limits, rotary_spec
from raysharded.models.interface import ModelInfo, Outside, Place
from raysharded.models.transformers.attention import PAGED
from raysharded.models.transformers.build import build, kept_in_float32
from raysharded.models.transformers.layer_runner import OutputLayout
from raysharded.models.transformers.modules import is_linear, length_dependent_rotaries
from raysharded.models.transformers.placeholders import same
from raysharded.models.transformers.structure import (
    ExpertsSpec,
    StoredNames,
    Structure,
    UnsupportedError,
)
from raysharded.models.transformers.trace import Moment, Run, Tracer

_TRACED_TOKENS = (7, 11)
_ROUTER = re.compile(r"\.(gate|wg)$|router")
_LEAST_PACKED_OUTPUTS = 16
# PEFT would refuse an adapter that changes their `out_proj`.
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
# Old checkpoints store attention masks and position tables.
_STALE_BUFFERS = r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$|position_ids$"


def find_structure(raw: dict[str, Any], why_not_paged: str | None) -> Structure:
    """The cuts and the memory are left to the probe."""
    # Built in 16 bits, to see which tensors stay in float32.
    model = build(raw, "eager" if why_not_paged else PAGED, torch.bfloat16)
    text_config = model.config.get_text_config(decoder=True)
    context, longest_context = context_limits(text_config)
    stored, in_float32 = model.state_dict(), kept_in_float32(model, torch.float16)
    dtypes = {
        name: torch.float32 if in_float32.search(name) else t.dtype for name, t in stored.items()
    }
    buffers = {name: buffer for name, buffer in model.named_buffers() if name not in stored}
    rotary, layer_list = _rotary(model), _layer_list(model)

    tracer = Tracer(model, layer_list, longest_context)
    if why_not_paged:
        runs = [tracer.run(tokens) for tokens in _TRACED_TOKENS]
        if runs[0].cache is None:
            raise UnsupportedError("it keeps its state outside transformers' Cache")
        if any(hasattr(layer, "set_prefill_length") for layer in runs[0].cache.layers):
            raise UnsupportedError("its cache takes the first chunk for the whole prompt")
        tracer.run(1, runs[0].cache, runs[0].tokens)  # Decoding may read other weights.
        unaided = tracer.run(runs[0].tokens, start=None)
    else:
        # With a full cache, the masks cover the whole context.
        runs = [
            tracer.run(n, tracer.pass_through_cache(longest_context - n)) for n in _TRACED_TOKENS
        ]
        unaided = tracer.run(runs[0].tokens, tracer.pass_through_cache(0), start=None)
    if not runs[0].logits.isfinite().all():
        raise UnsupportedError("its logits are not finite on placeholder weights")
    if not same(runs[0].logits, unaided.logits):
        raise UnsupportedError("its positions are not simply the tokens' indices")
    layers = runs[0].layers
    if not layers or layers != runs[1].layers:
        raise UnsupportedError("its list of layers was not found")
    outputs = [
        OutputLayout.of({run.tokens: run.outputs[i] for run in runs}) for i in range(len(layers))
    ]
    if not all(layout.width for layout in outputs):
        raise UnsupportedError("its layers do not return a hidden state for each token")

    names = {id(module): name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), runs[0].linears[-1].name
    declarer = _Declarer(model, tracer, runs, dtypes, head)
    heads = [(place, spec.outputs) for place, spec in declarer.linears if spec.names == (head,)]
    if heads != [(Outside.LAST, runs[0].logits.shape[-1])]:
        raise UnsupportedError("its head is not a plain linear layer")
    if runs[0].logits.shape[-1] > len(embedding.weight):
        raise UnsupportedError("its head has more tokens than its embedding")
    aliases, table = dict(model.all_tied_weights_keys), f"{names[id(embedding)]}.weight"
    tied = (
        aliases.pop(f"{head}.weight", None) == table or aliases.pop(table, None) == f"{head}.weight"
    )
    return Structure(
        config=raw,
        info=ModelInfo(
            num_layers=len(layers),
            hidden_size=getattr(text_config, "hidden_size", None) or outputs[-1].width,
            vocab_size=runs[0].logits.shape[-1],
            context=context,
            longest_context=longest_context,
            rotary=rotary,
            embedding=table,
            lm_head=head,
            tied=tied,
        ),
        layers=layers,
        outputs=outputs,
        tensors=declarer.tensors,
        linears=declarer.linears,
        experts=declarer.experts,
        aliases=aliases,
        unused_tensors=frozenset(stored.keys() - declarer.used() - {*aliases, *aliases.values()}),
        stored_names=_stored_names(model, layer_list, [*buffers]),
        buffer_bytes=sum(4 * buffer.numel() for buffer in buffers.values()),
        attention=[] if why_not_paged else [runs[0].attention[i] for i in range(len(layers))],
        holds_scores=tracer.holds_scores,
        why_not_paged=why_not_paged,
    )


def _layer_list(model: Any) -> str:
    """The decoder's list with the most weights."""
    decoder = {id(module) for module in model.get_decoder().modules()}
    if len(decoder) == 1:  # In some models, `decoder` is the head.
        decoder = {id(module) for module in model.modules()}
    lists = {
        n: m for n, m in model.named_modules() if isinstance(m, nn.ModuleList) and id(m) in decoder
    }
    if not lists:
        raise UnsupportedError("its list of layers was not found")
    return max(lists, key=lambda name: sum(each.numel() for each in lists[name].parameters()))


def _rotary(model: Any) -> RotarySpec:
    """Only one that depends on the sequence's length is ours to compute."""
    found = length_dependent_rotaries(model)
    if any(not isinstance(module.rope_type, str) for module in found):
        raise UnsupportedError("it scales rotary angles by length in only some kinds of layer")
    specs = {rotary_spec(module.config, 2 * len(module.inv_freq)) for module in found}
    if len(specs) > 1:
        raise UnsupportedError("it has several rotary embeddings that depend on the length")
    return specs.pop() if specs else RotarySpec(())


def _stored_names(model: Any, layer_list: str, buffers: list[str]) -> StoredNames:
    ignored = [_STALE_BUFFERS, *(model._keys_to_ignore_on_load_unexpected or ())]
    ignored += {re.sub(r"\d+", r"\\d+", re.escape(name)) + "$" for name in buffers}
    # Multi-token prediction layers are stored after the model's own.
    config, count = model.config.get_text_config(decoder=True), len(model.get_submodule(layer_list))
    extra = [
        getattr(config, name, 0) or 0 for name in ("num_nextn_predict_layers", "num_mtp_layers")
    ]
    ignored += [re.escape(f"{layer_list}.{count + index}.") for index in range(max(extra))]
    return StoredNames(
        conversions=get_model_conversion_mapping(model),
        base_prefix=model.base_model_prefix,
        tensors=frozenset(model.state_dict()),
        ignored="|".join(f"(?:{pattern})" for pattern in ignored),
    )


class _Declarer:
    """All of a layer's weights are declared, and of the others those that a text's pass used."""

    def __init__(
        self, model: Any, tracer: Tracer, runs: list[Run], dtypes: dict[str, torch.dtype], head: str
    ) -> None:
        self._model, self._tracer, self._runs, self._head = model, tracer, runs, head
        self._layers = {name: index for index, name in enumerate(runs[0].layers)}
        self._layer_name = re.compile(
            rf"{re.escape(runs[0].layers[0].rpartition('.')[0])}\.\d+(?=\.|$)"
        )
        self._dtypes, self._replaced = dtypes, set[str]()
        self.linears = list(self._linears())
        self.experts = [(self._own_place(name), self._experts(name)) for name in tracer.top_k]
        self.tensors = list(self._tensors())

    def used(self) -> set[str]:
        return self._replaced | {spec.name for _, spec in self.tensors}

    def _place(self, name: str, moments: set[Moment]) -> Place | None:
        places: set[Place] = set()
        if (match := self._layer_name.match(name)) and match[0] in self._layers:
            places.add(self._layers[match[0]])
        ends = {0: Outside.FIRST, len(self._layers): Outside.LAST}
        for begun, in_layer in moments:
            places.add(begun - 1 if in_layer else ends.get(begun, Outside.EVERY))
        return Outside.EVERY if len(places) > 1 else next(iter(places), None)

    def _own_place(self, module: str) -> Place:
        place = self._place(module, self._tracer.calls[module])
        assert place is not None
        return place

    def _linears(self) -> Iterator[tuple[Place, LinearSpec]]:
        tracer, specs = self._tracer, {}
        counts = [Counter(call.name for call in run.linears) for run in self._runs]
        rows = [{call.name: call.rows == run.tokens for call in run.linears} for run in self._runs]
        for name, module in self._model.named_modules():
            place, own = (
                self._place(name, tracer.calls.get(name, set())),
                (f"{name}.weight", f"{name}.bias"),
            )
            if place is None or not is_linear(module) or not tracer.reads.keys().isdisjoint(own):
                continue
            if self._dtypes[own[0]] != torch.bfloat16 and name != self._head:
                continue
            transposed = not isinstance(module, nn.Linear)
            outputs, inputs = module.weight.shape[:: -1 if transposed else 1]
            is_router = bool(_ROUTER.search(name))
            by_token = all(
                count[name] == 1 and own[name] for count, own in zip(counts, rows, strict=True)
            )
            trainable = not is_router and (isinstance(place, int) or name == self._head)
            if self._model.config.model_type in _MAMBA_TYPES and name.endswith(".out_proj"):
                trainable = False
            specs[name] = LinearSpec(
                names=(name,),
                parts=(outputs,),
                inputs=inputs,
                bias=module.bias is not None,
                quantizable=isinstance(place, int)
                and not is_router
                and outputs >= _LEAST_PACKED_OUTPUTS,
                lora="none" if not by_token else "train" if trainable else "serve",
                transposed=transposed,
            )
            self._replaced.update(own)
        for spec in self._joined(specs):
            yield self._own_place(spec.names[0]), spec

    def _joined(self, specs: dict[str, LinearSpec]) -> list[LinearSpec]:
        """Join linears that read the same input one after another."""
        joined: list[LinearSpec] = []
        previous = ""
        for call in self._runs[0].linears:
            spec, last = specs.pop(call.name, None), joined[-1] if joined else None
            if (
                spec
                and last
                and call.same_input
                and last.names[-1] == previous
                and _alike(last, spec)
            ):
                joined[-1] = replace(
                    last, names=last.names + spec.names, parts=last.parts + spec.parts
                )
            elif spec:
                joined.append(spec)
            previous = call.name
        return [*joined, *specs.values()]

    def _experts(self, name: str) -> ExpertsSpec:
        module = self._model.get_submodule(name)

        def stack(attribute: str, parts: tuple[str, ...]) -> LinearSpec:
            self._replaced.add(stacked_name := f"{name}.{attribute}")
            if stacked_name in self._tracer.reads:
                raise UnsupportedError("it reads its experts' weights outside their module")
            experts, *shape = getattr(module, attribute).shape
            outputs, inputs = shape[:: -1 if module.is_transposed else 1]
            return LinearSpec(
                names=tuple(f"{name}.{{}}.{part}" for part in parts),
                parts=(outputs // len(parts),) * len(parts),
                inputs=inputs,
                lora="serve",
                transposed=module.is_transposed,
                num_experts=experts,
                top_k=self._tracer.top_k[name],
                stacked_name=stacked_name,
            )

        if not module.has_gate:
            up_proj = stack("up_proj", ("up_proj",))
        else:
            halves = ("gate_proj", "up_proj") if module.is_concatenated else ("gate_up_proj",)
            up_proj = stack("gate_up_proj", halves)
        return ExpertsSpec(name, up_proj, stack("down_proj", ("down_proj",)))

    def _tensors(self) -> Iterator[tuple[Place, TensorSpec]]:
        tracer, seen = self._tracer, set()
        for name, tensor in self._model.state_dict(keep_vars=True).items():
            path = name.rpartition(".")[0]
            moments = tracer.reads.get(name, set()) | tracer.calls.get(path, set())
            is_new = id(tensor) not in seen
            seen.add(id(tensor))
            if (
                is_new
                and name not in self._replaced
                and (place := self._place(name, moments)) is not None
            ):
                dtype = None if self._dtypes[name] == torch.bfloat16 else self._dtypes[name]
                is_table = isinstance(self._model.get_submodule(path), nn.Embedding)
                yield place, TensorSpec(name, tuple(tensor.shape), dtype, is_table=is_table)


def _alike(first: LinearSpec, second: LinearSpec) -> bool:
    """The LoRA kernel needs all parts but the first to be equally wide."""
    kinds = {(each.bias, each.transposed, each.quantizable, each.lora) for each in (first, second)}
    return (
        len(kinds) == 1
        and first.quantizable
        and first.lora == "train"
        and (len({*first.parts[1:], *second.parts}) == 1)
    )
