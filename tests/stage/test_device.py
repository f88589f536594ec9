"""Finding and preparing a GPU. For machines that are not at hand, PyTorch and NVML are mocked."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch

from raysharded import InputError, ShardedModel
from raysharded.cluster.actor import CoreShare, StageActor
from raysharded.cluster.placement import Reservation
from raysharded.stage.device import describe_gpu

BY_BUS = ["slow", "fastest", "fast"]
BY_SPEED = ["fastest", "fast", "slow"]
TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020). Please update it."


@pytest.fixture
def environment(monkeypatch):
    ours = ("CUDA_", "PYTORCH_")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    monkeypatch.setattr(os, "environ", variables)
    return variables


@pytest.fixture
def mixed_cards(environment, monkeypatch):
    """Numbered as CUDA's documentation of its two variables says."""

    def visible():
        cards = BY_BUS if environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" else BY_SPEED
        listed = environment.get("CUDA_VISIBLE_DEVICES", "0,1,2")
        return [cards[int(index)] for index in listed.split(",")]

    def properties(ordinal):
        name = visible()[ordinal]
        address = {"pci_domain_id": 0, "pci_bus_id": BY_BUS.index(name), "pci_device_id": 0}
        memory = {"total_memory": 2**33, "memory_clock_rate": 1, "memory_bus_width": 8}
        return SimpleNamespace(name=name, uuid=name, major=8, minor=0, **address, **memory)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(visible()))
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**33, 2**33))


@pytest.fixture
def allocator(monkeypatch):
    state = SimpleNamespace(settings=[], has_virtual_memory=True)

    def empty(*_, device):
        if not state.has_virtual_memory and state.settings[-1].endswith("True"):
            raise RuntimeError("CUDA driver error: operation not supported")

    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", state.settings.append)
    monkeypatch.setattr(torch, "empty", empty)
    return state


def worker_on(gpu):
    """What a stage's process reports, once it has the variables that its placement gives it."""
    options = Reservation(SimpleNamespace(selector={}), forced_gpu=gpu).actor_options(1)
    os.environ.update(options["runtime_env"]["env_vars"])
    return StageActor(0, True, gpu).set_rank(0, CoreShare())


@pytest.mark.parametrize(
    ("variables", "cards"),
    [
        ({}, BY_BUS),
        ({"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, BY_SPEED),
        ({"CUDA_VISIBLE_DEVICES": "2,0"}, ["slow", "fastest"]),
        ({"CUDA_VISIBLE_DEVICES": "2,0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, ["fast", "slow"]),
    ],
)
def test_gpus_are_numbered_as_by_nvidia_smi(mixed_cards, allocator, environment, variables, cards):
    before = environment | variables
    for index, card in enumerate(cards):
        environment.clear()
        environment.update(before)
        assert describe_gpu(index).name == card and environment == before
        label, _, info = worker_on(index)
        assert (label, info.name) == (f"cuda:{index}", card)


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_a_user_s_allocator_settings_stay(mixed_cards, allocator, environment, name):
    environment[name] = "expandable_segments:False"
    worker_on(0)
    stated = {key: value for key, value in environment.items() if "ALLOC_CONF" in key}
    assert (stated, allocator.settings) == ({name: "expandable_segments:False"}, [])


@pytest.mark.parametrize("supported", [True, False])
def test_expandable_segments_are_used_where_they_work(mixed_cards, allocator, supported):
    allocator.has_virtual_memory = supported
    assert worker_on(0)[2].kind == "cuda" and "PYTORCH_ALLOC_CONF" not in os.environ
    assert allocator.settings[-1] == f"expandable_segments:{supported}"


@pytest.mark.parametrize(("link", "rate"), [((5, 16), 55), ((4, 4), 7), (None, 0)])
def test_a_gpu_s_link_is_rated_by_its_generation_and_width(mixed_cards, monkeypatch, link, rate):
    def handle(uuid):
        if not link:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return {"GPU-slow": link}[uuid]

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMaxPcieLinkGeneration", lambda link: link[0])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrPcieLinkWidth", lambda link: link[1])
    assert round(describe_gpu(0).link_bandwidth / 1e9) == rate


ON_A_REAL_GPU = """
import torch
from raysharded.cluster.actor import CoreShare, StageActor
_, _, info = StageActor(0, True, 0).set_rank(0, CoreShare())
held = torch.empty(2**24, device="cuda")
print(info.identity, {segment["is_expandable"] for segment in torch.cuda.memory_snapshot()})
"""


@pytest.mark.gpu
@pytest.mark.parametrize("own", [{}, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}])
def test_a_stage_s_process_on_a_real_gpu(own):
    variables = {name: value for name, value in os.environ.items() if "ALLOC_CONF" not in name}
    command = [sys.executable, "-c", ON_A_REAL_GPU]
    result = subprocess.run(command, env=variables | own, capture_output=True, text=True)
    assert result.stdout.split() == [describe_gpu(0).identity, str({not own})], result.stderr


def test_a_driver_that_is_too_old_is_named_with_torch(tiny, environment, monkeypatch):
    def fail(*_):
        raise RuntimeError(TOO_OLD)

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # PyTorch asks NVML for this.
    monkeypatch.setattr(torch.cuda, "get_device_properties", fail)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "535.183.01")
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: 12020)
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    with pytest.raises(InputError) as caught:
        ShardedModel.load(tiny, quantize="none")
    [line] = str(caught.value).splitlines()
    for part in (torch.__version__, "CUDA 13.0", "535.183.01", "CUDA 12.2", "too old"):
        assert part in line
    assert str(worker_on(0)) == line
