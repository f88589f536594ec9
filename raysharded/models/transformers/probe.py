"""Hold `TransformersModel` to transformers' whole forward pass, on placeholder weights.

The probe has the checkpoint's own config, so it sees every option and the real sizes.
"""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from raysharded.errors import summary
from raysharded.layers.context import RequestState
from raysharded.layers.weights import WeightLoader
from raysharded.models.interface import Outside
from raysharded.models.transformers import measure
from raysharded.models.transformers.build import quiet_transformers
from raysharded.models.transformers.declarations import find_structure
from raysharded.models.transformers.model import TransformersModel
from raysharded.models.transformers.modules import length_dependent_rotaries
from raysharded.models.transformers.placeholders import (
    PlaceholderContext,
    PlaceholderLoader,
    same,
    weighted_experts,
)
from raysharded.models.transformers.structure import ExpertsSpec, Structure, UnsupportedError

_CHUNKS = (5, 1, 5)
_TOKENS = sum(_CHUNKS)
# Latent attention expands its keys before it attends, so paging them can cost far more.
_MOST_PAGED_OVERHEAD = 4
_WAITING_OPERATIONS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal"}


def probe(raw: dict[str, Any]) -> Structure:
    return _probe(json.dumps(raw))


@lru_cache(maxsize=4)  # Commands read a checkpoint several times, and probing takes seconds.
def _probe(config: str) -> Structure:
    raw = json.loads(config)
    with quiet_transformers(), torch.no_grad():
        try:
            return _Probe(find_structure(raw, None)).complete()
        except UnsupportedError as error:
            why_not_paged = str(error)
        except Exception:  # A model that needs a real mask or cache may raise anything.
            why_not_paged = (
                "its attention does not go through transformers' attention interface alone"
            )
        return _Probe(find_structure(raw, why_not_paged)).complete()


class _PlaceholderModel(TransformersModel):
    def __init__(self, structure: Structure, first_layer: int = 0) -> None:
        super().__init__(structure)
        for _ in self.load(range(first_layer, structure.info.num_layers), PlaceholderLoader()):
            pass

    def _load_experts(self, spec: ExpertsSpec, loader: WeightLoader) -> Any:
        return weighted_experts


class _WaitFinder(TorchDispatchMode):
    """Finds an operation that would make the host wait for a GPU."""

    found: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := func.overloadpacket.__name__) in _WAITING_OPERATIONS:
            self.found = self.found or name.replace("_local_scalar_dense", "item")
        return func(*args, **kwargs or {})


class _Probe:
    def __init__(self, structure: Structure) -> None:
        self._structure, self._model = structure, _PlaceholderModel(structure)
        self._num_layers = structure.info.num_layers
        self._positions = torch.arange(_TOKENS)
        self._token_ids = (self._positions * 7 + 3) % structure.info.vocab_size
        self._context = PlaceholderContext.of(self._token_ids, self._positions)
        *self._outputs, self._logits = self._whole_pass(self._context)

    def complete(self) -> Structure:
        structure = self._structure
        self._check_rotary()
        if structure.is_paged:
            self._check_tokens_are_independent()
            self._check_cache_size()
        try:
            structure.cuts = self._find_cuts()
        except UnsupportedError:
            if structure.is_paged:
                raise
            structure.resumes_token_by_token = True
            structure.cuts = self._find_cuts()
        if not self._gives_the_logits(self._model):
            raise UnsupportedError("its logits need more than its last layer's output")
        self._place_embeddings()
        if structure.is_paged:
            with _WaitFinder() as finder:
                self._whole_pass(self._context)
            structure.why_no_graphs = (
                finder.found and f"a layer waits for the GPU in {finder.found}"
            )
        structure.scratch, structure.states = measure.memory_of(self._model)
        return structure

    def _whole_pass(self, ctx: PlaceholderContext) -> list[Tensor]:
        """Each layer's output, and the logits."""
        model, outputs = self._model, list[Tensor]()
        model.runner.on_output = lambda hidden: outputs.append(hidden.clone())
        try:
            logits = model(range(self._num_layers + 1), None, ctx)
        finally:
            model.runner.on_output = None
        return [*outputs, logits]

    def _check_rotary(self) -> None:
        runner, far = self._model.runner, self._structure.info.longest_context - 1
        for module in length_dependent_rotaries(runner.model):
            cosines = []
            for positions in (torch.tensor([1, 2]), torch.tensor([1, far])):
                runner.ctx = PlaceholderContext.of(positions, positions)
                cosines.append(module(torch.zeros(1), positions[None])[0][..., 0, :])
            if not same(*cosines):
                raise UnsupportedError("its rotary angles depend on the other tokens in a step")

    def _check_tokens_are_independent(self) -> None:
        """Outside attention, a token may depend only on its own id and position."""
        far = torch.tensor([self._structure.info.longest_context - 1])
        ids, positions = (
            torch.cat((self._token_ids[:1], self._token_ids.flip(0))),
            torch.cat((far, self._positions.flip(0))),
        )
        self._model.pass_through.length = 100_000
        try:
            outputs = self._whole_pass(PlaceholderContext.of(ids, positions))
        finally:
            self._model.pass_through.length = 0
        for actual, expected in zip(outputs, (*self._outputs, self._logits), strict=True):
            if not same(actual[1:].flip(0), expected):
                raise UnsupportedError("a token depends on its neighbours outside attention")

    def _check_cache_size(self) -> None:
        calls = [spec for layer in self._structure.attention for spec in layer]
        if not calls:
            raise UnsupportedError(
                "its attention does not go through transformers' attention interface"
            )
        paged = sum(2 * spec.num_kv_heads * spec.head_dim for spec in calls)
        own = self._model.pass_through.values_per_token
        if paged > _MOST_PAGED_OVERHEAD * sum(own.values()):
            raise UnsupportedError("its own cache is far smaller than its keys and values")

    def _find_cuts(self) -> list[int]:
        """A layer that reads more than its predecessor's output joins the layers before it."""
        cuts = [0]
        for stop in range(1, self._num_layers + 1):
            while problem := self._problem(self._model, range(cuts[-1], stop)):
                if not cuts.pop():
                    raise UnsupportedError(problem)
            cuts.append(stop)
        return cuts[1:]

    def _problem(self, model: TransformersModel, layers: range) -> str | None:
        """Why these layers cannot run by themselves, if they cannot."""
        hidden = self._outputs[layers.start - 1] if layers.start else None
        try:
            if self._structure.is_paged:
                actual = model(layers, hidden, self._context)
            else:
                actual = self._in_chunks(model, layers, hidden)
        except Exception as error:
            return f"it fails when run in parts, with {type(error).__name__}: {summary(error)}"
        if same(actual, self._outputs[layers.stop - 1]):
            return None
        return "a prompt in several chunks, beside other requests, gives another result than in one"

    def _in_chunks(self, model: TransformersModel, layers: range, hidden: Tensor | None) -> Tensor:
        def run(rows: Tensor, state: RequestState) -> Tensor:
            positions = torch.arange(len(rows)) + state.num_tokens
            ctx = PlaceholderContext.of(self._token_ids[rows], positions, state)
            return model(layers, None if hidden is None else hidden[rows], ctx)

        state, (first, *others) = RequestState(), self._positions.split(_CHUNKS)
        outputs = [run(first, state)]
        run(others[-1], RequestState())  # Another request, which must leave no trace.
        return torch.cat([*outputs, *(run(rows, state) for rows in others)])

    def _gives_the_logits(self, model: TransformersModel) -> bool:
        rows = torch.tensor([9, 2, 4])
        return same(
            model.logits(self._outputs[-1][rows], self._context.select(rows)), self._logits[rows]
        )

    def _place_embeddings(self) -> None:
        """If later layers read the embeddings too, every stage holds what the first would."""
        structure, first_cut = self._structure, self._structure.cuts[0]
        if first_cut == self._num_layers:
            return
        later = _PlaceholderModel(structure, first_cut)
        if self._problem(later, range(first_cut, self._num_layers)) or not self._gives_the_logits(
            later
        ):
            structure.tensors = [
                (Outside.EVERY if p is Outside.FIRST else p, s) for p, s in structure.tensors
            ]
            structure.linears = [
                (Outside.EVERY if p is Outside.FIRST else p, s) for p, s in structure.linears
            ]
