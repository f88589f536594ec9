"""The weights that propose draft tokens: a checkpoint's MTP layer, or a small model. They are
checked, planned and loaded apart from the model, and only the last stage has them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from raysharded.checkpoint.formats.base import Format
from raysharded.checkpoint.formats.settings import Settings
from raysharded.checkpoint.quantize import Quantization
from raysharded.checkpoint.storage import Storage
from raysharded.checkpoint.survey import survey_part
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.config import RANDOM_FORMATS
from raysharded.errors import InputError
from raysharded.models.decoder import Decoder
from raysharded.models.mtp import MtpModel
from raysharded.models.spec import ModelSpec
from raysharded.tokenization.tokenizer import Tokenizer

DRAFT_HEAD = Quantization("int4", 128)
"""Drafts go through a copy of the head in this form, unless the head is held packed anyway."""

_DENSE = Quantization("none", 0)
_VOCABULARY_SLACK = 0.01
"""Models of one family differ in a few added tokens, and in their padding."""


@dataclass(frozen=True)
class Drafter:
    spec: ModelSpec
    storage: Storage
    files: TensorFiles | None = field(default=None, compare=False)
    """With only what the last stage must fetch for it. None for random weights."""

    @property
    def is_mtp(self) -> bool:
        return isinstance(self.spec.model, MtpModel)

    @property
    def layers(self) -> range:
        return range(self.spec.num_layers)

    @classmethod
    def declared(cls, spec: ModelSpec, settings: Settings) -> Drafter:
        """For when its tensors are not read."""
        if settings.method:
            return cls(spec, Storage.declared(spec, settings))
        return cls(spec, Storage.quantized(spec, _DENSE))

    def surveyed(self, files: TensorFiles, settings: Settings, embedding: TensorFiles) -> Drafter:
        """An MTP layer among a checkpoint's `files`. It also needs the target's `embedding`."""
        files, formats = survey_part(self.spec, files, settings)
        files = replace(files, entries=files.entries | embedding.entries)
        return Drafter(self.spec, self._stored_as(formats), files)

    def _stored_as(self, formats: dict[str, Format]) -> Storage:
        if any(each.encoding for each in formats.values()):
            return Storage.found(self.spec, formats)
        return Storage.quantized(self.spec, _DENSE)

    def beside(self, target: Storage) -> Drafter:
        """With its dense weights quantized as the target's are while loading."""
        storage = self.storage
        if storage.method == "none" and target.quantization:
            storage = Storage.quantized(self.spec, target.quantization)
        elif self.files is None and target.method in RANDOM_FORMATS and storage.method == "none":
            storage = Storage.random(self.spec, target.method)
        if target.packs_rest:
            storage = storage.with_rest_packed(self.spec)
        return replace(self, storage=storage)

    def fetched(self) -> Drafter:
        """With its files on this node."""
        return replace(self, files=self.files and self.files.fetch_tensors(self.files.entries))


def check_draft_model(name: str, draft: ModelSpec, target: ModelSpec) -> None:
    if target.max_draft_tokens == 0:
        raise InputError(
            "This model's recurrent layers run on transformers, and cannot take a draft token "
            "back. Leave --draft-model out."
        )
    if all(cache.window for cache in target.paged_caches):
        raise InputError(
            "--draft-model needs a model with some attention over the whole context, whose KV "
            "blocks it shares. This one has none."
        )
    if not isinstance(draft.model, Decoder) or draft.recurrent_caches:
        kind = "has recurrent layers" if draft.recurrent_caches else "runs on transformers' layers"
        raise InputError(
            f"--draft-model {name} {kind}, so it cannot draft. Use a model with attention in "
            "every layer, of a family such as Llama, Mistral, Qwen2 or Qwen3."
        )
    if abs(draft.vocab_size - target.vocab_size) > _VOCABULARY_SLACK * target.vocab_size:
        raise _other_tokenizer(
            name, f"it has {draft.vocab_size} tokens, and the model {target.vocab_size}"
        )


def check_draft_tokenizer(name: str, draft: Tokenizer, target: Tokenizer) -> None:
    added = {*draft.added_tokens.values(), *target.added_tokens.values()}
    for token in range(min(draft.size, target.size)):
        if token not in added and (own := draft.piece(token)) != target.piece(token):
            raise _other_tokenizer(
                name, f"its token {token} is {own!r}, and the model's {target.piece(token)!r}"
            )


def _other_tokenizer(name: str, difference: str) -> InputError:
    return InputError(
        f"--draft-model {name} has another tokenizer: {difference}. Use a smaller model of the "
        "same family."
    )
