"""Plans for the shipped shapes on imagined GPUs."""

from functools import cache
from pathlib import Path

from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.quantize import Quantization
from raysharded.checkpoint.storage import Storage
from raysharded.config import GIB, LoadOptions
from raysharded.planning.planner import make_plan
from raysharded.stage.device import DeviceInfo

CONFIGS = Path(__file__).parents[2] / "configs"


@cache
def spec_of(shape):
    return Checkpoint(LoadOptions(model=CONFIGS / "shapes" / shape), "nf4").spec


def gpus(*sizes, **traits):
    return [DeviceInfo("cuda", "GPU", str(i), size * GIB, **traits) for i, size in enumerate(sizes)]


def plan(shape, devices, adapters=(), **options):
    """`shape` is a name or a spec."""
    spec = spec_of(shape) if isinstance(shape, str) else shape
    options = LoadOptions(model="m", **options)
    if options.random_weights:
        storage = Storage.random(spec, options.quantize)
    else:
        storage = Storage.quantized(spec, Quantization(options.quantize or "nf4", 128))
    return make_plan(spec, storage, options, devices, adapters)


def counts(made):
    return [len(stage.config.layers) for stage in made.stages]
