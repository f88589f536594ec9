"""Image files to prompts, against transformers' processors."""

import base64
import io
import json
import pickle
import random
import struct
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image as pil
from PIL import ImageFile, ImageOps
from transformers.models.gemma4 import image_processing_pil_gemma4 as gemma4
from transformers.models.gemma4.processing_gemma4 import Gemma4Processor
from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as qwen
from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor

from raysharded.chat import images
from raysharded.chat.images import from_base64, from_file, from_pil, from_url, place_images
from raysharded.chat.messages import Image
from raysharded.checkpoint.image_format import read_image_format
from raysharded.errors import InputError, TooLongError
from raysharded.tokenization.images import MAX_IMAGE_TOKENS, Gemma4ImageFormat, QwenImageFormat
from raysharded.tokenization.prompts import PromptReader

BEGIN, IMAGE, END = b"<i>"
QWEN = {"model_type": "qwen3_5", "image_token_id": IMAGE}
GEMMA = {"model_type": "gemma4", "image_token_id": IMAGE, "vision_config": {}}
GEMMA |= {"boi_token_id": BEGIN, "eoi_token_id": END}
UNSCALED = QwenImageFormat(IMAGE, token_side=1, min_pixels=1)


def noise(width=40, height=24, mode="RGB"):
    data = random.Random(width).randbytes(width * height * len(mode))
    return pil.frombytes(mode, (width, height), data)


def saved(image, kind="PNG", **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return Image(file.getvalue())


def claiming(width, height):
    """A small PNG whose header says otherwise."""
    data = saved(noise()).data
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return Image(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def place(*files, image_format=UNSCALED, context=2**20, room=1):
    """Each image follows an `a`, and a `z` ends the prompt."""
    reader = PromptReader(None, 256, context, images=image_format)
    return place_images(reader, list(b"ai" * len(files) + b"z"), files, room)


def array(image):
    return np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, 3)


def seen(file):
    [image] = place(file)[1]
    return array(image)


def normalized(image, image_format):
    return ((array(image) / 255 - image_format.mean) / image_format.std).transpose(2, 0, 1)


def assert_placed(tokens, placed, replacements):
    assert bytes(tokens).decode() == "".join(f"a{each}" for each in replacements) + "z"
    embedded = [index for image in placed for index in range(image.start, image.stop)]
    assert embedded == [index for index, token in enumerate(tokens) if token == IMAGE]


@pytest.mark.parametrize(
    "settings",
    [
        {"size": {"shortest_edge": 2**12, "longest_edge": 2**16}},
        {"min_pixels": 2**14, "max_pixels": 2**15, "image_mean": 0.5, "image_std": 0.25},
        {"do_normalize": False, "rescale_factor": 0.01},
    ],
)
def test_qwen_as_transformers(tmp_path, settings):
    theirs = qwen.Qwen2VLImageProcessorPil(patch_size=16, **settings)
    theirs.save_pretrained(tmp_path)
    ours = read_image_format(QWEN, tmp_path)
    originals = [noise(33, 20), noise(200, 150), noise(301, 640)]
    tokens, placed = place(*map(saved, originals), image_format=ours)

    expected = theirs(originals, return_tensors="np")
    processor = SimpleNamespace(image_processor=theirs, image_token="i")
    texts = [Qwen3VLProcessor.replace_image_token(processor, expected, n) for n in range(3)]
    assert_placed(tokens, placed, texts)
    patches = [theirs.patchify(normalized(image, ours), 16, 2, 2)[0] for image in placed]
    assert np.abs(np.concatenate(patches) - expected["pixel_values"]).max() < 1e-5


@pytest.mark.parametrize(
    "settings", [{}, {"max_soft_tokens": 70, "do_normalize": True, "image_std": [0.5, 1, 2]}]
)
def test_gemma4_as_transformers(tmp_path, settings):
    theirs = gemma4.Gemma4ImageProcessorPil(**settings)
    (tmp_path / "processor_config.json").write_text(
        json.dumps({"image_processor": json.loads(theirs.to_json_string())})
    )
    (tmp_path / "preprocessor_config.json").write_text('{"max_soft_tokens": 1120}')
    ours = read_image_format(GEMMA, tmp_path)
    originals = [noise(33, 20), noise(700, 1000), noise(900, 2)]
    tokens, placed = place(*map(saved, originals), image_format=ours)

    expected = theirs(originals)
    processor = SimpleNamespace(boi_token="<", image_token="i", eoi_token=">")
    texts = [Gemma4Processor.replace_image_token(processor, expected, n) for n in range(3)]
    assert_placed(tokens, placed, texts)
    for image, padded in zip(placed, expected["pixel_values"], strict=True):
        patches = gemma4.convert_image_to_patches(normalized(image, ours), 16)
        assert np.abs(patches - np.asarray(padded)[: len(patches)]).max() < 1e-5


def random_sizes(count):
    rng = random.Random(0)
    return [(int(2 ** rng.uniform(0, 16)), int(2 ** rng.uniform(0, 16))) for _ in range(count)]


def test_sizes_are_those_of_transformers():
    for_qwen, for_gemma = read_image_format(QWEN, None), read_image_format(GEMMA, None)
    for size in [*random_sizes(5000), (1080, 1920), (48, 80), (2048, 2048), (672, 960)]:
        assert for_gemma.resize(*size) == gemma4.get_aspect_ratio_preserving_size(
            *size, patch_size=16, max_patches=280 * 9, pooling_kernel_size=3
        )
        if max(size) <= 200 * min(size):  # transformers refuses thinner ones.
            assert for_qwen.resize(*size) == qwen.smart_resize(*size, 32, 2**16, 4096 * 32**2)


@pytest.mark.parametrize(
    ("image_format", "most"),
    [
        (QwenImageFormat(IMAGE), MAX_IMAGE_TOKENS),
        (QwenImageFormat(IMAGE, min_pixels=2**14, max_pixels=2**14), 16),
        (QwenImageFormat(IMAGE, min_pixels=2**30, max_pixels=1), 1),
        (Gemma4ImageFormat(IMAGE, BEGIN, END, max_tokens=70), 70),
    ],
)
def test_no_shape_has_more_tokens_than_are_planned_for(image_format, most):
    assert {pickle.loads(pickle.dumps(image_format))} == {image_format}
    sizes = [image_format.resize(*size) for size in [*random_sizes(2000), (4096, 4096)]]
    counts = {len(image_format.tokens(*size)[1]) for size in sizes}
    assert min(counts) >= 1
    assert max(counts) == image_format.max_tokens == most


@pytest.mark.parametrize(
    "stated", [{"image_std": [1, 0, 1]}, {"image_mean": [1, 2]}, {"max_soft_tokens": 10**9}]
)
def test_unusable_processor_settings(tmp_path, stated):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stated))
    with pytest.raises(InputError, match=f"config.json has an unusable {next(iter(stated))}"):
        read_image_format(GEMMA, tmp_path)


def test_an_image_reads_the_same_however_it_was_saved():
    palette = noise().quantize(64)
    colour, grey = palette.convert("RGB"), noise(mode="L")
    for file in (
        saved(palette),
        saved(colour.convert("RGBA")),
        saved(colour, "WEBP", lossless=True),
        saved(palette, "GIF", save_all=True, append_images=[grey]),
        saved(colour, "PNG", save_all=True, append_images=[noise()]),
        saved(colour, "WEBP", lossless=True, save_all=True, append_images=[noise()]),
        saved(colour, exif=b"II*\0damaged"),
        from_pil(colour.convert("CMYK")),
    ):
        assert np.array_equal(seen(file), colour)
    deep = pil.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    for file in (saved(grey), saved(grey.convert("LA")), saved(deep), from_pil(deep)):
        assert np.array_equal(seen(file), grey.convert("RGB"))
    flat = pil.new("RGB", (16, 16), (200, 30, 90))
    for file in (saved(flat, "JPEG", progressive=True), saved(flat.convert("CMYK"), "JPEG")):
        assert np.abs(seen(file).astype(int) - flat).max() <= 2


def test_transparency_is_shown_on_white():
    image = noise(mode="RGBA")
    expected = pil.alpha_composite(pil.new("RGBA", image.size, "white"), image).convert("RGB")
    for file in (saved(image), saved(image, "WEBP", lossless=True), from_pil(image)):
        assert np.abs(seen(file).astype(int) - expected).max() <= 1
    for mode, kind in (("P", "GIF"), ("P", "PNG"), ("L", "PNG"), ("1", "PNG"), ("I;16", "PNG")):
        assert (seen(saved(pil.new(mode, (4, 4)), kind, transparency=0)) == 255).all()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(kind):
    for orientation in range(10):
        exif = pil.Exif()
        exif[0x0112] = orientation
        file = saved(noise(), kind, exif=exif)
        opened = pil.open(io.BytesIO(file.data))
        for each in (file, from_pil(opened)):
            assert np.array_equal(seen(each), ImageOps.exif_transpose(opened))


def test_the_digest_tells_images_apart():
    image, changed = noise(), noise()
    changed.putpixel((39, 23), (0, 0, 0))
    reshaped = pil.frombytes("RGB", (24, 40), image.tobytes())
    same = saved(image, "WEBP", lossless=True)
    digests = [each.digest for each in place(*map(saved, (image, changed, reshaped)), same)[1]]
    assert len(set(digests)) == 3
    assert digests[0] == digests[-1]


def test_ways_to_give_an_image(tmp_path):
    file = saved(noise(41))
    text = base64.b64encode(file.data).decode()
    url_safe = base64.urlsafe_b64encode(file.data).decode().rstrip("=")
    for each in (text, url_safe, base64.encodebytes(file.data).decode(), text.replace("+", "%2B")):
        assert from_url(f"DATA:image/jpeg;charset=utf-8;base64,{each}") == file
    assert from_base64(text) == file
    (path := tmp_path / "photo").write_bytes(file.data)
    assert from_file(path) == file

    for url in ("https://example.invalid/a.png", path.as_uri(), str(path), text, "data:,a", ""):
        with pytest.raises(InputError, match="fetches no URL"):
            from_url(url)
    for each in ("not base64!", "abcde", "é"):
        with pytest.raises(InputError, match="not valid base64"):
            from_base64(each)
    with pytest.raises(InputError, match=r"Cannot read .*absent: No such file"):
        from_file(tmp_path / "absent")
    with pytest.raises(InputError, match=r"test_images\.py is not a PNG"):
        from_file(__file__)


def test_other_formats_are_refused():
    others = [saved(noise(), kind) for kind in ("BMP", "TIFF", "EPS")]
    for file in (*others, Image(b""), Image(b"<svg/>")):
        with pytest.raises(InputError, match="Image 2 is not a PNG, JPEG, WebP or GIF"):
            place(saved(noise()), file)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_damaged_files(kind):
    data, rng, refused = saved(noise(), kind).data, random.Random(0), 0
    for stop in range(1, len(data) - 32, 37):
        with pytest.raises(InputError, match="Image 1 is"):
            place(Image(data[:stop]))
    for _ in range(150):
        changed = bytearray(data)
        changed[int(len(data) ** rng.random())] ^= rng.randrange(1, 256)
        try:
            [image] = place(Image(bytes(changed)))[1]
            assert len(image.pixels) == 3 * image.length
        except InputError:
            refused += 1
    assert refused


def test_limits_are_checked_before_anything_is_decoded(monkeypatch):
    small, turned = saved(noise()), saved(noise(), "JPEG", exif=pil.Exif())
    real = QwenImageFormat(IMAGE)
    cases = {
        "has 8,192 x 4,097 pixels. It may have up to 33,554,432": [claiming(8192, 4097)],
        "Image 2 has 10,000 x 10,000 pixels": [turned, claiming(10**4, 10**4)],
        "too many pixels": [claiming(2**31 - 1, 2**31 - 1)],
        "up to 65,535 a side": [claiming(1, 2**16)],
        "256 images, and this has 257": [small] * 257,
        "in all, and the most is 268,435,456": [claiming(8192, 4096)] * 9,
        "after resizing, and the most is 67,108,864": [claiming(2048, 2048)] * 17,
    }
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    for message, files in cases.items():
        with pytest.raises(InputError, match=message):
            place(*files, image_format=real)
    with pytest.raises(TooLongError, match="resulted in 962 tokens, and 5 more must fit"):
        place(small, context=966, room=5)


def test_a_large_jpeg_is_decoded_at_half_size(monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 2000)
    smooth = pil.linear_gradient("L").resize((64, 48)).convert("RGB")
    assert np.abs(seen(saved(smooth, "JPEG")).astype(int) - smooth).max() <= 8
    with pytest.raises(InputError, match="up to 2,000"):
        place(saved(smooth))
    with pytest.raises(InputError, match="up to 4,000"):
        place(saved(noise(64, 64), "JPEG"))


def test_images_need_a_model_and_a_template_that_take_them():
    file, reader = saved(noise()), PromptReader(None, 256, 4096, images="It has no tower.")
    assert place_images(reader, [1, 2], []) == ([1, 2], ())
    with pytest.raises(InputError, match="It has no tower"):
        place_images(reader, [IMAGE], [file])
    for tokens in ([1], [IMAGE, IMAGE]):
        with pytest.raises(InputError, match=f"made a place for {tokens.count(IMAGE)}"):
            place_images(PromptReader(None, 256, 4096, images=UNSCALED), tokens, [file])
