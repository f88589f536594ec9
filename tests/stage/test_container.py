import pytest

from raysharded.stage import container
from raysharded.stage.device import describe_cpu

STAT = "anon 1000\nfile 5000\nshmem 200\n"


@pytest.mark.parametrize(
    ("files", "cores", "free"),
    [
        ({}, None, None),
        ({"cpu.max": "max 100000\n", "memory.max": "max\n", "memory.stat": STAT}, None, None),
        ({"cpu.max": "250000 100000\n", "memory.max": "8000\n", "memory.stat": STAT}, 2.5, 6800),
        ({"memory.max": "1100\n", "memory.stat": STAT}, None, 0),
    ],
)
def test_a_container_s_limits(tmp_path, monkeypatch, files, cores, free):
    monkeypatch.setattr(container, "_CGROUP", tmp_path)
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert (container.core_quota(), container.free_memory()) == (cores, free)
    available = describe_cpu(1).available_bytes
    assert available > 2**20 if free is None else available == free
