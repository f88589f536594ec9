"""The adapters that clients have loaded and unloaded, kept alike on every replica.

Each change is a numbered note. A replica reads the notes when it starts, when the one that wrote
a note asks it to, and every few seconds in case it missed that.

Notes end with the server. What was trained in the adapter root is found there again at the start,
and counts for every name that has no note.
"""

from __future__ import annotations

import json
import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from raysharded.errors import InputError, RayShardedError
from raysharded.runtime import Runtime
from raysharded.serving.backend.trained_adapters import TrainedAdapters
from raysharded.serving.engine_protocol import Method
from raysharded.serving.notes import Notes

log = logging.getLogger(__name__)

_CHANGE_SECONDS = 600.0
_ROOM_SECONDS = 2.0


class _Change(NamedTuple):
    number: int
    path: str | None
    """None unloads."""


class AskPeers(Protocol):
    def __call__(self, method: Method, *arguments: Any, seconds: float) -> list[Any]:
        """The answers of the other replicas' engines, without those that are None."""


class LoraRegistry:
    def __init__(self, notes: Notes, ask_peers: AskPeers, root: Path | None) -> None:
        self._notes, self._ask_peers, self._notes_read = notes, ask_peers, 0
        self._trained = TrainedAdapters(root) if root else None
        self.found: dict[str, str] = {}
        """The paths of the adapters from the root whose names no client has changed since."""
        self._pending: dict[str, _Change] = {}
        """For each adapter name, the latest change that this replica has not applied yet."""
        self._refused: dict[_Change, str] = {}
        self._leaving: dict[str, Future[None]] = {}
        self._lock, self._threads = threading.RLock(), ThreadPoolExecutor(32)

    @property
    def behind(self) -> bool:
        return bool(self._pending or self._notes.read(f"adapters/{self._notes_read}"))

    def restore(self, runtime: Runtime, base_names: tuple[str, ...]) -> None:
        """Give a new runtime the adapters that were loaded, as far as its room goes."""
        were_loaded = {}
        if trained := self._trained:
            were_loaded = trained.find(runtime.checkpoint.name)
            taken = {*base_names, *runtime.adapters.names}
            self.found = {n: str(trained.root / n) for n in were_loaded if n not in taken}
        self.catch_up(runtime)
        for name in [name for name in self.found if were_loaded[name]]:
            try:
                self.recall(runtime, name)
            except RayShardedError as error:
                log.warning("%s", error)

    def recall(self, runtime: Runtime, name: str) -> None:
        """Load an adapter from the root on this replica, if it is still to be loaded."""
        if name not in self.found or name in runtime.adapters.names:
            return
        with self._lock:
            self.catch_up(runtime)
            if (path := self.found.get(name)) and name not in runtime.adapters.names:
                try:
                    runtime.load_adapter(name, path)
                except InputError as error:
                    message = f"The adapter {name!r} in the --adapter-root is not loaded. {error}"
                    raise InputError(message) from None
                self._mark(name, path)
                log.info("Loaded the adapter %r from the --adapter-root.", name)

    def load(self, runtime: Runtime, name: str, path: str, reserved: bool = False) -> None:
        """Load the adapter on every replica or, if one refuses it, on none."""
        # A client that loads its adapters after each restart does not know of the restored ones.
        if name in self.found and name in runtime.adapters.names:
            runtime.unload_adapter(name)
        with self._lock:
            self.catch_up(runtime)
            runtime.load_adapter(name, path, reserved)
            self._write(name, path)
        if refusals := self._ask_peers("follow_adapter", name, seconds=_CHANGE_SECONDS):
            self.unload(runtime, name)
            raise InputError(f"Another replica cannot load it. {refusals[0]}")

    def unload(self, runtime: Runtime, name: str) -> None:
        """Returns once the requests that use it have ended, on every replica."""
        with self._lock:
            self.catch_up(runtime)
            runtime.engine.check()
            lacking = name not in runtime.adapters.names
            known = self.refusal(name) or name in self.found
            free = (lambda: None) if lacking and known else runtime.adapters.withdraw(name)
            self._write(name, None)
        freed = self._threads.submit(free)
        self._ask_peers("follow_adapter", name, seconds=_CHANGE_SECONDS)
        freed.result()

    def catch_up(self, runtime: Runtime) -> None:
        with self._lock:
            self._read()
            stale = self._pending.keys() & runtime.adapters.names
            for name in stale:
                self._leaving[name] = self._threads.submit(runtime.adapters.withdraw(name))
            if any(change.path for change in self._pending.values()):
                wait([self._leaving[name] for name in stale], _ROOM_SECONDS)
            for name, change in list(self._pending.items()):
                try:
                    if change.path:
                        runtime.load_adapter(name, change.path)
                    del self._pending[name]
                except InputError as error:
                    if change not in self._refused:
                        log.warning("This replica lacks the adapter %r. %s", name, error)
                    self._refused[change] = str(error)
                except RayShardedError:  # The model is down. It is tried again later.
                    continue
            self._leaving = {name: f for name, f in self._leaving.items() if not f.done()}

    def follow(self, runtime: Runtime, name: str) -> str | None:
        """Catch up, and tell why the last change to `name` was refused, if it was."""
        with self._lock:
            self.catch_up(runtime)
            refusal, leaving = self.refusal(name), self._leaving.get(name)
        if leaving:
            wait([leaving], _CHANGE_SECONDS)
        return refusal

    def refusal(self, name: str) -> str | None:
        """Why this replica lacks an adapter that it should have."""
        change = self._pending.get(name)
        return self._refused.get(change) if change else None

    def _read(self) -> None:
        while note := self._notes.read(f"adapters/{self._notes_read}"):
            name, path = json.loads(note)
            self._pending[name] = _Change(self._notes_read, path)
            self._notes_read += 1
            self.found.pop(name, None)

    def _write(self, name: str, path: str | None) -> None:
        """Publish a change that is already applied here. If two race for a name, the later wins."""
        note = json.dumps([name, path]).encode()
        while not self._notes.write_once(f"adapters/{self._notes_read}", note):
            self._read()
        self._notes_read += 1
        self._pending.pop(name, None)
        self.found.pop(name, None)
        self._mark(name, path)

    def _mark(self, name: str, path: str | None) -> None:
        if self._trained:
            self._trained.mark(name, path)
