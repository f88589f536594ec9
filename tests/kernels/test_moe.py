"""The grouped kernels against their PyTorch definitions."""

from types import SimpleNamespace

import pytest
import torch

from raysharded.checkpoint.formats import DENSE
from raysharded.checkpoint.loader import RandomWeights
from raysharded.checkpoint.quantize import Quantization
from raysharded.checkpoint.storage import Storage
from raysharded.kernels.moe import Activation, RoutingRule
from raysharded.kernels.quantized import QuantizedWeight
from raysharded.kernels.reference import TorchKernels
from raysharded.kernels.reference import moe as reference
from raysharded.layers.linear import linears_of
from raysharded.layers.mlp import GatedMLP
from raysharded.layers.moe import FusedMoE, expert_reads
from raysharded.layers.router import Router
from raysharded.layers.weights import LinearSpec, load_weights, weights_of
from tests.kernels.cases import FORMATS, encoding_for, random_update, update_matrix
from tests.steps import context_of
from tests.support import DEVICE, relative_error

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
SILU, GELU = Activation("silu"), Activation("gelu_tanh")
CLAMPED = Activation("clamped_swiglu", 1.702, 1.5)
grouped = pytest.mark.parametrize(
    "setup",
    [("triton", torch.float16), pytest.param(("triton", torch.bfloat16), marks=pytest.mark.gpu)],
    ids=["float16", "bfloat16"],
    indirect=True,
)


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def random_stack(method, group, experts, outputs, inputs, dtype):
    """With its float32 matrices."""
    if method == "dense":
        stack = (torch.randn(experts, outputs, inputs) * inputs**-0.5).to(DEVICE, dtype)
        return stack, stack.float()
    method, _, ordered = method.partition("+")
    shape = (experts, outputs, inputs)
    stack = QuantizedWeight.empty(encoding_for(method, group, inputs), shape, DEVICE, bool(ordered))
    stack.random(inputs**-0.5)
    return stack, torch.stack([stack[index].dequantize() for index in range(experts)])


def no_reads(experts):
    return torch.zeros(experts + 1, dtype=torch.int64, device=DEVICE)


def assert_sorted(tiles, reads):
    """Every pair is in one tile of its expert, and no expert has more tiles than it needs."""
    ids, height = tiles.topk_ids.flatten().tolist(), tiles.pairs.shape[1]
    slots = zip(tiles.slots.tolist(), tiles.pairs.tolist(), strict=True)
    placed = [(pair, expert) for (expert, count), pairs in slots for pair in pairs[:count]]
    assert sorted(placed) == list(enumerate(ids))
    assert (tiles.slots[:, 1] > 0).sum() == sum(-(-ids.count(e) // height) for e in set(ids))
    assert reads.tolist() == [*(int(e in ids) for e in range(len(reads) - 1)), 1]


@grouped
@pytest.mark.parametrize(
    ("rule", "tokens"),
    [
        (RoutingRule(6, 2), 1),
        (RoutingRule(5, 3, renormalize=False), 20),
        (RoutingRule(12, 3, "sigmoid", scale=2.5, num_groups=4, top_groups=2), 3),
        (RoutingRule(33, 2, "sigmoid", renormalize=False), 33),
        *(
            on_gpu(rule, tokens)
            for rule in (RoutingRule(128, 8), RoutingRule(256, 8, "sigmoid", True, 2.5, 8, 4))
            for tokens in (1, 8, 16, 100, 2048)
        ),
    ],
)
def test_routing(setup, rule, tokens):
    moe, reads = setup[0].moe, no_reads(rule.num_experts)
    logits = torch.randn(tokens, rule.num_experts).to(DEVICE)
    correction, scales = (torch.rand(rule.num_experts).to(DEVICE) - 0.5 for _ in range(2))
    extras = (correction, None) if rule.scoring == "sigmoid" else (None, scales)
    tiles, weights = moe.route(logits, rule, *extras, reads)
    expected_ids, expected_weights = reference.route(logits, rule, *extras)
    assert tiles.topk_ids.tolist() == expected_ids.tolist()
    assert relative_error(weights, expected_weights) < 1e-5
    assert_sorted(tiles, reads)


@grouped
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_tokens_that_are_not_finite_get_distinct_experts_and_stay_so(setup):
    logits = torch.tensor([torch.nan, -torch.nan, torch.inf, 0.0])[:, None].repeat(1, 6)
    rule, reads = RoutingRule(6, 3, num_groups=3, top_groups=2), no_reads(6)
    tiles, weights = setup[0].moe.route(logits.to(DEVICE), rule, None, None, reads)
    assert all(len(set(ids) & set(range(6))) == 3 for ids in tiles.topk_ids.tolist())
    assert weights.isnan().any(1).tolist() == [True, True, True, False]
    assert_sorted(tiles, reads)


@pytest.mark.parametrize("groups", [(5, 2), (12, 6), (6, 1), (3, 0)])
def test_groups_that_cannot_supply_the_experts_are_refused(groups):
    with pytest.raises(ValueError, match="3 of 12 experts cannot be chosen from"):
        RoutingRule(12, 3, num_groups=groups[0], top_groups=groups[1])


@grouped
@pytest.mark.parametrize("tokens", [2, 19, 130])
def test_router_logits(setup, tokens):
    kernels, dtype = setup
    x, weight = (torch.randn(rows, 300).to(DEVICE, dtype) for rows in (tokens, 20))
    for bias in (None, weight[:, 0].clone()):
        expected = reference.router_logits(x, weight, bias)
        assert relative_error(kernels.moe.router_logits(x, weight, bias), expected) < 1e-5


@grouped
@pytest.mark.parametrize(
    ("method", "group", "activation", "tokens", "experts", "hidden", "width"),
    [
        ("int4", 128, SILU, 1, 4, 256, 128),
        ("4bit", 32, GELU, 20, 4, 96, 32),
        ("int4", 64, SILU, 170, 3, 64, 96),
        ("MXFP4", 32, CLAMPED, 3, 3, 128, 96),
        ("MXFP4", 32, CLAMPED, 40, 3, 64, 64),
        ("dense", 0, SILU, 7, 4, 70, 19),
        ("dense", 0, None, 50, 3, 136, 24),
        ("nf4", 0, None, 2, 3, 64, 64),
        ("int8", 0, SILU, 40, 3, 32, 32),
        ("3bit+order", 32, SILU, 2, 3, 64, 64),
        ("Q4_K", 0, SILU, 3, 2, 256, 256),
        ("IQ2_XS", 0, None, 2, 2, 256, 256),
        ("nvfp4", 0, SILU, 20, 3, 64, 32),
        *(on_gpu(kind, 128, SILU, n, 16, 512, 256) for kind in FORMATS for n in (1, 30, 300)),
        *(
            on_gpu(*kind, tokens, 16, 1344, 704)
            for kind in (("int4", 64, SILU), ("MXFP4", 32, CLAMPED))
            for tokens in (1, 8, 64, 700)
        ),
        on_gpu("int4", 128, GELU, 30, 16, 1024, 192),
        on_gpu("int4", 128, SILU, 2048, 16, 2048, 768),
        *(on_gpu("nf4", 0, GELU, tokens, 16, 1024, 256) for tokens in (5, 50, 300)),
        on_gpu("int4", 32, SILU, 5, 16, 1024, 256),
        on_gpu("4bit+order", 128, None, 30, 16, 1024, 256),
        on_gpu("dense", 0, SILU, 700, 16, 1024, 256),
    ],
)
def test_experts(setup, method, group, activation, tokens, experts, hidden, width):
    (kernels, dtype), top_k = setup, 2
    moe, reads = kernels.moe, no_reads(experts)
    # Uneven, so that tiles have every height.
    ids = (torch.randn(tokens, experts) + torch.linspace(2, 0, experts)).topk(top_k).indices
    tiles = moe.sort(ids := ids.to(DEVICE), reads)
    assert_sorted(tiles, reads)

    def expected(rows, matrices, bias):
        every = torch.einsum("pi,eoi->peo", rows.float(), matrices)
        every = every if bias is None else every + bias
        return every[range(len(rows)), ids.flatten()]

    def layer(outputs, inputs):
        bias = torch.randn(experts, outputs).to(DEVICE, dtype) if activation != SILU else None
        return *random_stack(method, group, experts, outputs, inputs, dtype), bias

    x = torch.randn(tokens, hidden).to(DEVICE, dtype)
    stack, matrices, bias = layer(2 * width if activation else width, hidden)
    rows, wanted = moe.up(x, stack, tiles, bias, activation), x.repeat_interleave(top_k, 0)
    wanted = expected(wanted, matrices, bias)
    wanted = reference.activate(wanted, activation) if activation else wanted
    assert relative_error(rows, wanted) < TOLERANCE[dtype]

    stack, matrices, bias = layer(hidden, width)
    out = moe.down(rows, stack, tiles, bias)
    assert relative_error(out, expected(rows, matrices, bias)) < TOLERANCE[dtype]


@grouped
@pytest.mark.parametrize(
    ("activation", "ranks", "tokens", "experts", "inputs", "outputs"),
    [
        (SILU, [2], 1, 3, 64, 600),
        (GELU, [3, 0, 20], 9, 3, 70, 38),
        (CLAMPED, [70, 16], 5, 2, 64, 64),
        (None, [5, 17], 60, 3, 136, 40),
        *(
            on_gpu(activation, [16, 0, 4], tokens, 64, *shape)
            for activation, shape in ((SILU, (2048, 1024)), (None, (512, 2048)))
            for tokens in (1, 8, 64, 2048)
        ),
        *(on_gpu(CLAMPED, [32, 80], tokens, 8, 2880, 5760) for tokens in (3, 300)),
    ],
)
def test_adapters_updates(setup, activation, ranks, tokens, experts, inputs, outputs):
    """Without an activation, the inputs have a row per pair, as the second linear's do."""
    (kernels, dtype), top_k = setup, 2
    ids = (torch.randn(tokens, experts) + torch.linspace(2, 0, experts)).topk(top_k).indices
    tiles = kernels.moe.sort(ids := ids.to(DEVICE), no_reads(experts))
    update = random_update(ranks, (outputs,), inputs, dtype, DEVICE, experts)
    adapters = ((torch.arange(tokens) + 1) % (len(ranks) + 1)).to(DEVICE, torch.int32)
    x = torch.randn(tokens if activation else tokens * top_k, inputs).to(DEVICE, dtype)
    base = torch.randn(tokens * top_k, outputs).to(DEVICE, dtype)

    rows, wanted = x.repeat_interleave(len(base) // len(x), 0).double(), base.double()
    slots = adapters.repeat_interleave(top_k)
    for slot in update.extents:
        for expert in range(experts):
            own = (slots == slot) & (ids.flatten() == expert)
            wanted[own] += rows[own] @ update_matrix(update, slot, expert).T
    wanted = reference.activate(wanted, activation) if activation else wanted
    out, again = (
        kernels.moe.add_low_rank(base.clone(), x, update, adapters, tiles, activation)
        for _ in range(2)
    )
    assert relative_error(out, wanted) < TOLERANCE[dtype] and out.equal(again)


@grouped
def test_combine(setup):
    kernels, dtype = setup
    rows, x, shared, gate = (torch.randn(n, 1100).to(DEVICE, dtype) for n in (6, 2, 2, 1))
    weights, gate = torch.rand(2, 3).to(DEVICE), gate / 30
    routed = reference.combine(rows.float(), weights)
    gated = shared * (x.float() @ gate.float().T).sigmoid()
    for extras, added in (((), 0), ((shared,), shared), ((shared, (x, gate)), gated)):
        out = kernels.moe.combine(rows, weights, *extras)
        assert relative_error(out, routed + added) < TOLERANCE[dtype]


def random_block(method, group, hidden, width, dtype, dense=()):
    rule = RoutingRule(4, 2, "sigmoid", scale=2.0)
    block = FusedMoE(
        "mlp",
        Router("mlp.gate", hidden, rule, bias=True, correction_bias="mlp.gate.bias"),
        width,
        shared_expert=GatedMLP("mlp.shared", hidden, width),
        shared_expert_gate="mlp.shared_gate",
    )
    spec = SimpleNamespace(
        tied=False,
        embedding="",
        embedding_matrix="",
        head_weight="",
        lm_head="",
        tensors=list,
        linears=lambda: [x for x in weights_of(block) if isinstance(x, LinearSpec)],
    )
    storage = Storage.quantized(spec, Quantization(method, group))
    storage.formats.update(dict.fromkeys(dense, DENSE))
    load_weights(block, RandomWeights(spec, storage, DEVICE, dtype))
    return block


def context(tokens, kernels):
    return context_of([(0, tokens)], DEVICE, kernels)


@grouped
@pytest.mark.parametrize("method", ["none", "int4"])
def test_the_grouped_kernels_agree_with_experts_that_run_one_by_one(setup, method):
    """With a gated shared expert, and with gate and up held apart."""
    kernels, dtype = setup
    block = random_block(method, 32, 64, 32, dtype, ["mlp.experts.{}.up_proj"])
    assert len(block.experts.up_proj.stacks) == (2 if method == "int4" else 1)

    x, routed_by = torch.randn(2, 3, 64).to(DEVICE, dtype)
    looped = block(x, context(3, TorchKernels()), routed_by)
    once = expert_reads(block)
    assert relative_error(block(x, context(3, kernels), routed_by), looped) < 2 * TOLERANCE[dtype]
    assert block.experts.grouped_reads[-1] == 1
    assert expert_reads(block) == (2, 2 * once.experts)


@grouped
def test_adapters_on_the_router_and_the_shared_expert_touch_only_their_steps(setup):
    kernels, dtype = setup
    block, x = random_block("none", 32, 64, 32, dtype), torch.randn(2, 64).to(DEVICE, dtype)
    plain, grouped_ctx, looped_ctx = (context(2, k) for k in (kernels, kernels, TorchKernels()))
    base = block(x, plain)
    for linear in (block.router.gate, block.shared_expert_gate, *linears_of(block.shared_expert)):
        linear.lora = random_update([2], linear.spec.parts, linear.spec.inputs, dtype, DEVICE)
    assert block(x, plain).equal(base)

    grouped_ctx.adapters = looped_ctx.adapters = torch.tensor([1, 0], device=DEVICE).int()
    out = block(x, grouped_ctx)
    assert relative_error(out, block(x, looped_ctx)) < 2 * TOLERANCE[dtype]
    assert relative_error(out[1], base[1]) < TOLERANCE[dtype] < relative_error(out[0], base[0])


@grouped
@pytest.mark.parametrize(
    ("method", "dense", "tokens", "stacks"),
    [
        ("none", [], 3, ["up_proj", "down_proj"]),
        ("int4", ["mlp.experts.{}.up_proj"], 3, ["up_proj"]),
        ("int4", [], 6, ["down_proj"]),
        *(on_gpu("int4", [], tokens, ["up_proj", "down_proj"]) for tokens in (1, 27, 300)),
    ],
)
def test_adapters_on_experts_run_grouped(setup, monkeypatch, method, dense, tokens, stacks):
    """Beside the base model, and in slices once a step is long."""
    (kernels, dtype), (hidden, width) = setup, (1024, 256) if DEVICE.type == "cuda" else (64, 32)
    block = random_block(method, 32, hidden, width, dtype, dense)
    x = torch.randn(tokens, hidden).to(DEVICE, dtype)
    plain, grouped_ctx, looped_ctx = (
        context(tokens, k) for k in (kernels, kernels, TorchKernels())
    )
    base = block(x, plain)
    for linear in (getattr(block.experts, name) for name in stacks):
        shape = linear.spec.lora_parts, linear.spec.inputs
        linear.lora = random_update([2, 5], *shape, dtype, DEVICE, experts=4)
    assert block(x, plain).equal(base)

    adapters = ((torch.arange(tokens) + 1) % 3).to(DEVICE, torch.int32)
    grouped_ctx.adapters = looped_ctx.adapters = adapters
    monkeypatch.setattr("raysharded.layers.moe.LOOPED_TOKENS", 4 if tokens == 6 else 2048)
    out = block(x, grouped_ctx)
    assert block.experts.grouped_reads[-1] == 3 + (tokens == 6)
    assert relative_error(out, block(x, looped_ctx)) < 2 * TOLERANCE[dtype]
    assert relative_error(out[0], base[0]) > 4 * TOLERANCE[dtype]
    if tokens > 2:
        assert relative_error(out[2], base[2]) < 2 * TOLERANCE[dtype]


@pytest.mark.gpu
@grouped
@pytest.mark.parametrize("tokens", [1, 8, 27])
def test_a_shared_expert_runs_in_the_routed_experts_launches(setup, tokens):
    kernels, dtype = setup
    block, x = (
        random_block("int4", 128, 1024, 320, dtype),
        torch.randn(tokens, 1024).cuda().to(dtype),
    )
    looped = block(x, context(tokens, TorchKernels()))
    block.shared_expert.gate_up_proj.forward = None
    assert relative_error(block(x, context(tokens, kernels)), looped) < 2 * TOLERANCE[dtype]
