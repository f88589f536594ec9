"""Run the vision tower for a step's images, on the first stage."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from raysharded.layers.context import ImageRows
from raysharded.models.vision import VisionTower
from raysharded.protocol import ImageChunk

KEPT_IMAGES = 2
"""Embeddings are kept for as many tokens as this many of the largest images have."""


class ImageEncoder:
    """It keeps the latest embeddings, since a prompt's chunks may each have a part of one image."""

    def __init__(self, tower: VisionTower, device: torch.device) -> None:
        self.tower, self._device = tower, device
        self._kept: dict[bytes, Tensor] = {}
        """By digest, the longest unused first."""

    def embed(self, chunks: list[ImageChunk]) -> ImageRows:
        rows = np.concatenate([np.arange(each.row, each.row + each.length) for each in chunks])
        # Copies, so that an image that is forgotten meanwhile frees its memory.
        parts = [self._encode(x)[x.offset : x.offset + x.length].clone() for x in chunks]
        return ImageRows(torch.from_numpy(rows).to(self._device), torch.cat(parts))

    def _encode(self, image: ImageChunk) -> Tensor:
        kept = self._kept
        if (embeddings := kept.pop(image.digest, None)) is None:
            pixels = np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, 3)
            embeddings = self.tower(torch.tensor(pixels, device=self._device))
        kept[image.digest] = embeddings
        while sum(map(len, kept.values())) > KEPT_IMAGES * self.tower.image_format.max_tokens:
            del kept[next(iter(kept))]
        return embeddings
