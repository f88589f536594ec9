"""The memory model of training through experts, against what they allocate."""

from functools import partial

import pytest
import torch

from raysharded.config import LoadOptions, TrainOptions
from raysharded.kernels.interface import GpuTraits
from raysharded.kernels.moe import Activation
from raysharded.kernels.reference import TorchKernels, matmul
from raysharded.kernels.reference.moe import activate
from raysharded.launch import Launcher
from raysharded.layers.lora import Dropout, TrainableAdapter
from raysharded.layers.moe import Experts, FusedMoE
from raysharded.layers.training_context import TrainingContext
from raysharded.planning.planner import make_plan
from raysharded.planning.training_experts import expert_bytes
from raysharded.stage.device import describe_cpu
from raysharded.stage.model_runner import ModelRunner
from raysharded.training.lora import choose_targets
from tests import support
from tests.checkpoint.packers import Packing, pack_folder
from tests.planning.test_memory import traced

CPU, TOKENS = torch.device("cpu"), 1000


def with_own_functions(experts, x, ctx):
    """As transformers' layers call them, for a model like gpt-oss."""

    def activation(rows, ids):
        return activate(rows + rows[:8].detach()[ids], Activation("clamped_swiglu", 1.7, 7.0))

    weights, ids = x[:, :8].softmax(1).topk(4)
    return experts(x, ids, weights, ctx, activation, lambda rows, ids: rows + x.detach()[ids])


@pytest.mark.parametrize("kernel_set", ["PyTorch", "Triton"])
@pytest.mark.parametrize(
    ("width", "packing", "dropout", "options"),
    [
        (32, None, 0.0, {"dtype": "float16"}),
        (32, None, 0.0, {"model_impl": "transformers"}),
        (384, None, 0.1, {}),
        (64, Packing("gptq", group=32, order="own"), 0.1, {}),
    ],
    ids=range(4),
)
def test_a_mixture_stays_within_its_bytes(
    tmp_path, monkeypatch, kernel_set, width, packing, dropout, options
):
    kernels = TorchKernels()
    if kernel_set == "Triton":  # What they allocate does not depend on what they compute.
        triton = pytest.importorskip("triton")
        from raysharded.kernels.cuda import TritonKernels

        monkeypatch.setattr(triton.KernelInterface, "__getitem__", lambda *_: lambda *a, **k: None)
        kernels = TritonKernels(CPU, GpuTraits(8, 99 * 1024), slab_bytes=2**27)
    shape = {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": width}
    support.save_llama(
        tmp_path, model_type="qwen3_moe", hidden_size=128, num_hidden_layers=1, **shape
    )
    if packing:
        pack_folder(tmp_path, packing)
    options = {"dtype": "float32", "quantize": None if packing else "none"} | options
    (launcher := Launcher(LoadOptions(model=tmp_path, **options))).preflight()
    spec, storage = launcher.checkpoint.spec, launcher.checkpoint.storage
    plan = make_plan(spec, storage, launcher.options, [describe_cpu(1)])
    stage = ModelRunner(plan.stages[0].config, CPU)
    list(stage.load(launcher.checkpoint.files))
    block = next(each for each in stage.model.modules() if isinstance(each, FusedMoE | Experts))
    if isinstance(block, Experts):
        block = partial(with_own_functions, block)

    targets = choose_targets(spec, TrainOptions(target_modules=["experts"]))
    noise = torch.arange(TOKENS, dtype=torch.int32)
    ctx = TrainingContext(
        kernels,
        *[noise] * 3,
        sequences=[],
        packing=None,
        updates=TrainableAdapter(spec.linears(), targets, CPU, plan.dtype).updates,
        dropout=Dropout(dropout, noise) if dropout else None,
        anchor=torch.empty(0),
    )
    x = torch.randn(TOKENS, 128, dtype=plan.dtype, requires_grad=True)
    # The output stands for the input, which the block keeps.
    out, kept, forward = traced(lambda: block(x, ctx))
    *_, backward = traced(lambda: torch.autograd.grad(out, x, x.detach(), retain_graph=True))

    planned = expert_bytes(plan.footprint, 0, targets, bool(dropout), kernel_set)
    scratch = matmul.scratch_bytes(plan.footprint.largest_packed, "cpu")
    peak = max(forward, kept + backward)
    assert 0.6 * TOKENS * planned.kept < kept <= TOKENS * planned.kept
    assert 0.4 * TOKENS * sum(planned) < peak <= TOKENS * sum(planned) + scratch
