"""The limits of the container that this process runs in, which the host's figures do not show."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# Version 1 has no word for "no limit", and gives about 2**63.
_UNLIMITED = 2**62


class MemoryLimit(NamedTuple):
    total: int
    used: int
    """Without cached files, which give way."""


def core_quota() -> float | None:
    match _words(_CGROUP / "cpu.max"):
        case [quota, period] if quota != "max":
            return int(quota) / int(period)
    return None


def memory_limits() -> dict[int, MemoryLimit]:
    """Of this process's cgroup and of those above it. The keys are the cgroups' inodes, which are
    the same in all containers of a machine."""
    limits = {}
    for folder, is_version_1 in _memory_cgroups():
        words = _words(folder / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=True))
        if is_version_1:
            # The second also covers the cgroups above that the container cannot see.
            stated = [
                *_words(folder / "memory.limit_in_bytes"),
                stat.get("hierarchical_memory_limit"),
            ]
            usage, prefix = _words(folder / "memory.usage_in_bytes"), "total_"
        else:
            # Above `memory.high`, the kernel swaps and throttles.
            stated = [*_words(folder / "memory.max"), *_words(folder / "memory.high")]
            usage, prefix = _words(folder / "memory.current"), ""
        total = min((int(each) for each in stated if each and each != "max"), default=_UNLIMITED)
        if usage and total < _UNLIMITED:
            cached = sum(int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
            limits[folder.stat().st_ino] = MemoryLimit(total, int(usage[0]) - cached)
    return limits


def _memory_cgroups() -> Iterator[tuple[Path, bool]]:
    """A container may see its own cgroup as the root, so some of these may not exist."""
    for line in _text(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        is_version_1 = "memory" in controllers.split(",")
        if is_version_1 or not controllers:
            root, own = _CGROUP / controllers, Path(path.lstrip("/"))
            yield from ((root / each, is_version_1) for each in (own, *own.parents))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
