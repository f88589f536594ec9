"""The tensors that transformers would save for a model, and where our weights lie in them."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from raysharded.checkpoint.containers import Entry
from raysharded.checkpoint.formats.settings import Settings
from raysharded.checkpoint.locate import Source
from raysharded.checkpoint.survey import survey
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.export.shards import whole
from raysharded.models.spec import ModelSpec
from raysharded.models.transformers.build import build


class Layout:
    def __init__(self, config: dict[str, Any], spec: ModelSpec, tied: bool) -> None:
        """`tied` is whether the head is to be the embedding."""
        model = build(config, "eager", torch.bfloat16)
        self.class_name = type(model).__name__
        ties = model.all_tied_weights_keys
        others = {name for name, source in ties.items() if spec.head_weight not in (name, source)}
        self.states_tie = None if others else tied
        """The config's flag, unless it must stay as it is because it ties other tensors too.
        transformers then unties a head that differs."""
        omitted = {*ties, spec.head_weight} - {*ties.values()} if tied else others
        state = {name: x.to("meta") for name, x in model.state_dict().items()}
        self.shapes = {name: x.shape for name, x in state.items()}
        """Of all tensors, by their names in memory and in files."""
        saved = revert_weight_conversion(
            model, {n: x for n, x in state.items() if n not in omitted}
        )
        self.shapes |= {name: x.shape for name, x in saved.items()}
        self.tensors = saved
        """On the meta device, by their names in files."""
        entries = {name: whole(name, x) for name, x in saved.items()}
        files = TensorFiles(Source(self.class_name, Path()), entries, {})
        self.places: dict[str, Entry] = survey(
            replace(spec, tied=tied), files, Settings()
        ).files.entries
        """By the names that `spec` declares. They are the views that the loader would read."""
