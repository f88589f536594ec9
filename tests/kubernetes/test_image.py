"""What can be told of the Dockerfile without a container engine."""

import re
import shutil
import subprocess
import sys
from zipfile import ZipFile

import pytest

from tests.kubernetes.manifests import ROOT


def test_the_copied_files_make_the_whole_wheel(tmp_path):
    pytest.importorskip("hatchling")
    context = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    for line in re.findall(r"^COPY (.+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE):
        *sources, destination = line.split()
        target = tmp_path / destination.lstrip("/")
        target.mkdir(parents=True, exist_ok=True)
        for source in sources:
            assert source in context
            if (ROOT / source).is_dir():
                shutil.copytree(ROOT / source, target, dirs_exist_ok=True)
            else:
                shutil.copy(ROOT / source, target)
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel"]
    subprocess.run(build, cwd=tmp_path / "src", check=True)

    [wheel] = (tmp_path / "src/dist").iterdir()
    with ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if name.startswith("raysharded/")}
    assert packed == {
        str(path.relative_to(ROOT))
        for path in (ROOT / "raysharded").rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def test_the_driver_is_looked_for_where_gke_mounts_it():
    lines = re.findall(r"^ENV (.+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    variables = dict(pair.split("=") for line in lines for pair in line.split())
    assert "/usr/local/nvidia/lib64" in variables.get("LD_LIBRARY_PATH", "").split(":")
