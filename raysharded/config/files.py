"""Read settings from a YAML file."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from raysharded.config.schema import existing_path, to_adapters
from raysharded.errors import InputError, summary

CONFIG_VERSION = 1
PATH_SETTINGS = frozenset(
    ("model", "weights", "tokenizer", "mmproj", "draft_model", "chat_template", "adapter_root")
)


def read_config(name: str | os.PathLike[str] | None) -> dict[str, Any]:
    if name is None:
        return {}
    path = existing_path(name) or Path(name)
    try:
        # Given bytes, the parser honours a byte-order mark, UTF-16's too.
        stored = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {summary(error)}") from None
    if not isinstance(stored, dict | None):
        raise InputError(f"{path} must hold settings by name, such as 'stages: 2'.")
    values = {str(k).replace("-", "_"): v for k, v in (stored or {}).items() if v is not None}
    version = values.pop("version", CONFIG_VERSION)
    if str(version) != str(CONFIG_VERSION):
        raise InputError(f"{path} has version {version!r}; this release reads {CONFIG_VERSION}.")
    for name in values.keys() & {*PATH_SETTINGS, "dataset", "eval_dataset"}:
        values[name] = _beside(path, values[name])
    if rewards := values.get("reward"):
        listed = rewards if isinstance(rewards, list) else [rewards]
        places = (str(reward).rpartition(":") for reward in listed)
        values["reward"] = [f"{_beside(path, file)}{colon}{name}" for file, colon, name in places]
    with suppress(ValueError):  # The schema reports it.
        if isinstance(adapters := to_adapters(values.get("adapter"), path.parent), dict):
            values["adapter"] = {name: _beside(path, where) for name, where in adapters.items()}
    return values


def _beside(config: Path, written: Any) -> Any:
    found = written and isinstance(written, str) and existing_path(written, config.parent)
    return str(found) if found else written
