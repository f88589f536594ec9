"""A checkpoint's vision tower. It is checked, planned and loaded apart from the language model."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from raysharded.checkpoint.formats.base import Format
from raysharded.checkpoint.formats.settings import Settings
from raysharded.checkpoint.image_format import read_image_format
from raysharded.checkpoint.loader import FileWeights
from raysharded.checkpoint.storage import Storage
from raysharded.checkpoint.survey import survey_tensors
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.errors import InputError, summary
from raysharded.layers.weights import load_weights
from raysharded.models.config import transformers_config
from raysharded.models.spec import ModelSpec
from raysharded.models.vision import BuildTower, VisionTower


class NoTowerError(InputError):
    """The checkpoint is for text only, which is no fault of it."""


@dataclass(frozen=True)
class Vision:
    tower: VisionTower
    """Without weights."""
    files: TensorFiles | None = field(default=None, compare=False)
    """With only its own tensors, once those have been seen."""
    formats: dict[str, Format] = field(default_factory=dict, compare=False)
    """Of its matrices that are stored packed. They are held dense."""

    @classmethod
    def declared(cls, build: BuildTower, config: dict[str, Any], folder: Path | None) -> Vision:
        """`folder` has the image processor's settings."""
        try:
            image_format, loaded = read_image_format(config, folder), transformers_config(config)
            for token in image_format.tokens(*image_format.resize(1, 1))[0]:
                if not 0 <= token < loaded.text_config.vocab_size:
                    raise ValueError(f"the token {token} for images is not in the vocabulary")
            return cls(build(loaded, image_format))
        except InputError:
            raise
        except Exception as error:  # transformers validates with exceptions of many kinds.
            raise InputError(f"The vision tower cannot be used: {summary(error)}.") from None

    @property
    def max_tokens(self) -> int:
        """Of one image."""
        return self.tower.image_format.max_tokens

    def surveyed(self, files: TensorFiles, settings: Settings) -> Vision:
        """`files` may have other tensors too."""
        own = {k: entry for k, entry in files.entries.items() if k.startswith(self.tower.prefixes)}
        if not own:
            raise NoTowerError("This checkpoint has no vision tower, so it takes no images.")
        files, formats = survey_tensors(self.tower.tensors(), replace(files, entries=own), settings)
        return Vision(self.tower, files, formats)

    def fetched(self) -> Vision:
        """With its files on this node."""
        return replace(self, files=self.files and self.files.fetch_tensors(self.files.entries))

    def loaded(self, spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> VisionTower:
        assert self.files is not None
        tower, storage = copy.deepcopy(self.tower), Storage(self.formats, method="", label="")
        load_weights(tower, FileWeights(self.files, spec, storage, device, dtype))
        return tower
