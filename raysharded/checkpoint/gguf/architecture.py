"""How one of llama.cpp's architectures maps onto a family. The defaults suit most decoders."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from raysharded.checkpoint.gguf.header import Header
from raysharded.checkpoint.gguf.metadata import Metadata
from raysharded.checkpoint.gguf.rotary import (
    DIVISORS,
    LONGEST_CONTEXT,
    read_divisors,
    rope_parameters,
)
from raysharded.checkpoint.gguf.views import ShapeError, Swapped, View, joined
from raysharded.errors import InputError
from raysharded.layers.moe import MAX_EXPERTS
from raysharded.layers.row_orders import RowOrder
from raysharded.models.config import head_dim_of

MAX_HEAD_DIM = 2**12
_MAX_LAYERS = 512  # llama.cpp's own limit.
_MAX_VOCABULARY = 2**24


class Converted:
    """The tensors that the converter made of one of the model's. `undo` makes that one again."""

    def __init__(self, *names: str, undo: Callable[..., View] | None = None) -> None:
        self.names, self.undo = names, undo


class Permuted(Converted):
    """The converter only moved rows and columns, so it can do the same to an adapter.

    The model's rows are those of the tensors one after another, taken in the order `rows`. The
    tensors have equally many, unless `last_rows` says how many the second of two has.
    """

    def __init__(
        self,
        *names: str,
        rows: RowOrder | None = None,
        columns: Swapped | None = None,
        last_rows: int = 0,
    ) -> None:
        super().__init__(*names, undo=self._undo)
        self.rows, self.columns, self.last_rows = rows, columns, last_rows

    def _undo(self, *views: View) -> View:
        if not self.last_rows and len({view.shape for view in views}) > 1:
            raise ShapeError
        view = joined(*views)
        view = view.reordered(self.rows) if self.rows else view
        return view.columns_reordered(self.columns) if self.columns else view


Sources = dict[str, str | Converted | View]
"""By the model's name for a module or tensor. Names are without the layer's prefix on both sides.
`.weight` and `.bias` carry over, and `{}` stands for an expert."""


def mlp(prefix: str, suffix: str = "", names: tuple[str, ...] = ()) -> Sources:
    """A gated MLP, or experts."""
    parts = ("gate", "up", "down")
    names = names or tuple(f"{part}_proj" for part in parts)
    return {f"{prefix}.{x}": f"ffn_{part}{suffix}" for x, part in zip(names, parts, strict=True)}


class Architecture:
    names: ClassVar[tuple[str, ...]] = ()
    """The values of `general.architecture` under which the registry lists it."""
    model_types: ClassVar[tuple[str, ...]] = ()
    """Those of transformers that the converter writes under the first name."""
    merged_by_default: ClassVar[tuple[str, ...]] = ()
    """Tensors that hold several linears, which the converter writes without being asked."""
    ignores_lora: ClassVar[tuple[str, ...]] = ()
    """Tensors for which llama.cpp loads an adapter, and never applies it."""

    @classmethod
    def metadata_for(cls, config: Any) -> dict[str, int]:
        """The keys that `sources` depends on, from transformers' text config."""
        return {
            "block_count": config.num_hidden_layers,
            "embedding_length": config.hidden_size,
            "attention.head_count": config.num_attention_heads,
            "attention.key_length": head_dim_of(config),
        }

    def __init__(self, header: Header, name: str) -> None:
        self.header, self.name, self.meta = header, name, Metadata(header, name)
        self.num_blocks = self.meta.size("block_count", most=_MAX_LAYERS)
        """Layers for multi-token prediction included."""
        self.num_layers = self.num_blocks - self.meta.size(
            "nextn_predict_layers", 0, least=0, most=self.num_blocks - 1
        )
        self.hidden_size = self.meta.size("embedding_length")
        self.num_heads = self.meta.size("attention.head_count", most=self.hidden_size)
        self.head_dim = self.meta.size(
            "attention.key_length", self.hidden_size // self.num_heads, most=MAX_HEAD_DIM
        )

    def config(self) -> dict[str, Any]:
        """transformers' config."""
        raise NotImplementedError

    def sources(self) -> Sources:
        return {
            "embed_tokens": "token_embd",
            "norm": "output_norm",
            "lm_head": "output",
            "input_layernorm": "attn_norm",
            "post_attention_layernorm": "ffn_norm",
            **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
            **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
            "self_attn.o_proj": "attn_output",
            **mlp("mlp"),
            "mlp.gate": "ffn_gate_inp",
            **mlp("mlp.experts.{}", "_exps"),
        }

    def is_unused(self, layer: int | None, name: str) -> bool:
        """Whether a tensor of the file may go unread."""
        if layer is None:
            return name == DIVISORS
        # The scales are for a cache or activations in 8 bits.
        is_scale = name.endswith((".k_scale", ".v_scale", ".input_scale"))
        return is_scale or self.num_layers <= layer < self.num_blocks

    def has(self, *names: str) -> bool:
        """Whether any layer has any of these tensors."""
        layers, tensors = range(self.num_layers), self.header.tensors
        return any(f"blk.{layer}.{name}" in tensors for layer in layers for name in names)

    def shape_of(self, name: str) -> tuple[int, ...]:
        if name not in self.header.tensors:
            raise self.lacks(name)
        return self.header.tensors[name].shape

    def lacks(self, name: str) -> InputError:
        return InputError(
            f"{self.header.path} lacks {name}, which a {self.name} model with its metadata needs."
        )

    def decoder_config(self) -> dict[str, Any]:
        """What every family has."""
        if (vocab_size := self.shape_of("token_embd.weight")[0]) > _MAX_VOCABULARY:
            raise InputError(f"{self.header.path} claims a vocabulary of {vocab_size:,} tokens.")
        return {
            "vocab_size": vocab_size,
            "hidden_size": self.hidden_size,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self.num_heads,
            "max_position_embeddings": self.meta.size("context_length", most=LONGEST_CONTEXT),
            "tie_word_embeddings": "output.weight" not in self.header.tensors,
            # The tokenizer has them. transformers would fill in another model's.
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
            **({"num_mtp_layers": mtp} if (mtp := self.num_blocks - self.num_layers) else {}),
        }

    def llama_config(self, partial_rotary: bool = False) -> dict[str, Any]:
        """What families with RMS norms and grouped-query attention have."""
        meta, head_dim = self.meta, self.head_dim
        meta.choice("attention.value_length", head_dim)
        rotary_dim = meta.size("rope.dimension_count", head_dim, least=2, most=head_dim)
        rotary = rope_parameters(meta, read_divisors(self.header, rotary_dim // 2))
        if partial_rotary:
            # transformers rounds the product down.
            exact = int(head_dim * (rotary_dim / head_dim)) == rotary_dim
            rotary["partial_rotary_factor"] = (rotary_dim + (0 if exact else 0.5)) / head_dim
        else:
            meta.choice("rope.dimension_count", head_dim)
        return self.decoder_config() | {
            "num_key_value_heads": meta.size("attention.head_count_kv", self.num_heads),
            "head_dim": head_dim,
            "rms_norm_eps": meta.number("attention.layer_norm_rms_epsilon"),
            "rope_parameters": rotary,
        }

    def experts_config(self, count_key: str, width_key: str) -> dict[str, Any]:
        """Families differ in their names for the number of experts and for their width."""
        meta = self.meta
        count = meta.size("expert_count", most=MAX_EXPERTS)
        width = "expert_feed_forward_length"
        return {
            count_key: count,
            width_key: meta.size(width if width in meta else "feed_forward_length"),
            "num_experts_per_tok": meta.size("expert_used_count", most=count),
        }

    def layer_flags(self, key: str, period: int) -> list[bool]:
        """An array of flags or, without one, true for all but every `period`th layer."""
        if self.meta.is_array(key):
            return [*map(bool, self.meta.sizes(key, self.num_layers, most=1))]
        return [(layer + 1) % period > 0 for layer in range(self.num_layers)]
