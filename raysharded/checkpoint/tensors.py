"""A checkpoint's safetensors files: checked from their headers, read a slice at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from raysharded.checkpoint.locate import Source, locate, read_json
from raysharded.config import existing_path
from raysharded.errors import InputError, summary
from raysharded.model.spec import ModelSpec

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_DENSE = ("F32", "F16", "BF16", "F64")


@dataclass(frozen=True)
class Entry:
    file: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class TensorFiles:
    source: Source
    entries: dict[str, Entry]

    @classmethod
    def open(cls, where: Source | str) -> TensorFiles:
        """Download what is not here yet, and read the headers."""
        if isinstance(where, str) and (path := existing_path(where)) and path.is_file():
            source, files = Source(where, path.parent), [path.name]
        else:
            source = locate(where) if isinstance(where, str) else where
            files = _weight_files(source)
        entries = {}
        for file in files:
            with _opened(source.fetch(file)) as reader:
                for name in reader.keys():  # noqa: SIM118
                    view = reader.get_slice(name)
                    entries[name] = Entry(file, tuple(view.get_shape()), view.get_dtype())
        return cls(source, entries)

    def on_this_node(self) -> TensorFiles:
        """A hub model that another machine opened is fetched into this one's cache."""
        if self.source.on_hub and not self.source.folder.is_dir():
            return replace(self, source=locate(self.source.name, self.source.folder.name))
        return self

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Some rows. The file is closed again, so that its pages do not pile up in this process."""
        with _opened(self.source.fetch(self.entries[name].file)) as reader:
            return reader.get_slice(name)[start:stop].clone()

    def tied_name(self, spec: ModelSpec) -> str:
        """A tied matrix is stored under either of its names."""
        embedding, head = f"{spec.family.embedding}.weight", f"{spec.family.head}.weight"
        return head if embedding not in self.entries and head in self.entries else embedding

    def reconcile(self, spec: ModelSpec) -> ModelSpec:
        """Check the tensors against the config, and return the model that they hold."""
        ends = [f"{spec.family.embedding}.weight", f"{spec.family.head}.weight"]
        expected = dict(_layer_shapes(spec)) | {f"{spec.family.final_norm}.weight": (spec.hidden,)}
        both = all(name in self.entries for name in ends)
        for name in ends if both or not spec.tied else [self.tied_name(spec)]:
            expected[name] = (spec.vocabulary, spec.hidden)
        for name, shape in expected.items():
            self._check(name, shape)
        for name, entry in self.entries.items():
            stray = name not in expected and not name.endswith("inv_freq")
            if stray and name.startswith(spec.family.layer):
                raise InputError(
                    f"{self.source.folder / entry.file} holds {name}, for which config.json has "
                    "no place. The weights belong to another model."
                )
        # Some fine-tunes train the head apart and leave the flag set; transformers unties them.
        if spec.tied and both and not self._same(*ends):
            return replace(spec, tied=False)
        return spec

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        entry = self.entries.get(name)
        if entry is None:
            raise InputError(
                f"The weights in {self.source.name} lack {name}. They must be dense, complete "
                "and for the model in config.json."
            )
        path = self.source.folder / entry.file
        if entry.dtype not in _DENSE:
            raise InputError(f"{path} stores {name} as {entry.dtype}; only dense floats are read.")
        if entry.shape != shape:
            raise InputError(
                f"{path} stores {name} as {list(entry.shape)}, but config.json implies "
                f"{list(shape)}. The weights belong to another model."
            )

    def _same(self, first: str, second: str) -> bool:
        step = 4096
        return all(
            self.read(first, row, row + step).equal(self.read(second, row, row + step))
            for row in range(0, self.entries[first].shape[0], step)
        )


def _layer_shapes(spec: ModelSpec) -> Iterator[tuple[str, tuple[int, ...]]]:
    family = spec.family
    for index in range(spec.layers):
        for norm in (family.attention_norm, family.mlp_norm):
            yield f"{family.layer}.{index}.{norm}.weight", (spec.hidden,)
        for role, shape in spec.linears.items():
            for name, outputs in zip(family.linears[role], shape.parts, strict=True):
                yield f"{family.layer}.{index}.{name}.weight", (outputs, shape.inputs)
                if shape.bias:
                    yield f"{family.layer}.{index}.{name}.bias", (outputs,)


def _weight_files(source: Source) -> list[str]:
    index = source.folder / _INDEX
    if (source.folder / _SINGLE).is_file() or (source.on_hub and not index.is_file()):
        return [_SINGLE]
    if index.is_file():
        listed = read_json(index).get("weight_map")
        files = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
        if not files or any(Path(file).name != file for file in files):
            raise InputError(f"{index} needs a weight_map that names files in its own folder.")
        return files
    files = [path.name for path in source.folder.glob("[!.]*.safetensors")]
    if len(files) != 1:
        raise InputError(
            f"{source.name} has neither {_SINGLE} nor {_INDEX}. Name a .safetensors file with "
            "--weights, or try the model's shape with --random-weights."
        )
    return files


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as reader:
            yield reader
    except SafetensorError as error:
        raise InputError(
            f"{path} is truncated or is not a safetensors file ({summary(error)}). "
            "Download or copy it again."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {summary(error)}") from None
