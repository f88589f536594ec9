"""Values that an application's processes share through Ray's key-value store."""

from __future__ import annotations

from raysharded.cluster import ray_internals

_NAMESPACE = b"raysharded"


class Notes:
    """They outlive every replica."""

    def __init__(self, application: str) -> None:
        self._prefix = f"{application}/"

    def read(self, key: str) -> bytes | None:
        return ray_internals.kv_get(self._prefix + key, _NAMESPACE)

    def write_once(self, key: str, note: bytes) -> bool:
        return not ray_internals.kv_put(self._prefix + key, note, _NAMESPACE, overwrite=False)

    def write(self, key: str, note: bytes) -> None:
        ray_internals.kv_put(self._prefix + key, note, _NAMESPACE, overwrite=True)

    def agree(self, subject: str, proposal: str) -> str:
        """The first proposal that was made for the subject."""
        self.write_once(key := f"agreed/{subject}", proposal.encode())
        return (self.read(key) or b"").decode()

    def erase(self) -> None:
        ray_internals.kv_delete_prefix(self._prefix, _NAMESPACE)
