"""Turn a folder or a hub id into local files."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raysharded.config import existing_path
from raysharded.errors import InputError, summary

_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/[\w.-]{1,96})?")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "model.safetensors.index.json",
]


@dataclass(frozen=True)
class Source:
    """A folder. For a hub model it is the cached snapshot, whose large files come on demand."""

    name: str
    folder: Path
    on_hub: bool = False

    def fetch(self, filename: str) -> Path:
        path = self.folder / filename
        if path.is_file():
            return path
        if not self.on_hub:
            raise InputError(f"{path} is missing. Copy or download the checkpoint again.")
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.name, filename, revision=self.folder.name))
        except Exception as error:
            raise InputError(
                f"Cannot download {filename} of {self.name}: {summary(error)}"
            ) from None


def locate(name: str, revision: str | None = None) -> Source:
    path = existing_path(name)
    if path and path.is_dir():
        return Source(name, path.resolve())
    if path:
        raise InputError(f"{name} is a file. Give the folder that holds config.json.")
    if not _HUB_ID.fullmatch(name):
        raise InputError(f"There is no folder {name}. Give a model's folder or its hub id.")

    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import GatedRepoError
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
    except Exception as error:  # The hub client raises its HTTP library's errors too.
        # Offline, a snapshot that transformers cached lacks files that we can do without.
        if isinstance(
            config := try_to_load_from_cache(name, "config.json", revision=revision), str
        ):
            return Source(name, Path(config).parent, on_hub=True)
        raise InputError(
            f"Model {name} was not found: there is no such folder, and the Hugging Face Hub did "
            f"not supply it ({type(error).__name__}). Check the name, the connection and HF_TOKEN."
        ) from None
    return Source(name, Path(folder), on_hub=True)


def read_json(path: Path) -> dict[str, Any]:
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
