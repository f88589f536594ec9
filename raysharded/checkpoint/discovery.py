"""Which of a folder's files hold the weights."""

from __future__ import annotations

import os
import re
from pathlib import Path

from raysharded.checkpoint.containers import read_entries
from raysharded.checkpoint.locate import Source, check_file, read_json, refuse_foreign_files
from raysharded.config import existing_path
from raysharded.errors import InputError

SUFFIXES = (".safetensors", ".pt", ".bin", ".pth")
_STANDARD = ("model.safetensors", "pytorch_model.bin")
_INDEX = ".index.json"
_SHARD = re.compile(r"(.+)-(\d+)-of-(\d{1,5})(\.\w+)")
_NOT_WEIGHTS = re.compile(r"\.|adapter_|training_args|optimizer|scheduler|scaler|rng_state")
_PACKED = re.compile(r"\.(qweight|weight_packed|SCB|absmax)$")
_LAYER = re.compile(r"(^|\.)(layers|h)\.\d+\.")


class NoWeightsError(InputError):
    """There is a model's folder, but nothing in it claims to be weights."""


def find_weights(
    source: Source, packed: bool = False, group_size: int | None = None
) -> tuple[Source, list[str]]:
    """With `packed`, a quantizer's file wins over the dense weights that it was made from."""
    names = source.listing()
    if source.on_hub and (packed or not _standard(source, names)):
        names = source.listing(remote=True)
    # A clone often has pointers for all but the one set of weights that was wanted.
    real = [name for name in names if _is_real(source.folder / name)]
    standard = _standard(source, real)
    if standard and not (packed and _is_dense(source, standard)):
        return source, standard
    if loose := _loose(source, [name for name in real if name not in standard], group_size):
        return source, loose
    if beside := _beside(source, group_size):
        return Source(str(beside), beside.parent), [beside.name]
    # An index without any of its shards is often left over, but is the best lead now.
    indexes = (_listed(source, name) for name in names if name.endswith(_INDEX))
    if files := _standard(source, names) or _loose(source, names) or next(indexes, []):
        return source, files
    refuse_foreign_files(source, names)
    raise NoWeightsError(
        f"{source.name} has no weights: no .safetensors, .pt or .bin file with a model's layers. "
        "Name the file with --weights, or try the model's shape with --random-weights."
    )


def has_standard_weights(source: Source) -> bool:
    """Whether they have the names that transformers gives. Nothing large is downloaded."""
    return any(_standard(source, source.listing(remote)) for remote in (False, True))


def has_config(source: Source) -> bool:
    return (source.folder / "config.json").is_file()


def has_weight_files(source: Source) -> bool:
    """By their names alone."""
    names = (name for remote in (False, True) for name in source.listing(remote))
    return any(name.endswith(SUFFIXES) and not _NOT_WEIGHTS.match(name) for name in names)


def with_sibling_shards(name: str) -> list[str]:
    if not (shard := _SHARD.fullmatch(name)):
        return [name]
    stem, number, count, suffix = shard.groups()
    return [f"{stem}-{n:0{len(number)}}-of-{count}{suffix}" for n in range(1, int(count) + 1)]


def _is_real(path: Path) -> bool:
    try:
        check_file(path)
    except InputError:
        return False
    return True


def _is_dense(source: Source, files: list[str]) -> bool:
    """As far as the files that are here tell."""
    paths = filter(Path.is_file, (source.folder / file for file in files))
    return not any(_PACKED.search(name) for path in paths for name in read_entries(path))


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


def _loose(source: Source, names: list[str], group_size: int | None = None) -> list[str]:
    """Quantizers name their files freely, so each is judged by what it holds."""
    names = [n for n in names if n.endswith(SUFFIXES) and not _NOT_WEIGHTS.match(n)]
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
    twins = {Path(files[0]).stem for files in found if files[0].endswith(SUFFIXES[0])}
    found = [f for f in found if f[0].endswith(SUFFIXES[0]) or Path(f[0]).stem not in twins]
    if group_size:
        mark = re.compile(rf"(?<!\d){group_size}g" if group_size > 0 else r"^(?!.*[^-]-\d+g)")
        found = [files for files in found if mark.search(files[0])] or found
    if len(found) > 1:
        raise InputError(
            f"{source.name} has several sets of weights: {', '.join(f[0] for f in found[:8])}. "
            "Choose one with --weights."
        )
    return found[0] if found else []


def _beside(source: Source, group_size: int | None) -> Path | None:
    """Early quantized files, such as `llama-30b-4bit.pt`, lie next to `llama-30b-hf`."""
    if source.on_hub or not (named := existing_path(source.name)):
        return None
    folder = Path(os.path.normpath(named))  # Beside the link, if it is one.
    stem = re.escape(folder.name.removesuffix("-hf"))
    pattern = re.compile(rf"{stem}(-hf)?-[2348]bit(-\d+g)?\.(pt|safetensors)", re.IGNORECASE)
    parent = Source(str(folder.parent), folder.parent)
    files = _loose(parent, list(filter(pattern.fullmatch, parent.listing())), group_size)
    return parent.folder / files[0] if files else None
