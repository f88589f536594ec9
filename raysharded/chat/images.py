"""From an image file to its pixels and its tokens in a prompt."""

from __future__ import annotations

import base64
import hashlib
import io
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from PIL import ExifTags, UnidentifiedImageError
from PIL import Image as pil

from raysharded.chat.messages import Image
from raysharded.config import existing_path
from raysharded.errors import InputError, summary
from raysharded.tokenization.images import PromptImage
from raysharded.tokenization.prompts import PromptReader

MAX_IMAGES = 256
MAX_FILE_BYTES = 128 * 2**20
MAX_SIDE = 2**16 - 1
MAX_PIXELS = 2**25
"""Of one image. A JPEG may have twice as many, and is then decoded at half its width and height."""
MAX_DECODED_PIXELS = 2**28
"""Of a request's files together, which bounds the time to decode them."""
MAX_RESIZED_PIXELS = 2**26
"""Of a request's images after resizing, which it holds until it ends."""

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")
# By EXIF orientation.
_MIRRORS = {
    2: pil.Transpose.FLIP_LEFT_RIGHT,
    3: pil.Transpose.ROTATE_180,
    4: pil.Transpose.FLIP_TOP_BOTTOM,
}
_QUARTER_TURNS = {
    5: pil.Transpose.TRANSPOSE,
    6: pil.Transpose.ROTATE_270,
    7: pil.Transpose.TRANSVERSE,
    8: pil.Transpose.ROTATE_90,
}


def from_base64(data: str) -> Image:
    """In either alphabet, with or without padding and line breaks."""
    try:
        return Image(base64.b64decode(_padded(data.translate(_URL_SAFE)), validate=True))
    except ValueError:
        raise InputError("An image's data is not valid base64.") from None


def from_url(url: str) -> Image:
    header, _, data = url.partition(",")
    header = header.strip().lower()
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise InputError(
            "The server fetches no URL and opens no file. Send the image itself, as "
            "data:image/png;base64,..."
        )
    return from_base64(unquote(data))


def from_file(path: str | os.PathLike[str]) -> Image:
    """Never for a path that a client sent."""
    try:
        with (existing_path(path) or Path(path)).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than {MAX_FILE_BYTES // 2**20} MiB. Scale it down.")
    with _opened(data, str(path)):  # Only here can an error name the file.
        return Image(data)


def from_pil(image: pil.Image) -> Image:
    file = io.BytesIO()
    with _reading("The image"):
        _check_size(image, "The image", MAX_PIXELS)
        _upright_rgb(image.copy(), _orientation(image)).save(file, "PNG", compress_level=1)
    return Image(file.getvalue())


def place_images(
    reader: PromptReader, tokens: list[int], images: Sequence[Image], room: int = 1
) -> tuple[list[int], tuple[PromptImage, ...]]:
    """Replace each placeholder with its image's tokens. Limits are checked before any decoding."""
    if not images:
        return tokens, ()
    if isinstance(image_format := reader.images, str):
        raise InputError(image_format)
    if len(images) > MAX_IMAGES:
        raise InputError(f"A request may have {MAX_IMAGES} images, and this has {len(images)}.")
    places = [index for index, token in enumerate(tokens) if token == image_format.placeholder]
    if len(places) != len(images):
        raise InputError(
            f"The messages have {len(images)} image(s), but the chat template made a place for "
            f"{len(places)}. It may not take images in such a message, or at all."
        )
    names = [f"Image {number}" for number in range(1, len(images) + 1)]
    originals = [_upright_size(*each) for each in zip(images, names, strict=True)]
    sizes = [image_format.resize(*size) for size in originals]

    expanded, spans = tokens[: places[0]], []
    for size, place, following in zip(sizes, places, [*places[1:], None], strict=True):
        replacement, embedded = image_format.tokens(*size)
        spans.append((len(expanded) + embedded.start, len(embedded)))
        expanded += replacement + tokens[place + 1 : following]
    reader.checked(expanded, room, "messages")
    _check_total(originals, MAX_DECODED_PIXELS, "")
    _check_total(sizes, MAX_RESIZED_PIXELS, " after resizing")

    placed = []
    for image, name, size, span in zip(images, names, sizes, spans, strict=True):
        pixels = _decode(image, name, *size)
        digest = hashlib.sha256(b"%d %d " % size)
        digest.update(pixels)
        placed.append(PromptImage(*span, *size, pixels, digest.digest()))
    return expanded, tuple(placed)


def _padded(text: str) -> str:
    return text + "=" * (-len(text) % 4)


def _check_total(sizes: list[tuple[int, int]], most: int, when: str) -> None:
    if (total := sum(height * width for height, width in sizes)) > most:
        raise InputError(
            f"The images have {total:,} pixels in all{when}, and the most is {most:,}. Send fewer "
            "or smaller ones."
        )


def _check_size(image: pil.Image, name: str, most: int) -> None:
    width, height = image.size
    if not 0 < width * height <= most or max(width, height) > MAX_SIDE:
        raise InputError(
            f"{name} has {width:,} x {height:,} pixels. It may have up to {most:,}, and up to "
            f"{MAX_SIDE:,} a side."
        )


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        # Pillow warns of sizes that are refused here, and of metadata that it skips.
        with warnings.catch_warnings(action="ignore"):
            yield
    except (InputError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise InputError(f"{name} is not a PNG, JPEG, WebP or GIF file.") from None
    except pil.DecompressionBombError:
        raise InputError(f"{name} has too many pixels. It may have up to {MAX_PIXELS:,}.") from None
    except Exception as error:  # Pillow's readers raise errors of many kinds.
        raise InputError(f"{name} is damaged or cut short: {summary(error)}") from None


@contextmanager
def _opened(data: bytes, name: str) -> Iterator[pil.Image]:
    """With only its header read."""
    with _reading(name), pil.open(io.BytesIO(data), formats=_FORMATS) as image:
        # MPO is a camera's JPEG with further pictures attached.
        _check_size(image, name, MAX_PIXELS * (2 if image.format in ("JPEG", "MPO") else 1))
        yield image


def _orientation(image: pil.Image) -> int:
    with suppress(Exception):  # Viewers ignore damaged metadata too.
        # The method of PNG's own class would decode the whole image.
        return int(pil.Image.getexif(image)[ExifTags.Base.Orientation])
    return 1


def _upright_size(image: Image, name: str) -> tuple[int, int]:
    with _opened(image.data, name) as opened:
        width, height = opened.size
        return (width, height) if _orientation(opened) in _QUARTER_TURNS else (height, width)


def _decode(image: Image, name: str, height: int, width: int) -> bytes:
    with _opened(image.data, name) as opened:
        if opened.width * opened.height > MAX_PIXELS:
            opened.draft(None, (opened.width // 2, opened.height // 2))
        upright = _upright_rgb(opened, _orientation(opened))
        return upright.resize((width, height), pil.Resampling.BICUBIC).tobytes()


def _upright_rgb(image: pil.Image, orientation: int) -> pil.Image:
    """Takes `image` over, and frees each full-size copy as soon as the next one is made."""

    def replace_with(successor: pil.Image) -> None:
        nonlocal image
        image.close()
        image = successor

    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip.
        values = np.asarray(image)
        grey = (values >> 8).astype(np.uint8)
        grey[values == image.info.get("transparency", -1)] = 255
        replace_with(pil.fromarray(grey))
    if image.has_transparency_data:
        replace_with(image.convert("RGBA"))
        white = pil.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        replace_with(white)
    if image.mode != "RGB":
        replace_with(image.convert("RGB"))
    if (turn := (_MIRRORS | _QUARTER_TURNS).get(orientation)) is not None:
        replace_with(image.transpose(turn))
    return image
