"""Turn a folder or a hub id into local files."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from raysharded.config import existing_path
from raysharded.errors import InputError, summary

_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/[\w.-]{1,96})?")
_HUB_PREFIX = re.compile(r"(https://)?(hf|huggingface)\.co/(?=.+/)")
_SMALL_FILES = [
    ".gitattributes",  # Every repository has it, and the client warns if nothing matches.
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "*.index.json",
    "quant*_config.json",
    "adapter_config.json",
    "raysharded.json",
]
_SIGNATURES = {
    b"version https://git-lfs": (
        "a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder"
    ),
    b"<!doctype html": "a web page, not the file itself. Download it again by its direct link",
    **dict.fromkeys(
        (b"lmgg", b"fmgg", b"tjgg"),
        "in llama.cpp's early GGML format, which is not supported. Use a GGUF file",
    ),
}


@dataclass(frozen=True)
class Source:
    """A folder. For a hub model it is the cached snapshot, whose large files come on demand."""

    name: str
    folder: Path
    on_hub: bool = False
    tag: str | None = None
    """The GGUF model in it that was named: a file, or on the hub also a quantization."""

    @property
    def revision(self) -> str:
        """The commit of a hub model, after which its snapshot is named."""
        return self.folder.name

    def listing(self, remote: bool = False) -> list[str]:
        """Names of the files that are here and, with `remote`, of those that can be fetched."""
        names: set[str] = set()
        with suppress(OSError):
            names.update(path.name for path in self.folder.iterdir() if not path.is_dir())
        if remote and self.on_hub:
            from huggingface_hub import list_repo_files

            with suppress(Exception):  # Offline, what is cached is all there is.
                names.update(list_repo_files(self.name, revision=self.revision))
        return sorted(name for name in names if "/" not in name)

    def sizes(self, suffix: str) -> dict[str, int]:
        """Of such files, here or on the hub, those in subfolders included."""
        sizes = {}
        with suppress(OSError):
            for path in (*self.folder.glob("*"), *self.folder.glob("*/*")):
                if path.name.lower().endswith(suffix) and path.is_file():
                    sizes[path.relative_to(self.folder).as_posix()] = path.stat().st_size
        if self.on_hub:
            from huggingface_hub import get_cached_repo_tree

            with suppress(Exception):  # Another program's cache may have no listing.
                tree = get_cached_repo_tree(self.name, revision=self.revision)
                sizes |= {x.path: x.size for x in tree if x.path.lower().endswith(suffix)}
        return sizes

    def fetch(self, filename: str) -> Path:
        path = self.folder / filename
        if path.is_file():
            return path
        if not self.on_hub:
            raise InputError(f"{path} is missing. Copy or download the checkpoint again.")
        return self.download(filename)

    def download(self, filename: str) -> Path:
        """Into this machine's cache, wherever `folder` is. A cached file needs no network."""
        from huggingface_hub import hf_hub_download

        from raysharded.checkpoint.download_log import download_bar

        bar = download_bar(filename)
        try:
            return Path(
                hf_hub_download(self.name, filename, revision=self.revision, tqdm_class=bar)
            )
        except Exception as error:
            raise self.download_error(filename, summary(error)) from None

    def download_error(self, filename: str, why: str) -> InputError:
        return InputError(f"Cannot download {filename} of {self.name}: {why}")


Agree = Callable[[str, str], str]
"""Takes a subject and a proposal, and returns the first proposal that any replica made for it."""


class Locator:
    """Finds each hub repository at one commit, however its branches move meanwhile."""

    def __init__(self, agree: Agree | None = None) -> None:
        self._agree = agree
        self._found: dict[str, Source] = {}

    def __call__(self, name: str, revision: str | None = None, flag: str = "--model") -> Source:
        name, tag = _split_tag(name)
        if not tag and name.lower().endswith(".gguf") and not existing_path(name):
            raise InputError(f"There is no file {name}. One on the hub is named owner/repo:FILE.")
        source = self._found.get(name) or locate(name, revision, flag)
        if source.on_hub and name not in self._found:
            if self._agree and (commit := self._agree(name, source.revision)) != source.revision:
                source = locate(name, commit, flag)
            self._found[name] = source
        if tag and not source.on_hub:
            raise InputError(f"{name} is on this machine, so name its file in place of :{tag}.")
        return replace(source, tag=tag) if tag else source

    def propose(self, agree: Agree) -> None:
        """Have others find what this has found."""
        for name, source in self._found.items():
            agree(name, source.revision)


def _split_tag(name: str) -> tuple[str, str | None]:
    """`owner/repo:Q4_K_M`, as llama.cpp and Ollama spell it."""
    prefix = _HUB_PREFIX.match(name)
    repository, _, tag = name[prefix.end() if prefix else 0 :].partition(":")
    if existing_path(name) or not _HUB_ID.fullmatch(repository):
        return name, None
    return repository, tag if tag not in ("", "latest") else None


def locate(name: str, revision: str | None = None, flag: str = "--model") -> Source:
    path = existing_path(name)
    if path and revision:
        raise InputError(f"--revision is for a model on the hub, and {name} is on this machine.")
    if path and path.is_dir():
        return Source(name, path.resolve())
    if path and is_gguf(path):
        return Source(name, path.parent.resolve(), tag=path.name)
    if path:
        check_file(path)
        weights = ", and --weights a weight file" if flag == "--model" else ""
        raise InputError(f"{name} is a file. Give {flag} the folder that holds it{weights}.")
    if not _HUB_ID.fullmatch(name):
        raise InputError(f"There is no folder {name}. Give {flag} a folder or a hub id.")

    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    try:
        folder = snapshot_download(
            name, revision=revision, allow_patterns=_SMALL_FILES, tqdm_class=Silent
        )
    except GatedRepoError:
        raise InputError(
            f"{name} is gated. Accept its terms on the Hugging Face Hub and set HF_TOKEN."
        ) from None
    except RevisionNotFoundError:
        raise InputError(
            f"{name} has no revision {revision or 'main'}. Check --revision."
        ) from None
    except Exception as error:  # The hub client raises its HTTP library's errors too.
        # Offline, a snapshot that another program cached lacks files that we can do without.
        if partial := getattr(error, "snapshot_path", None):
            return Source(name, Path(partial), on_hub=True)
        for filename in ("config.json", "adapter_config.json", "tokenizer_config.json"):
            if isinstance(cached := try_to_load_from_cache(name, filename, revision=revision), str):
                return Source(name, Path(cached).parent, on_hub=True)
        raise InputError(
            f"{name} was not found: there is no such folder, and the Hugging Face Hub did "
            f"not supply it ({type(error).__name__}). Check the name, the connection and HF_TOKEN."
        ) from None
    return Source(name, Path(folder), on_hub=True)


def is_gguf(path: Path) -> bool:
    """By its name or, as for Ollama's blobs, by its first bytes."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"
    return False


def check_file(path: Path) -> None:
    """Refuse what people commonly have in place of a model's file."""
    with suppress(OSError):  # Whoever reads the file reports that.
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(64).removeprefix(codecs.BOM_UTF8).lower()
            for signature, problem in _SIGNATURES.items():
                if start.startswith(signature):
                    raise InputError(f"{path} is {problem}.")


def refuse_foreign_files(source: Source, names: list[str]) -> None:
    for name in names:
        if name.startswith("ggml") or ".ggml" in name:
            check_file(source.folder / name)


def read_json(path: Path) -> dict[str, Any]:
    check_file(path)
    try:
        # Given bytes, the parser detects byte-order marks and UTF-16.
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {summary(error)}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return content


def read_versioned_json(path: Path, newest: int) -> dict[str, Any]:
    """One of our own files, of any version up to that one."""
    content = read_json(path)
    if (version := content.get("version")) not in range(1, newest + 1):
        raise InputError(f"{path} has version {version!r:.20}; this release reads up to {newest}.")
    return content
