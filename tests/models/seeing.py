"""A tiny Qwen3.5 that takes images in a chat, and what transformers makes of one."""

import io

import torch
from PIL import Image
from transformers import Qwen2VLImageProcessorPil

from raysharded.config import LoadOptions
from raysharded.launch import Launcher
from tests import scripted, support
from tests.models import test_qwen_vision as qwen
from tests.models.vision import random_pixels

SPECIAL = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text or '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{% endfor %}:"
)
NEW_TOKENS = 6
LETTERS = dict.fromkeys(support.byte_tokens("abcdefghijklmnopqrstuvwxyz"), 50)


def png(seed, size=(45, 70)):
    file = io.BytesIO()
    Image.fromarray(random_pixels(size, seed)).save(file, "PNG")
    return file.getvalue()


def save_model(folder, template=TEMPLATE, markers=(), special=()):
    """Also gives transformers' model."""
    first = len(support.VOCABULARY) + len(markers)
    ids = dict(zip(qwen.TOKENS, range(first, first + 4), strict=True))
    support.save_tokenizer(folder)
    scripted.extend_tokenizer(folder, template, markers, [*SPECIAL, *special])
    return folder, qwen.save_with_processor(folder, qwen.multimodal("qwen3_5", qwen.DENSE) | ids)


def expected(folder, oracle, data, around=("", ":")):
    """Its greedy answer in `LETTERS` to the image and the question "what", between those texts."""
    tokenizer = Launcher(LoadOptions(model=folder)).checkpoint.tokenizer
    processor = Qwen2VLImageProcessorPil(patch_size=4, **qwen.PROCESSOR)
    inputs = processor([Image.open(io.BytesIO(data))], return_tensors="pt")
    pads = SPECIAL[0] * (int(inputs["image_grid_thw"].prod()) // 4)
    prompt = tokenizer.encode(f"{SPECIAL[2]}{pads}{SPECIAL[3]}what".join(around), False)
    ids, letters = torch.tensor([prompt]), torch.tensor(list(LETTERS))
    for _ in range(NEW_TOKENS):
        types = (ids == tokenizer.added_tokens[SPECIAL[0]]).long()
        given = {"input_ids": ids, "mm_token_type_ids": types, **inputs}
        logits = oracle(**{k: v.to(oracle.device) for k, v in given.items()}).logits[0, -1]
        ids = torch.cat([ids, letters[logits.cpu()[letters].argmax()].view(1, 1)], 1)
    return tokenizer.decode(ids[0, len(prompt) :].tolist())
