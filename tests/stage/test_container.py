"""A container's limits, from files that are laid out as the kernel's documentation says."""

import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from raysharded.stage import container, host_memory
from raysharded.stage.device import available_host_memory, describe_cpu
from tests import support

# Shared memory counts as `file` too, but cannot be dropped.
STAT = "anon 1000\nfile 5200\nshmem 200\nactive_file 2000\ninactive_file 3000\n"
STAT_1 = "active_file 1\ninactive_file 1\ntotal_active_file 2000\ntotal_inactive_file 3000\n"
NO_LIMIT_1 = 9223372036854771712
MACHINE_FREE = 95_000 - 30_000


def version_2(folder="", most="max", high="max", current=6200):
    files = {"max": most, "high": high, "current": current, "stat": STAT}
    return {f"./{folder}/memory.{name}": content for name, content in files.items()}


def version_1(folder="", most=NO_LIMIT_1, inherited=NO_LIMIT_1):
    stat = f"{STAT_1}hierarchical_memory_limit {min(most, inherited)}"
    files = {"limit_in_bytes": most, "usage_in_bytes": 6200, "stat": stat}
    return {f"memory/{folder}/memory.{name}": content for name, content in files.items()}


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(files, own=""):
        for name, content in (files | {"own": own}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n" if content else "")

    monkeypatch.setattr(container, "_CGROUP", tmp_path)
    monkeypatch.setattr(container, "_OWN_CGROUPS", tmp_path / "own")
    machine = SimpleNamespace(total=100_000, available=70_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    return write


@pytest.mark.parametrize(("quota", "cores"), [("", None), ("max 1000", None), ("2500 1000", 2.5)])
def test_a_container_s_cores(install, quota, cores):
    install({"cpu.max": quota})
    assert container.core_quota() == cores


@pytest.mark.parametrize(
    ("own", "files", "free"),
    [
        ("", {}, MACHINE_FREE),
        ("0::/", version_2(), MACHINE_FREE),
        ("0::/", version_2(most=8000), 7600 - 1200),
        ("0::/", version_2(most=1100), 0),
        ("0::/", version_2(most=8000, high=4000), 3800 - 1200),
        ("0::/", version_2(most=90_000), MACHINE_FREE),
        ("0::/a/b", version_2("a/b", most=8000) | version_2("a", 10_000, current=9000), 5500),
        ("4:memory:/a\n0::/", version_1("a") | version_1(), MACHINE_FREE),
        ("4:memory:/docker/a\n0::/", version_1(most=8000), 7600 - 1200),
        ("4:memory:/docker/a\n0::/", version_1(inherited=4000), 3800 - 1200),
    ],
)
def test_the_tightest_limit_counts_up_to_where_ray_would_kill(install, own, files, free):
    install(files, own)
    assert available_host_memory() == describe_cpu(1).available_bytes == free


def test_a_lower_threshold_of_ray_s_counts_and_an_idle_host_has_it_all(install, monkeypatch):
    install(version_2(most=8000), "0::/")
    monkeypatch.setenv("RAY_memory_usage_threshold", "0.5")
    assert sorted(host_memory.free_by_limit().values()) == [2800, 20_000]
    assert sorted(host_memory.free_by_limit(if_idle=True).values()) == [4000, 50_000]


HOLDER = """
import mmap
from raysharded.stage.host_memory import this_process
print(*this_process(), flush=True)
input()
private, shared = b"x" * 2**24, mmap.mmap(-1, 2**24)
shared[:] = private
print(flush=True)
input()
"""


def test_what_a_process_holds_until_it_is_gone():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as child:
        process = host_memory.ProcessId(*map(int, child.stdout.readline().split()))
        before = host_memory.held_bytes(process)
        print(file=child.stdin, flush=True)
        child.stdout.readline()
        assert host_memory.held_bytes(process) - before == pytest.approx(2**25, rel=0.1)
        assert host_memory.held_bytes(process._replace(started=process.started - 1)) is None
        child.kill()
        support.wait_until(lambda: not host_memory.report([process]).held)  # It is not reaped yet.
    assert host_memory.held_bytes(process) is None
