"""The vision tower in a projector file: its config, and its tensors by transformers' names."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from raysharded.checkpoint.containers import Entry
from raysharded.checkpoint.gguf.header import Header
from raysharded.checkpoint.gguf.metadata import Metadata
from raysharded.checkpoint.gguf.views import View, computed
from raysharded.checkpoint.image_format import PROCESSOR_KEY
from raysharded.errors import InputError

_STORED = re.compile(r"(?:v\.blk\.(\d+)\.)?(.+?)(\.weight|\.bias|\.(?:in|out)put_m(?:in|ax)|)")
_AUDIO = ("a.", "mm.a.")
_PATCHES, _POSITIONS = "v.patch_embd.weight", "v.position_embd.weight"
_MAX_BLOCKS = 512


class Tower(ABC):
    projector_type: ClassVar[str]
    tokens: ClassVar[dict[str, str]]
    """The text of each token whose id the config needs."""
    modules: ClassVar[dict[str, str]]
    """By the file's names, which are without a block's prefix. `{}` stands for the block."""

    def __init__(self, projector: Header, model: Header, text_config: dict[str, Any]) -> None:
        """Refuses the projector of another model."""
        self.header, self.meta = projector, Metadata(projector, "clip.vision")
        self._model, self._text_config = model, text_config
        stated = projector.get("clip.projector_type", str, "")
        if not (kind := projector.get("clip.vision.projector_type", str, stated)):
            raise InputError(f"{projector.path} is not a projector for images.")
        if kind != self.projector_type:
            raise self.foreign(f"its type is {kind!r:.40}, and {self.projector_type!r} is needed")
        self.out_size = self.meta.size("projection_dim")
        if self.out_size != (width := text_config["hidden_size"]):
            raise self.foreign(f"it is for a model of width {self.out_size}, not {width}")
        self.hidden_size = self.meta.size("embedding_length")
        self.patch_size = self.meta.size("patch_size")

    @abstractmethod
    def vision_config(self) -> dict[str, Any]: ...

    @abstractmethod
    def rearranged(self) -> dict[str, tuple[str, Entry] | None]:
        """The name and entry for each tensor that the converter did more to than rename. None is
        for one that is part of another's entry."""

    def config(self) -> dict[str, Any]:
        """transformers' config of the whole model."""
        normalization = {
            name: self.header.get_list(f"clip.vision.{name}", float, int) or None
            for name in ("image_mean", "image_std")
        }
        return {
            "model_type": self._text_config["model_type"].removesuffix("_text"),
            "text_config": self._text_config,
            "vision_config": self.vision_config(),
            PROCESSOR_KEY: normalization | {"do_normalize": True},
            **self._token_ids(),
        }

    def entries(self) -> dict[str, Entry]:
        """All dense, as a tower is held."""
        rearranged = self.rearranged()
        names = (name for name in self.header.tensors if not name.startswith(_AUDIO))
        found = (rearranged[name] if name in rearranged else self.renamed(name) for name in names)
        return dict(filter(None, found))

    def renamed(self, name: str) -> tuple[str, Entry]:
        match = _STORED.fullmatch(name)
        if not match or match[2] not in self.modules:
            raise InputError(
                f"{self.header.path} holds {name!r:.100}, which is not supported in a "
                f"{self.projector_type} projector."
            )
        return self.modules[match[2]].format(match[1]) + match[3], self.view(name).entry

    def view(self, name: str, *shape: int) -> View:
        """With `shape`, it must have that one."""
        if name not in self.header.tensors:
            raise InputError(f"{self.header.path} lacks {name}, which its vision tower needs.")
        view = View.of(self.header, name).dense()
        if shape and view.shape != shape:
            raise InputError(
                f"{self.header.path} stores {name} as {list(view.shape)}, but its metadata implies "
                f"{list(shape)}."
            )
        return view

    def patch_weights(self, name: str = _PATCHES) -> View:
        return self.view(name, self.hidden_size, 3, self.patch_size, self.patch_size)

    def foreign(self, why: str) -> InputError:
        return InputError(f"{self.header.path} does not fit {self._model.path}: {why}.")

    def _token_ids(self) -> dict[str, int]:
        vocabulary = self._model.get_list("tokenizer.ggml.tokens", str)
        if absent := [text for text in self.tokens.values() if text not in vocabulary]:
            raise InputError(f"{self._model.path} has no token {absent[0]}, which images need.")
        return {key: vocabulary.index(text) for key, text in self.tokens.items()}


class QwenTower(Tower):
    projector_type = "qwen3vl_merger"
    tokens: ClassVar = {"image_token_id": "<|image_pad|>"}
    modules: ClassVar = {
        stored: f"model.visual.{name}"
        for stored, name in {
            "v.patch_embd": "patch_embed.proj",
            "v.position_embd": "pos_embed",
            "ln1": "blocks.{}.norm1",
            "attn_qkv": "blocks.{}.attn.qkv",
            "attn_out": "blocks.{}.attn.proj",
            "ln2": "blocks.{}.norm2",
            "ffn_up": "blocks.{}.mlp.linear_fc1",
            "ffn_down": "blocks.{}.mlp.linear_fc2",
            "v.post_ln": "merger.norm",
            "mm.0": "merger.linear_fc1",
            "mm.2": "merger.linear_fc2",
        }.items()
    }

    def vision_config(self) -> dict[str, Any]:
        meta = self.meta
        if any(name.startswith("v.deepstack.") for name in self.header.tensors):
            raise self.foreign("it has the DeepStack layers of Qwen3-VL")
        return {
            "depth": meta.size("block_count", most=_MAX_BLOCKS),
            "hidden_size": self.hidden_size,
            "intermediate_size": meta.size("feed_forward_length"),
            "num_heads": meta.size("attention.head_count", most=self.hidden_size),
            "patch_size": self.patch_size,
            "spatial_merge_size": meta.size("spatial_merge_size", 2),
            "out_hidden_size": self.out_size,
            "num_position_embeddings": self.view(_POSITIONS).shape[0],
        }

    def rearranged(self) -> dict[str, tuple[str, Entry] | None]:
        # The file has a 2-D convolution for each of a patch's two frames.
        frames = self.patch_weights(), self.patch_weights(second := f"{_PATCHES}.1")
        shape = (self.hidden_size, 3, 2, self.patch_size, self.patch_size)
        stacked = computed(_stack_frames, *frames, shape=shape).entry
        return {_PATCHES: ("model.visual.patch_embed.proj.weight", stacked), second: None}


class Gemma4Tower(Tower):
    projector_type = "gemma4v"
    tokens: ClassVar = {
        "image_token_id": "<|image|>",
        "boi_token_id": "<|image>",
        "eoi_token_id": "<image|>",
    }
    modules: ClassVar = {
        "mm.input_projection": "model.embed_vision.embedding_projection",
        **{f"v.std_{x}": f"model.vision_tower.std_{x}" for x in ("bias", "scale")},
    } | {
        stored: f"model.vision_tower.encoder.layers.{{}}.{name}"
        for stored, name in {
            "ln1": "input_layernorm",
            **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
            **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
            "attn_out": "self_attn.o_proj",
            "attn_post_norm": "post_attention_layernorm",
            "ln2": "pre_feedforward_layernorm",
            **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
            "ffn_post_norm": "post_feedforward_layernorm",
        }.items()
    }

    def vision_config(self) -> dict[str, Any]:
        meta, tensors = self.meta, self.header.tensors
        head_dim = self.view("v.blk.0.attn_q_norm.weight").shape[0]
        return {
            "num_hidden_layers": meta.size("block_count", most=_MAX_BLOCKS),
            "hidden_size": self.hidden_size,
            "intermediate_size": meta.size("feed_forward_length"),
            "num_attention_heads": meta.size("attention.head_count", most=self.hidden_size),
            "num_key_value_heads": self.view("v.blk.0.attn_k.weight").shape[0] // head_dim,
            "head_dim": head_dim,
            "rms_norm_eps": meta.number("attention.layer_norm_epsilon", 1e-6),
            "patch_size": self.patch_size,
            "pooling_kernel_size": meta.size("projector.scale_factor", 3),
            "position_embedding_size": math.prod(self.view(_POSITIONS).shape[1:-1]),
            "use_clipped_linears": "v.blk.0.attn_q.input_min" in tensors,
            "standardize": "v.std_bias" in tensors,
        }

    def rearranged(self) -> dict[str, tuple[str, Entry] | None]:
        # The file has a convolution, where transformers has a linear over rows, columns, channels.
        shape = (self.hidden_size, self.patch_size**2 * 3)
        linear = computed(_channels_last, self.patch_weights(), shape=shape).entry
        embedder = "model.vision_tower.patch_embedder"
        return {
            _PATCHES: (f"{embedder}.input_proj.weight", linear),
            _POSITIONS: (f"{embedder}.position_embedding_table", self.view(_POSITIONS).entry),
        }

    def renamed(self, name: str) -> tuple[str, Entry]:
        declared, entry = super().renamed(name)
        if name.endswith(("_min", "_max")):  # GGUF has no scalars.
            return declared, self.view(name, 1).entry.row(0)
        return declared.replace("_proj.weight", "_proj.linear.weight"), entry


TOWERS: dict[str, type[Tower]] = {
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen4exp"), QwenTower),
    "gemma4": Gemma4Tower,
}
"""By the language model's `general.architecture`."""


def _stack_frames(*frames: Tensor) -> Tensor:
    return torch.stack(frames, 2)


def _channels_last(weights: Tensor) -> Tensor:
    return weights.movedim(1, -1)
