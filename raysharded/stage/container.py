"""The limits of the container that this process runs in, which the host's figures do not show."""

from __future__ import annotations

from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def core_quota() -> float | None:
    match _words("cpu.max"):
        case [quota, period] if quota != "max":
            return int(quota) / int(period)
    return None


def free_memory() -> int | None:
    """Cached files give way, so they do not count as used."""
    match _words("memory.max"), _words("memory.stat"):
        case [limit], stat if limit != "max":
            used = dict(zip(stat[::2], map(int, stat[1::2]), strict=True))
            return max(int(limit) - used.get("anon", 0) - used.get("shmem", 0), 0)
    return None


def _words(name: str) -> list[str]:
    try:
        return (_CGROUP / name).read_text().split()
    except OSError:
        return []
