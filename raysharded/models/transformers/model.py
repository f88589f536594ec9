"""A `StageModel` around transformers' implementation of a decoder."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raysharded.layers.attention import Attention
from raysharded.layers.caches import CacheSpec
from raysharded.layers.context import ForwardContext, RequestState
from raysharded.layers.linear import Linear, concatenate
from raysharded.layers.moe import Experts
from raysharded.layers.weights import WeightLoader, WeightSpec, load_weights
from raysharded.models.interface import (
    MAX_SCORES,
    MAX_SLICE,
    Outside,
    Place,
    Scratch,
    StageModel,
    holds,
)
from raysharded.models.transformers import fusions, modules
from raysharded.models.transformers.attention import (
    PAGED,
    AttentionCall,
    PassThroughCache,
    handle_attention,
)
from raysharded.models.transformers.build import absent, build, kept_in_float32, put
from raysharded.models.transformers.layer_runner import LayerRunner
from raysharded.models.transformers.structure import ExpertsSpec, Structure


class TransformersModel(StageModel):
    """On the paged cache, a step is one call of the model. Otherwise each request has a
    transformers `Cache`, and a call of its own."""

    def __init__(self, structure: Structure) -> None:
        super().__init__()
        self.structure, self.info = structure, structure.info
        self.why_no_graphs = structure.why_not_paged or structure.why_no_graphs
        self.replacements = nn.ModuleList()

    def weights(self) -> Iterator[tuple[Place, WeightSpec]]:
        yield from self.structure.tensors
        yield from self.structure.linears
        for place, experts in self.structure.experts:
            yield from ((place, experts.up_proj), (place, experts.down_proj))

    def caches(self) -> Iterator[tuple[int, CacheSpec]]:
        yield from self.structure.states.items()
        for layer, calls in enumerate(self.structure.attention):
            yield from ((layer, spec) for spec in calls)

    def cuts(self) -> Mapping[int, int]:
        return {cut: self.structure.outputs[cut - 1].width for cut in self.structure.cuts}

    def aliases(self) -> Mapping[str, str]:
        return self.structure.aliases

    def unused_tensors(self) -> Set[str]:
        return self.structure.unused_tensors

    def scratch(self) -> Scratch:
        return self.structure.scratch

    def load(self, layers: range, loader: WeightLoader) -> Iterator[None]:
        structure, dtype = self.structure, loader.dtype
        model = build(structure.config, PAGED if structure.is_paged else "eager", dtype)
        self._nan = absent((), dtype, loader.device)
        stack = [model.get_submodule(name) for name in structure.layers]
        self.runner = LayerRunner(model, stack, structure.outputs, self._nan)
        stored = model.state_dict()
        for name, tensor in stored.items():
            put(model, name, absent(tensor.shape, tensor.dtype, loader.device))
        for name, buffer in model.named_buffers(remove_duplicate=False):
            if name not in stored:
                put(model, name, buffer.to(loader.device))
        for module in modules.length_dependent_rotaries(model):
            modules.replace_rotary(self.runner, module, self.info.rotary)
        if structure.is_paged:
            self.pass_through = PassThroughCache(config=model.config)
            self._attention = {i: [*map(Attention, structure.attention[i])] for i in layers}
            self.replacements.extend(each for own in self._attention.values() for each in own)
            handle_attention(model, self._attend)
            for module in (module for index in layers for module in stack[index].modules()):
                fusions.fuse_rotation(self.runner, module)

        for place in Outside:
            if holds(layers, self.info.num_layers, place):
                self._load_place(place, loader)
            else:
                for spec in (spec for its, spec in structure.linears if its == place):
                    modules.skip_linear(self.runner, spec, self._nan)
        for index in layers:
            self._load_place(index, loader)
            yield

    def _load_place(self, place: Place, loader: WeightLoader) -> None:
        structure, runner, model = self.structure, self.runner, self.runner.model
        in_float32 = kept_in_float32(model, loader.dtype)
        for tensor in (spec for its, spec in structure.tensors if its == place):
            path, _, attribute = tensor.name.rpartition(".")
            owner = model.get_submodule(path)
            dtype = (
                torch.float32 if in_float32.search(tensor.name) else getattr(owner, attribute).dtype
            )
            put(model, tensor.name, loader.tensor(replace(tensor, dtype=dtype)))
            fusions.fuse_rms_norm(runner, owner)
            if modules.is_linear(owner) and attribute == "weight" and dtype != loader.dtype:
                modules.cast_around(owner)
        for spec in (spec for its, spec in structure.linears if its == place):
            self.replacements.append(linear := Linear(spec))
            linear.load(loader)
            modules.replace_linear(runner, linear, loader.dtype)
        for experts in (spec for its, spec in structure.experts if its == place):
            module = model.get_submodule(experts.module)
            modules.replace_experts(runner, module, self._load_experts(experts, loader))

    def _load_experts(self, spec: ExpertsSpec, loader: WeightLoader) -> Any:
        self.replacements.append(experts := Experts(spec.up_proj, spec.down_proj))
        load_weights(experts, loader)
        return experts

    def _attend(self, call: AttentionCall) -> Tensor:
        runner = self.runner
        layer = self._attention[runner.layer][runner.attention_calls]
        runner.attention_calls += 1
        queries, keys, values = (x.to(self._nan.dtype) for x in call[:3])
        return runner.ctx.attention(layer, queries, keys, values, call.options).to(
            call.queries.dtype
        )

    def forward(self, layers: range, hidden: Tensor | None, ctx: ForwardContext) -> Tensor:
        if self.structure.is_paged:
            return self._run_without_state(layers, hidden, ctx)
        outputs = []
        for tokens, state, start in ctx.sequences:
            if state is None:
                own = None if hidden is None else hidden[tokens]
                outputs.append(self._run_without_state(layers, own, ctx.select(tokens)))
            elif state.num_tokens != start:
                # It missed a step that failed on an earlier stage. The others can still go on.
                width = self.structure.outputs[layers.stop - 1].width
                outputs.append(self._nan.expand(tokens.stop - tokens.start, width))
            else:
                for rows in self._slices(tokens, start):
                    own = None if hidden is None else hidden[rows]
                    outputs.append(self._advance(layers, own, ctx.select(rows), state))
        return concatenate(outputs, dim=0)

    def _slices(self, tokens: slice, start: int) -> Iterator[slice]:
        first, size = tokens.start, MAX_SCORES // (start + tokens.stop - tokens.start)
        while first < tokens.stop:
            resumes = start > 0 or first > tokens.start
            count = (
                1
                if resumes and self.structure.resumes_token_by_token
                else min(size, MAX_SLICE) or 1
            )
            yield slice(first, first := min(first + count, tokens.stop))

    def logits(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:
        last = self.info.num_layers
        return self._run_without_state(range(last, last + 1), hidden, ctx).to(hidden.dtype)

    def _run_without_state(
        self, layers: range, hidden: Tensor | None, ctx: ForwardContext
    ) -> Tensor:
        if self.structure.is_paged:
            return self.runner.run(layers, hidden, ctx, cache=self.pass_through, use_cache=True)
        # With a mask, transformers does not take gaps in the positions for packed sequences.
        mask = torch.ones_like(ctx.token_ids, dtype=torch.long)[None]
        return self.runner.run(layers, hidden, ctx, attention_mask=mask, use_cache=False)

    def _advance(
        self, layers: range, hidden: Tensor | None, ctx: ForwardContext, state: RequestState
    ) -> Tensor:
        """The model makes the cache at the first call, since some have a class of their own."""
        is_first, total = not state.num_tokens, state.num_tokens + len(ctx.token_ids)
        state.num_tokens = -1  # If the call fails, no later step can use the half-written cache.
        output = self.runner.run(layers, hidden, ctx, cache=state.value, use_cache=True)
        if is_first:
            state.value = self.runner.cache
        self.runner.cache, state.num_tokens = None, total
        if state.value is not None:
            _count_tokens_of_other_stages(state.value, total)
        return output


def _count_tokens_of_other_stages(cache: Any, num_tokens: int) -> None:
    """Models make masks from the length of one layer's cache, which another stage may hold."""
    for layer in cache.layers:
        if not hasattr(layer, "get_seq_length"):
            continue
        if "get_seq_length" in vars(layer) or not int(layer.get_seq_length()):
            layer.get_seq_length = partial(int, num_tokens)
            layer.cumulative_length = num_tokens
