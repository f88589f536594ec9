"""How a checkpoint wants its images resized and normalized."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, PositiveInt, ValidationError

from raysharded.checkpoint.locate import read_json
from raysharded.errors import InputError
from raysharded.models.config import transformers_config
from raysharded.tokenization.images import (
    MAX_IMAGE_TOKENS,
    Gemma4ImageFormat,
    ImageFormat,
    QwenImageFormat,
)

PROCESSOR_KEY = "image_processor"
"""Holds the settings in processor_config.json, and in the config that is made for a GGUF model."""

_Positive = Annotated[FiniteFloat, Field(gt=0)]
_ForEachChannel = BeforeValidator(lambda x: x if isinstance(x, list | tuple) else (x,) * 3)


class _Size(BaseModel):
    shortest_edge: PositiveInt = QwenImageFormat.min_pixels
    longest_edge: PositiveInt = QwenImageFormat.max_pixels


class _Processor(BaseModel):
    """The settings of transformers' image processors. None leaves one to the family."""

    do_rescale: bool = True
    rescale_factor: _Positive = 1 / 255
    do_normalize: bool | None = None
    image_mean: Annotated[tuple[FiniteFloat, FiniteFloat, FiniteFloat], _ForEachChannel] | None = (
        None
    )
    image_std: Annotated[tuple[_Positive, _Positive, _Positive], _ForEachChannel] | None = None
    size: _Size = _Size()
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    max_soft_tokens: int = Field(Gemma4ImageFormat.max_tokens, ge=1, le=MAX_IMAGE_TOKENS)

    def normalization(
        self, family: type[QwenImageFormat | Gemma4ImageFormat], by_default: bool
    ) -> dict[str, Any]:
        """The mean and deviation that have the same effect on values from 0 to 1."""
        mean, std = self.image_mean or family.mean, self.image_std or family.std
        if not (by_default if self.do_normalize is None else self.do_normalize):
            mean, std = (0, 0, 0), (1, 1, 1)
        scale = 255 * (self.rescale_factor if self.do_rescale else 1)
        return {"mean": tuple(x / scale for x in mean), "std": tuple(x / scale for x in std)}


def read_image_format(config: dict[str, Any], folder: Path | None) -> ImageFormat:
    """For a modernized config of Qwen's or Gemma 4's that has a `vision_config`."""
    loaded, processor = transformers_config(config), _read_processor(config, folder)
    vision = loaded.vision_config
    if loaded.model_type == "gemma4":
        return Gemma4ImageFormat(
            placeholder=loaded.image_token_id,
            begin_token=loaded.boi_token_id,
            end_token=loaded.eoi_token_id,
            token_side=vision.patch_size * vision.pooling_kernel_size,
            max_tokens=processor.max_soft_tokens,
            **processor.normalization(Gemma4ImageFormat, by_default=False),
        )
    return QwenImageFormat(
        placeholder=loaded.image_token_id,
        token_side=vision.patch_size * vision.spatial_merge_size,
        min_pixels=processor.min_pixels or processor.size.shortest_edge,
        max_pixels=processor.max_pixels or processor.size.longest_edge,
        **processor.normalization(QwenImageFormat, by_default=True),
    )


def _read_processor(config: dict[str, Any], folder: Path | None) -> _Processor:
    stated, where = _find_settings(config, folder)
    if isinstance(stated, dict):
        stated = {name: value for name, value in stated.items() if value is not None}
    try:
        return _Processor.model_validate(stated)
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(map(str, problem["loc"])) or PROCESSOR_KEY
        raise InputError(
            f"{where} has an unusable {name}: {problem['msg']}. --no-vision does without it."
        ) from None


def _find_settings(config: dict[str, Any], folder: Path | None) -> tuple[Any, object]:
    """With what errors call their file. Of the two files, transformers prefers the same one."""
    if folder and PROCESSOR_KEY not in config:
        nested, flat = folder / "processor_config.json", folder / "preprocessor_config.json"
        if nested.is_file() and (stated := read_json(nested).get(PROCESSOR_KEY)):
            return stated, nested
        if flat.is_file():
            return read_json(flat), flat
    return config.get(PROCESSOR_KEY, {}), "The model's config"
