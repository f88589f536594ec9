"""The models that are compared, each with the format in which it is asked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime

from raysharded.checkpoint.adapter import Adapter
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.quantize import Quantization
from raysharded.config import Template, TrainOptions
from raysharded.tokenization.prompts import PromptReader
from raysharded.training.recipe import cutoff_for


@dataclass(frozen=True)
class Candidate:
    adapter: str | None
    """None for the base model."""
    reader: PromptReader
    """Its context is the cutoff."""
    template_owner: str | None
    """The first adapter with its chat template, if that is another than the model's."""
    trained_on: Quantization | None = None

    def format_name(self, template: str) -> str:
        return (
            f"chat of {self.template_owner}"
            if template == "chat" and self.template_owner
            else template
        )


def candidates_of(
    model: Checkpoint,
    adapters: Mapping[str, Adapter],
    options: TrainOptions,
    usual: Template | None,
) -> list[Candidate]:
    """The base first. Each has the format that `finetune` would go on training it in."""
    plain = replace(model.prompts(cutoff_for(model.spec, options)), today=datetime.now())
    formats = {name: model.format_of(each.prompt_format) for name, each in adapters.items()}
    # A model without a chat template could not be asked the conversations at all.
    lent = [own for own in formats.values() if own.chat_templates]
    base = plain.adapted(lent[0]) if lent and not plain.format.chat_templates else plain
    usual = usual or ("chat" if base.format.chat_templates else "alpaca-lora")

    def candidate(name: str | None) -> Candidate:
        own = formats[name] if name else base.format
        reader = plain.adapted(own) if own.chat_templates else base
        used = replace(reader.format, instructions=options.template or own.instructions or usual)
        owners = (n for n, each in formats.items() if each.chat_templates == used.chat_templates)
        is_models = used.chat_templates == plain.format.chat_templates
        return Candidate(
            name,
            replace(reader, format=used),
            template_owner=None if is_models else next(owners),
            trained_on=adapters[name].quantization if name else None,
        )

    return [candidate(name) for name in (None, *adapters)]
