"""The adapters that were trained in the adapter root, and which of them are to be loaded."""

from __future__ import annotations

import json
import logging
import re
import uuid
from pathlib import Path

from raysharded.checkpoint.adapter import CONFIG_FILE
from raysharded.checkpoint.locate import read_json, read_versioned_json
from raysharded.errors import InputError
from raysharded.serving.backend.job_records import STATE_FOLDER
from raysharded.serving.parsing.jobs import FOLDER_NAME
from raysharded.training.output import LOG_FILE
from raysharded.training.snapshots import ADAPTER_FILES

log = logging.getLogger(__name__)

MARK_VERSION = 1


class TrainedAdapters:
    def __init__(self, root: Path) -> None:
        self.root, self._marks = root, root / STATE_FOLDER / "adapters"

    def find(self, model: str) -> dict[str, bool]:
        """Those of `model` that no client has unloaded, newest first, each with whether it is
        known to have been loaded."""
        found = []
        for folder in self.root.glob("*"):
            try:
                if self._is_trained(name := folder.name) and _base_model(folder) == model:
                    found.append(((folder / CONFIG_FILE).stat().st_mtime, name))
            except (OSError, InputError) as error:
                log.warning("The adapter in %s is left out: %s", folder, error)
        marks = {name: self._read_mark(name) for _, name in sorted(found, reverse=True)}
        return {name: bool(mark) for name, mark in marks.items() if mark is not False}

    def mark(self, name: str, source: str | None) -> None:
        """`name` now stands for the adapter in `source`, or for none."""
        path = self._marks / f"{name}.json"
        try:
            if not self._is_trained(name):
                return
            loaded = source is not None and Path(source) == self.root / name
            self._marks.mkdir(parents=True, exist_ok=True)
            new = self._marks / f".{uuid.uuid4().hex}"
            new.write_text(json.dumps({"version": MARK_VERSION, "loaded": loaded}) + "\n")
            new.replace(path)
        except OSError as error:
            log.warning("Cannot write %s: %s. A restart forgets this change.", path, error.strerror)

    def _is_trained(self, name: str) -> bool:
        folder = self.root / name
        if not re.fullmatch(FOLDER_NAME, name) or folder.is_symlink():
            return False
        return all((folder / file).is_file() for file in (*ADAPTER_FILES, LOG_FILE))

    def _read_mark(self, name: str) -> bool | None:
        path = self._marks / f"{name}.json"
        try:
            if path.exists():
                return bool(read_versioned_json(path, MARK_VERSION).get("loaded"))
        except (OSError, InputError) as error:
            log.warning("The adapter %r is loaded only when it is asked for. %s", name, error)
        return None


def _base_model(folder: Path) -> object:
    return read_json(folder / CONFIG_FILE).get("base_model_name_or_path")
