"""An image's place in a prompt, and each family's sizes and tokens for it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Protocol

MAX_IMAGE_TOKENS = 4096
"""A larger image is scaled down. The tower's memory is planned for this many."""

Channels = tuple[float, float, float]


@dataclass(frozen=True)
class PromptImage:
    start: int
    """The position of the first token whose embedding the image replaces."""
    length: int
    """In tokens."""
    height: int
    width: int
    pixels: bytes = field(repr=False)
    """RGB, row by row, already resized for the vision tower."""
    digest: bytes
    """A strong hash of the size and the pixels."""

    @property
    def stop(self) -> int:
        return self.start + self.length


class ImageFormat(Protocol):
    """How a model takes images. It can be hashed and pickled, and imports no torch."""

    @property
    def placeholder(self) -> int:
        """The token that a template writes once for each image."""

    @property
    def max_tokens(self) -> int:
        """Of one image."""

    @property
    def mean(self) -> Channels:
        """transformers' `pixel_values` are `(byte / 255 - mean) / std`."""

    @property
    def std(self) -> Channels: ...

    def resize(self, height: int, width: int) -> tuple[int, int]:
        """The size at which the tower reads such an image."""

    def tokens(self, height: int, width: int) -> tuple[list[int], range]:
        """For a resized image: what replaces the placeholder, and which of those it embeds."""


@dataclass(frozen=True)
class QwenImageFormat:
    """An image keeps about its own size, within limits. The template writes its delimiters."""

    placeholder: int
    token_side: int = 32
    """A token stands for a square of this many pixels a side."""
    min_pixels: int = 2**16
    max_pixels: int = 2**24
    mean: Channels = (0.5, 0.5, 0.5)
    std: Channels = (0.5, 0.5, 0.5)

    @property
    def max_tokens(self) -> int:
        return max(1, min(self.max_pixels // self.token_side**2, MAX_IMAGE_TOKENS))

    def resize(self, height: int, width: int) -> tuple[int, int]:
        side = self.token_side
        most = min(self.max_pixels, MAX_IMAGE_TOKENS * side**2)
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > most:
            shrink = math.sqrt(height * width / most)
            rows, columns = int(height / shrink / side), int(width / shrink / side)
        elif rows * columns * side**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            rows, columns = math.ceil(height * grow / side), math.ceil(width * grow / side)
        return _within(rows, columns, self.max_tokens, side)

    def tokens(self, height: int, width: int) -> tuple[list[int], range]:
        count = height * width // self.token_side**2
        return [self.placeholder] * count, range(count)


@dataclass(frozen=True)
class Gemma4ImageFormat:
    """An image is scaled up or down until it nearly fills `max_tokens`."""

    placeholder: int
    begin_token: int
    end_token: int
    token_side: int = 48
    max_tokens: int = 280
    mean: Channels = (0.0, 0.0, 0.0)
    std: Channels = (1.0, 1.0, 1.0)

    def resize(self, height: int, width: int) -> tuple[int, int]:
        side = self.token_side
        scale = math.sqrt(self.max_tokens * side**2 / (height * width))
        return _within(int(scale * height / side), int(scale * width / side), self.max_tokens, side)

    def tokens(self, height: int, width: int) -> tuple[list[int], range]:
        count = height * width // self.token_side**2
        return [self.begin_token, *[self.placeholder] * count, self.end_token], range(1, count + 1)


def _within(rows: int, columns: int, max_tokens: int, side: int) -> tuple[int, int]:
    """A grid of tokens, in pixels. A thin image gets at least one row, and is squeezed to fit."""
    if rows > columns:
        return _within(columns, rows, max_tokens, side)[::-1]
    rows = min(max(rows, 1), max_tokens)
    return rows * side, min(max(columns, 1), max_tokens // rows) * side
