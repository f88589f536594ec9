"""Find each weight that a model declares among a GGUF file's tensors."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

import torch

from raysharded.checkpoint.containers import Entry
from raysharded.checkpoint.gguf.architecture import Architecture, Converted
from raysharded.checkpoint.gguf.views import ShapeError, View
from raysharded.errors import InputError
from raysharded.layers.weights import LinearSpec, TensorSpec
from raysharded.models.mtp import MtpModel
from raysharded.models.spec import ModelSpec

_DECLARED = re.compile(r"(?:model\.|language_model\.|transformer\.)*(?:(?:layers|h)\.(\d+)\.)?(.+)")
_STORED = re.compile(r"(?:blk\.([0-9]{1,9})\.)?(.*)", re.DOTALL)
_SUFFIXES = (".weight", ".bias")
# The tensor that may hold another, and its place there in multiples of its own rows.
_MERGED = {
    "attn_q": ("attn_qkv", 0),
    "attn_k": ("attn_qkv", -2),
    "attn_v": ("attn_qkv", -1),
    "attn_qkv": ("attn_qkv_gate", 0),
    "attn_gate": ("attn_qkv_gate", -1),
    "ssm_beta": ("ssm_beta_alpha", 0),
    "ssm_alpha": ("ssm_beta_alpha", -1),
    "ffn_gate_exps": ("ffn_gate_up_exps", 0),
    "ffn_up_exps": ("ffn_gate_up_exps", -1),
    "hc_attn_down": ("hc_attn_down_inject", 0),
    "hc_attn_inject": ("hc_attn_down_inject", -1),
    "hc_ffn_down": ("hc_ffn_down_inject", 0),
    "hc_ffn_inject": ("hc_ffn_down_inject", -1),
}
# Routers and gates are held dense up to this many outputs, since other kernels apply them.
_NARROW = 1024


class EntryMapper:
    def __init__(self, architecture: Architecture) -> None:
        self._architecture, self._header = architecture, architecture.header
        self._sources = architecture.sources()
        self._views: dict[str, View] = {}
        """Of the tensors that have been used."""
        self._spare_rows: Counter[str] = Counter()
        """Of merged tensors."""

    def entries(self, spec: ModelSpec) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for tensor in spec.tensors():
            if not tensor.optional:
                entries.update(self._tensor(tensor))
        for linear in spec.linears():
            if linear.names != (spec.lm_head,):
                is_narrow = not linear.quantizable and linear.outputs <= _NARROW
                entries.update(self._linear(linear, dense=is_narrow))
            elif not spec.tied:
                entries.update(self._linear(linear, dense=False))
        if not isinstance(spec.model, MtpModel):
            self._refuse_leftovers()
        return entries

    def _tensor(self, tensor: TensorSpec) -> Iterator[tuple[str, Entry]]:
        [view] = self._find(tensor.name, tensor.shape)
        if tensor.is_table:
            yield from _matrix(tensor.matrix_name, view)
        else:
            yield tensor.name, view.dense().entry

    def _linear(self, linear: LinearSpec, dense: bool) -> Iterator[tuple[str, Entry]]:
        for name, outputs in zip(linear.names, linear.parts, strict=True):
            views = self._find(f"{name}.weight", (outputs, linear.inputs), linear.num_experts)
            for expert, view in enumerate(views):
                yield from _matrix(name.format(expert), view.dense() if dense else view)

    def _find(self, declared: str, shape: tuple[int, ...], experts: int = 0) -> list[View]:
        """A view for each expert, or just one."""
        layer, own = split_declared(declared)
        if declared.startswith("mtp."):  # The file has it as one more layer.
            layer, own = self._architecture.num_layers, declared.removeprefix("mtp.layers.0.")
        module, suffix = _split_suffix(own)
        if (source := self._sources.get(module)) is None:  # Only with --hf-overrides.
            raise self._architecture.lacks(declared)
        if isinstance(source, View):
            return [source]
        source = Converted(source) if isinstance(source, str) else source
        names = [self._stored_name(layer, name + suffix) for name in source.names]
        try:
            parts = [self._stored(name, shape[0] // len(names), experts) for name in names]
            views = [*map(source.undo, *parts)] if source.undo else parts[0]
            return [view.reshaped(shape) for view in views]
        except ShapeError:
            raise self._misfit(names, [experts, *shape] if experts else [*shape]) from None

    def _stored_name(self, layer: int | None, name: str) -> str:
        # Qwen4's n-gram table belongs to a layer, but is stored outside of it.
        outside = layer is None or name in self._header.tensors
        return name if outside else f"blk.{layer}.{name}"

    def _stored(self, name: str, rows: int, experts: int) -> list[View]:
        tensors = self._header.tensors
        if name in tensors:
            return self._unstacked(name, experts)
        merged, place = merged_into(name)
        if merged in tensors:
            views = self._unstacked(merged, experts)
            total = views[0].shape[0]
            self._spare_rows[merged] = self._spare_rows.get(merged, total) - rows
            start = place * rows % total
            return [view.rows(start, start + rows) for view in views]
        one_by_one = [name.replace("_exps.", f".{expert}.") for expert in range(experts)]
        if one_by_one and one_by_one[0] in tensors:  # The first files of Mixtral.
            return [self._view(each) for each in one_by_one]
        if re.search(r"(attn_[qkv]|attn_output|ffn_(gate|up|down))\.bias$", name):
            # llama.cpp lets any of them be absent, where transformers has one flag for several.
            return [View.constant((0,) * rows, torch.float32, self._header.path.name)]
        raise self._architecture.lacks(name)

    def _unstacked(self, name: str, experts: int) -> list[View]:
        view = self._view(name)
        if experts and (len(view.shape) != 3 or view.shape[0] != experts):
            raise ShapeError
        return [view.expert(index) for index in range(experts)] or [view]

    def _view(self, name: str) -> View:
        if name not in self._header.tensors:
            raise self._architecture.lacks(name)
        self._views[name] = View.of(self._header, name)
        return self._views[name]

    def _refuse_leftovers(self) -> None:
        is_unused = self._architecture.is_unused
        for name in self._header.tensors:
            layer, own = _split(_STORED, name)
            if name not in self._views and not is_unused(layer, own):
                raise InputError(
                    f"{self._header.path} holds {name!r:.100}, which is not supported in a "
                    f"{self._architecture.name} model with its metadata."
                )
            # A layer that shares another's keys and values may still store its own.
            if (spare := self._spare_rows[name]) and not is_unused(layer, "attn_k.weight"):
                raise self._misfit([name], f"{abs(spare)} {'fewer' if spare > 0 else 'more'} rows")

    def _misfit(self, names: list[str], implied: object) -> InputError:
        tensors = self._header.tensors
        held = (name if name in tensors else merged_into(name)[0] for name in names)
        found = " and ".join(f"{x} as {list(tensors[x].shape)}" for x in held if x in tensors)
        return InputError(
            f"{self._header.path} stores {found or f'{names[0]} in another shape'}, but its "
            f"metadata implies {implied}."
        )


def _matrix(name: str, view: View) -> Iterator[tuple[str, Entry]]:
    yield f"{name}.ggml_{view.type}" if view.is_packed else f"{name}.weight", view.entry
    if view.input_order:
        yield f"{name}.input_order", view.input_order


def split_declared(name: str) -> tuple[int | None, str]:
    """The layer of one of the model's weights, and its name in `Sources`."""
    return _split(_DECLARED, name)


def merged_into(name: str) -> tuple[str, int]:
    """The name is empty if no tensor may hold this one."""
    layer, own = _split(_STORED, name)
    module, suffix = _split_suffix(own)
    merged, place = _MERGED.get(module, ("", 0))
    return merged and f"blk.{layer}.{merged}{suffix}", place


def _split(pattern: re.Pattern[str], name: str) -> tuple[int | None, str]:
    """The layer, and the name within it."""
    match = pattern.fullmatch(name)
    assert match is not None
    return int(match[1]) if match[1] else None, match[2]


def _split_suffix(name: str) -> tuple[str, str]:
    suffix = next(filter(name.endswith, _SUFFIXES), "")
    return name.removesuffix(suffix), suffix
