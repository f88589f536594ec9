"""Run a CUDA kernel's own source on the CPU, with emulated_cuda.h in place of its instructions."""

import ctypes
import subprocess
from pathlib import Path

from raysharded.kernels.cuda import nvrtc

FOLDER = Path(__file__).parent


def kernel(source, name, folder):
    """It is called like an `nvrtc.Kernel`."""
    parameters = source.rpartition(f"\n{name}(")[2].partition(")")[0]
    names = ", ".join(each.split()[-1].strip("*") for each in parameters.split(","))
    source += f"""extern "C" void run(int across, int down, int cluster, {parameters}) {{
        launch(across, down, cluster, THREADS, [=] {{ {name}({names}); }}); }}"""
    library = folder / f"{hash(source)}.so"
    command = ["g++", "-std=c++17", "-w", "-shared", "-fPIC", "-xc++", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)

    def run(grid, *arguments, cluster=1):
        typed = (kind(x) if kind else x for x, kind in map(nvrtc._with_type, arguments))
        ctypes.CDLL(library).run(*grid, cluster, *typed)

    return run
