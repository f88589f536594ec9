"""Which of a folder's files hold the weights."""

from __future__ import annotations

import re
from pathlib import Path

from raysharded.checkpoint.containers import read_entries
from raysharded.checkpoint.locate import Source, read_json, refuse_foreign_files
from raysharded.errors import InputError

_SUFFIXES = (".safetensors", ".pt", ".bin", ".pth")
_STANDARD = ("model.safetensors", "pytorch_model.bin")
_INDEX = ".index.json"
_SHARD = re.compile(r"(.+)-(\d+)-of-(\d{1,5})(\.\w+)")
_NOT_WEIGHTS = re.compile(r"\.|adapter_|training_args|optimizer|scheduler|scaler|rng_state")
_LAYER = re.compile(r"(^|\.)(layers|h)\.\d+\.")


class NoWeightsError(InputError):
    """There is a model's folder, but nothing in it claims to be weights."""


def find_weights(source: Source, bits: int | None = None) -> tuple[Source, list[str]]:
    """With `bits`, a quantizer's file wins over the dense weights that it was made from."""
    names = source.listing()
    if source.on_hub and (bits or not _standard(source, names)):
        names = source.listing(remote=True)
    standard = _standard(source, names)
    if standard and not bits:
        return source, standard
    if loose := _loose(source, [name for name in names if name not in standard]):
        return source, loose
    if not source.on_hub and (beside := _beside(source.folder, bits)):
        return Source(str(beside), beside.parent), [beside.name]
    # An index without any of its shards is often left over, but is the best lead now.
    indexes = (_listed(source, name) for name in names if name.endswith(_INDEX))
    if files := standard or next(indexes, []):
        return source, files
    refuse_foreign_files(source, names)
    raise NoWeightsError(
        f"{source.name} has no weights: no .safetensors, .pt or .bin file with a model's layers. "
        "Name the file with --weights, or try the model's shape with --random-weights."
    )


def has_standard_weights(source: Source) -> bool:
    """Whether they have the names that transformers gives. Nothing large is downloaded."""
    return any(_standard(source, source.listing(remote)) for remote in (False, True))


def with_sibling_shards(name: str) -> list[str]:
    if not (shard := _SHARD.fullmatch(name)):
        return [name]
    stem, number, count, suffix = shard.groups()
    return [f"{stem}-{n:0{len(number)}}-of-{count}{suffix}" for n in range(1, int(count) + 1)]


def _standard(source: Source, names: list[str]) -> list[str]:
    indexes = [name.removesuffix(_INDEX) for name in names if name.endswith(_INDEX)]
    for name in (*_STANDARD, *indexes):
        if name in names:
            return [name]
        if name + _INDEX in names and set(shards := _listed(source, name + _INDEX)) & set(names):
            return shards
    return []


def _listed(source: Source, index: str) -> list[str]:
    path = source.fetch(index)
    listed = read_json(path).get("weight_map")
    files = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
    if not files or any(Path(file).name != file for file in files):
        raise InputError(f"{path} needs a weight_map that names files in its own folder.")
    return files


def _loose(source: Source, names: list[str]) -> list[str]:
    """Quantizers name their files freely, so each is judged by what it holds."""
    names = [n for n in names if n.endswith(_SUFFIXES) and not _NOT_WEIGHTS.match(n)]
    found: list[list[str]] = []
    errors = []
    for name in names:
        if (files := with_sibling_shards(name)) in found:
            continue
        try:
            unseen = source.on_hub or len(files) > 1
            if unseen or any(map(_LAYER.search, read_entries(source.folder / name))):
                found.append(files)
        except InputError as error:
            errors.append(error)
    if not found and errors:
        raise errors[0]
    twins = {Path(files[0]).stem for files in found if files[0].endswith(_SUFFIXES[0])}
    found = [f for f in found if f[0].endswith(_SUFFIXES[0]) or Path(f[0]).stem not in twins]
    if len(found) > 1:
        raise InputError(
            f"{source.name} has several sets of weights: {', '.join(f[0] for f in found[:8])}. "
            "Choose one with --weights."
        )
    return found[0] if found else []


def _beside(folder: Path, bits: int | None) -> Path | None:
    """text-generation-webui keeps `llama-30b-4bit.pt` next to the folder `llama-30b-hf`."""
    stem = re.escape(folder.name.removesuffix("-hf"))
    pattern = re.compile(rf"{stem}(-hf)?-{bits or '[2348]'}bit(-\d+g)?\.(pt|safetensors)", re.I)
    names = [name for name in Source("", folder.parent).listing() if pattern.fullmatch(name)]
    files = _loose(Source(str(folder.parent), folder.parent), names)
    return folder.parent / files[0] if files else None
