"""Which processes on each node are stages of a model, for all of its replicas."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import msgspec

from raysharded.stage.host_memory import ProcessId


class SharedNotes(Protocol):
    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, note: bytes) -> None: ...


class NodeUse(NamedTuple):
    share: float
    """Of the node's memory."""
    processes: list[ProcessId]


Entry = dict[str, NodeUse]
"""One replica's, by the node's id. Its processes may have ended since."""


class ProcessRegistry:
    def __init__(self, replica: int, replicas: int, notes: SharedNotes | None) -> None:
        """With `notes`, an entry outlives its replica, and the successor begins with it."""
        self.replica, self.replicas, self._notes = replica, replicas, notes
        self.own = self._read(replica)

    def others(self) -> list[Entry]:
        return [self._read(each) for each in range(self.replicas) if each != self.replica]

    def publish(self, entry: Entry) -> None:
        self.own = entry
        if self._notes:
            self._notes.write(f"stages/{self.replica}", msgspec.json.encode(entry))

    def _read(self, replica: int) -> Entry:
        note = self._notes.read(f"stages/{replica}") if self._notes else None
        return msgspec.json.decode(note, type=Entry) if note else {}
