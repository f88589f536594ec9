"""Which of the GGUF files of a folder or a repository make a model, and which one was named."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from raysharded.checkpoint.discovery import has_config, has_weight_files, with_sibling_shards
from raysharded.checkpoint.formats.ggml import BLOCKS, ENCODINGS
from raysharded.checkpoint.locate import Source
from raysharded.errors import InputError
from raysharded.terminal import format_bytes

_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|BF16|FP?(?:16|32)|(?:MX|NV)FP4)(?:_[a-z0-9]+)*(?![a-z0-9])",
    re.IGNORECASE,
)
# Vision projectors and draft models are published beside the model, or in a folder named MTP.
_COMPANION = re.compile(r"mmproj|^(\.|(mtp|eagle3|dflash|dspark)-)")
_PART = re.compile(r"-\d+-of-\d+(?=\.gguf$)", re.IGNORECASE)
_UNSUPPORTED = tuple(
    kind
    for kind, (values, _) in BLOCKS.items()
    if values > 1 and kind not in ENCODINGS and kind != "Q8_K"  # Q8_K_XL holds Q8_0.
)
_MOST_FAULTS = 3
_REMARKS = (
    "fits",
    "fits with a short context",
    "fits with offloading, which is slower",
    "does not fit",
)


class Fit(IntEnum):
    FULL = 0
    SHORT = 1
    OFFLOADED = 2
    NONE = 3


class Choice(NamedTuple):
    model: str
    """What `--model` takes for it."""
    quantization: str
    """As its name says, if it does."""
    files: list[str]
    size: int

    @property
    def is_supported(self) -> bool:
        return not self.quantization.upper().removeprefix("UD-").startswith(_UNSUPPORTED)


class ChoiceError(InputError):
    """The name does not single out one GGUF model."""

    def __init__(self, problem: str, choices: list[Choice]) -> None:
        self.problem, self.choices = problem, choices
        super().__init__(self.listing())

    def __reduce__(self) -> tuple[type[ChoiceError], tuple[str, list[Choice]]]:
        return ChoiceError, (self.problem, self.choices)

    def listing(self, fit_of: Callable[[str], Fit] | None = None) -> str:
        remarks = {each.model: "not supported" for each in self.choices if not each.is_supported}
        if fit_of:
            remarks |= _fits([x.model for x in self.choices if x.model not in remarks], fit_of)
        width = max(len(choice.model) for choice in self.choices)
        rows = (
            f"  {model:{width}}  {format_bytes(size):>10}  {remarks.get(model, '')}".rstrip()
            for model, _, _, size in self.choices
        )
        return "\n".join([f"{self.problem} Name one of these:", *rows])


def _fits(models: list[str], fit_of: Callable[[str], Fit]) -> dict[str, str]:
    """A remark on each. They are in order of size, so a bisection reads only a few headers."""
    faults: dict[str, str] = {}

    @cache
    def judge(model: str) -> Fit:
        try:
            return fit_of(model)
        except InputError as error:
            faults[model] = str(error)
            raise

    while len(faults) < _MOST_FAULTS:
        sound = [model for model in models if model not in faults]
        with suppress(InputError):
            starts = [bisect_left(sound, fit, key=judge) for fit in list(Fit)[1:]]
            pairs = zip((0, *starts), _REMARKS, strict=True)
            return faults | {model: remark for start, remark in pairs for model in sound[start:]}
    return faults


def find_gguf(source: Source) -> list[str]:
    """The parts of the GGUF model that is meant. Empty if a checkpoint for transformers is."""
    tag = source.tag
    if tag and not source.on_hub:
        return with_sibling_shards(tag)
    sizes = source.sizes(".gguf")
    if tag in sizes:
        return with_sibling_shards(tag)
    choices = _choices(source, sizes)
    if not tag:
        if not choices or (has_config(source) and has_weight_files(source)):
            return []
        found, problem = choices, f"{source.name} has several GGUF models."
    elif not choices:
        raise InputError(f"{source.name} has no GGUF model, so :{tag} names nothing.")
    else:
        found = _matching(choices, tag)
        problem = f"{source.name} has {'several models in' if found else 'no'} {tag}."
    if len(found) != 1:
        raise ChoiceError(problem, found or choices)
    return found[0].files


def _choices(source: Source, sizes: dict[str, int]) -> list[Choice]:
    """The smallest first."""
    sets = {_PART.sub("", file): file for file in sorted(sizes, reverse=True)}
    labels = {file: _quantization(name) for name, file in sets.items()}
    labels = {file: label for file, label in labels.items() if _is_model(file, label)}
    uses = Counter(label.lower() for label in labels.values())
    choices = []
    for file, label in labels.items():
        tag = label if label and uses[label.lower()] == 1 else file
        model = f"{source.name}:{tag}" if source.on_hub else f"{source.name.rstrip('/')}/{file}"
        parts = with_sibling_shards(file)
        choices.append(Choice(model, label, parts, sum(sizes.get(part, 0) for part in parts)))
    return sorted(choices, key=lambda choice: (choice.size, choice.model))


def is_quantization(name: str) -> bool:
    return bool(_QUANTIZATION.fullmatch(name))


def base_name(path: str) -> str:
    """What the names of a model's quantizations, their parts and its projectors share."""
    name = _PART.sub("", path.lower().rpartition("/")[2])
    return re.sub(r"mmproj|gguf$|[^a-z0-9]", "", _QUANTIZATION.sub("", name))


def model_names(source: Source, sizes: dict[str, int]) -> set[str]:
    """The base names of the models among these files."""
    return {base_name(choice.files[0]) for choice in _choices(source, sizes)}


def _quantization(path: str) -> str:
    return ["", *_QUANTIZATION.findall(path)][-1]


def _is_model(path: str, quantization: str) -> bool:
    folder, _, name = path.lower().rpartition("/")
    is_companion = folder == "mtp" or _COMPANION.search(name)
    return not is_companion and bool(quantization or "imatrix" not in name)


def _matching(choices: list[Choice], tag: str) -> list[Choice]:
    """By its quantization, or else by whole words of its path."""
    exact = [choice for choice in choices if choice.quantization.lower() == tag.lower()]
    words = re.compile(rf"(^|[-./]){re.escape(tag)}([-./]|$)", re.IGNORECASE)
    return exact or [choice for choice in choices if any(map(words.search, choice.files))]
