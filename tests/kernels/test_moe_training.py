"""Training through routed experts, grouped and one by one, against autograd on dense matrices."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import relu, rms_norm

from raysharded.checkpoint.formats import DENSE
from raysharded.checkpoint.loader import RandomWeights
from raysharded.checkpoint.quantize import Quantization
from raysharded.checkpoint.storage import Storage
from raysharded.kernels.adamw import AdamWBuffers, AdamWStep
from raysharded.kernels.moe import Activation, RoutingRule
from raysharded.kernels.reference import moe as reference
from raysharded.layers.lora import Dropout, Target, TrainableAdapter
from raysharded.layers.moe import Experts
from raysharded.layers.training_context import TrainingContext
from raysharded.layers.weights import LinearSpec, load_weights
from tests.kernels.cases import FORMATS
from tests.kernels.test_moe import (
    CLAMPED,
    GELU,
    SILU,
    TOLERANCE,
    grouped,
    no_reads,
    on_gpu,
    random_stack,
)
from tests.support import DEVICE, relative_error

either_path = pytest.mark.parametrize(
    "setup",
    [("torch", torch.float32), ("triton", torch.float16), on_gpu(("triton", torch.bfloat16))],
    ids=["one by one", "float16", "bfloat16"],
    indirect=True,
)


def squared_relu(rows, experts):
    gate, up = rows.chunk(2, 1)
    return relu(gate).square() * up + 0.1 * experts[:, None].to(rows.dtype)


def normed(rows, experts):
    return rms_norm(rows.float(), rows.shape[1:]).to(rows.dtype) * (1 + experts[:, None] % 3)


def random_routing(tokens, experts, top_k):
    """Most tokens take the first expert, and none the last."""
    merits = torch.rand(tokens, experts - 1) + 0.7 * (torch.arange(experts - 1) == 0)
    return merits.topk(top_k).indices.to(DEVICE)


class Case:
    def __init__(self, setup, tokens, shape, method, ranks, dropout=0.0, bias=False, apart=False):
        (kernels, dtype), (count, top_k, hidden, width) = setup, shape
        stack = {"num_experts": count, "top_k": top_k}
        up = LinearSpec(("{}.gate", "{}.up"), (width,) * 2, hidden, stacked_name="up", **stack)
        down = LinearSpec(("{}.down",), (hidden,), width, stacked_name="down", **stack)
        self.experts = Experts(up, down, bias)
        self.linears = (self.experts.up_proj, self.experts.down_proj)
        specs = [linear.spec for linear in self.linears]
        names = dict.fromkeys(("embedding", "embedding_matrix", "head_weight", "lm_head"), "")
        spec = SimpleNamespace(tied=False, tensors=list, linears=lambda: specs, **names)
        storage = Storage.quantized(spec, Quantization(method, 32))
        storage.formats.update({"{}.up": DENSE} if apart else {})
        load_weights(self.experts, RandomWeights(spec, storage, DEVICE, dtype))
        for linear in self.linears if bias else ():
            linear.bias.normal_()

        self.targets = {name: Target(rank, 1.5) for name, rank in ranks.items()}
        self.adapter = TrainableAdapter(specs, self.targets, DEVICE, dtype)
        chance = np.random.default_rng(0)
        for name, pair in self.adapter.read("weights").items():
            drawn = [chance.normal(0, m.shape[2] ** -0.5, m.shape) for m in pair]
            self.adapter.write("weights", {name: drawn})

        noise = torch.randint(-(2**31), 2**31, (tokens,), dtype=torch.int32).to(DEVICE) | 1
        self.ctx = TrainingContext(
            kernels,
            *[noise] * 3,
            sequences=[],
            packing=None,
            updates=self.adapter.updates,
            dropout=Dropout(dropout, noise) if dropout else None,
            anchor=torch.empty(0, device=DEVICE, requires_grad=True),
        )
        self.x, self.upstream = torch.randn(2, tokens, hidden).to(DEVICE, dtype)
        self.ids = random_routing(tokens, count, top_k)
        self.weights = torch.rand(tokens, top_k).to(DEVICE)

    def ours(self, activation, finish=None, **changes):
        """The output, and the gradients of the input, the router's weights and the adapter."""
        x, weights = self.x.clone().requires_grad_(), self.weights.clone().requires_grad_()
        self.adapter.clear_gradients()
        out = self.experts(x, self.ids, weights, replace(self.ctx, **changes), activation, finish)
        gradients = [*torch.autograd.grad(out, [x, weights], self.upstream)]
        for update in self.adapter.updates.values():
            gradients += [update.lora_a_gradient.clone(), update.lora_b_gradients[0].clone()]
        return out.detach(), *gradients

    def expected(self, activation, finish=None):
        leaves = [
            each.to(torch.float32, copy=True).requires_grad_() for each in (self.x, self.weights)
        ]
        (x, weights), ids, top_k = leaves, self.ids.flatten(), self.ids.shape[1]

        def apply(linear, rows):
            out = rows.new_zeros(len(rows), linear.spec.outputs)
            if update := self.adapter.updates.get(linear.spec):
                pair = (update.lora_a, update.lora_bs[0])
                lora_a, lora_b = (m.to(torch.float32, copy=True).requires_grad_() for m in pair)
                leaves.extend((lora_a, lora_b))
                kept = rows
                if dropout := self.ctx.dropout:
                    kept = (
                        rows * ~dropout.dropped(update).repeat_interleave(top_k, 0) * dropout.gain
                    )
            for expert in ids.unique().tolist():
                member, own = linear.members[expert], ids == expert
                dense = (m if torch.is_tensor(m) else m.dequantize() for m in member.matrices)
                result = rows[own] @ torch.cat([m.float() for m in dense]).T
                if update:
                    result = result + 1.5 * kept[own] @ lora_a[expert].T @ lora_b[expert].T
                out[own] = result if member.bias is None else result + member.bias
            return out

        rows = apply(self.linears[0], x.repeat_interleave(top_k, 0))
        is_known = isinstance(activation, Activation)
        rows = reference.activate(rows, activation) if is_known else activation(rows, ids)
        rows = apply(self.linears[1], rows)
        rows = finish(rows, ids) if finish else rows
        out = (rows.unflatten(0, self.ids.shape) * weights[..., None]).sum(1)
        return out.detach(), *torch.autograd.grad(out, leaves, self.upstream.float())


SMALL, LARGE = (4, 2, 64, 32), (32, 4, 1024, 256)
BOTH, WIDELY_CLAMPED = {"up": 3, "down": 3}, CLAMPED._replace(limit=50.0)


@either_path
@pytest.mark.parametrize(
    ("given", "activation", "finish"),
    [
        ((5, SMALL, "int4", BOTH, 0.0, False, True), SILU, None),
        ((9, (3, 2, 40, 24), "none", BOTH, 0.3, True), WIDELY_CLAMPED, None),
        ((3, SMALL, "int8", {"down": 2}), squared_relu, normed),
        ((3, SMALL, "none", {"up": 2}), GELU, lambda rows, _: rows),
        ((1, SMALL, "int4", {}), SILU, None),
        *(on_gpu((n, LARGE, "int4", {"up": 16, "down": 16}), SILU, None) for n in (1, 60, 3000)),
        on_gpu((700, LARGE, "nf4", {"up": 5, "down": 80}, 0.1, True), WIDELY_CLAMPED, None),
        on_gpu((700, LARGE, "int8", BOTH, 0.0, False, True), squared_relu, normed),
    ],
)
def test_gradients_are_autograds(setup, given, activation, finish):
    case = Case(setup, *given)
    ours = case.ours(activation, finish)
    errors = [*map(relative_error, ours, expected := case.expected(activation, finish))]
    assert len(ours) == len(expected) and max(errors) < 2 * TOLERANCE[setup[1]], errors


@either_path
def test_recomputing_skips_the_second_linear_and_changes_no_gradient(setup, monkeypatch):
    """On a GPU, that also shows that the sums have a fixed order."""
    given = (3000, LARGE) if DEVICE.type == "cuda" else (3, SMALL)
    case = Case(setup, *given, "int4", BOTH)
    _, *whole = case.ours(SILU)
    if moe := setup[0].moe:
        monkeypatch.setattr(moe, "down", None)
    for member in case.linears[1].members:
        monkeypatch.setattr(member, "base_output", None)
    _, *recomputed = case.ours(SILU, recomputing=True)
    assert all(map(torch.equal, whole, recomputed))


@pytest.mark.gpu
@grouped
def test_both_passes_replay_in_a_cuda_graph(setup):
    case = Case(setup, 3000, LARGE, "int4", {"up": 16, "down": 16}, 0.1)
    case.ours(SILU)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = case.ours(SILU)
    case.ids.copy_(case.ids.flip(0) + 1)
    graph.replay()
    assert all(map(torch.equal, replayed, case.ours(SILU)))


@grouped
@pytest.mark.parametrize(
    ("method", "tokens"),
    [
        *(("4bit+order", 4), ("Q4_K", 2), ("IQ3_S", 2), ("nf4", 150)),
        *(on_gpu(method, 500) for method in (*FORMATS, "3bit+order", "dense")),
    ],
)
def test_the_inputs_gradient_through_a_cache_of_any_encoding(setup, method, tokens):
    (kernels, dtype), outputs = setup, 416 if DEVICE.type == "cuda" else 32
    stack, dense = random_stack(method, 64, 3, outputs, 256, dtype)
    ids = random_routing(tokens, 3, 2)
    tiles, gradient = kernels.moe.sort(ids, no_reads(3)), torch.randn(tokens, outputs).to(dense)
    expected = (gradient[:, None, None] @ dense[ids]).flatten(0, 2)
    if torch.is_tensor(stack):
        cached = stack.flip(0)
    else:
        cached = replace(stack, tables=stack.map_tables(lambda table: table.flip(0)))
    tiles = tiles._replace(matrices=2 - tiles.slots[:, 0])
    out = kernels.moe.training.linear_backward(gradient.to(dtype), cached, tiles)
    assert relative_error(out, expected) < TOLERANCE[dtype]


@grouped
@pytest.mark.parametrize("activation", [SILU, GELU, CLAMPED])
def test_activations_and_their_gradients(setup, activation):
    (kernels, dtype), width = setup, 1100
    gate_up, gradient = (2 * torch.randn(3, n).to(DEVICE, dtype) for n in (2 * width, width))
    leaves = [gate_up.float().requires_grad_(), torch.rand(3).to(DEVICE).requires_grad_()]
    activated = reference.activate(leaves[0], activation)
    expected = torch.autograd.grad(activated * leaves[1][:, None], leaves, gradient.float())
    ours = kernels.moe.training.activate_backward(gradient, gate_up, leaves[1].detach(), activation)
    assert max(map(relative_error, ours, (activated.detach(), *expected))) < TOLERANCE[dtype]
    assert kernels.moe.training.activate(gate_up, activation).equal(ours[0])


@grouped
@pytest.mark.parametrize(
    ("rule", "tokens"),
    [
        (RoutingRule(6, 2), 1),
        (RoutingRule(5, 3, renormalize=False), 3),
        (RoutingRule(12, 3, "sigmoid", scale=2.5, num_groups=4, top_groups=2), 3),
        (RoutingRule(33, 2, "sigmoid", renormalize=False), 2),
        on_gpu(RoutingRule(256, 8), 3000),
    ],
)
def test_routing_and_its_gradient(setup, rule, tokens):
    training = setup[0].moe.training
    logits, upstream = (torch.randn(tokens, n).to(DEVICE) for n in (rule.num_experts, rule.top_k))
    correction, scales = (torch.rand(rule.num_experts).to(DEVICE) - 0.5 for _ in range(2))
    extras = (correction, None) if rule.scoring == "sigmoid" else (None, scales)
    ids, weights = training.choose(logits, rule, *extras)
    of_logits = training.choose_backward(upstream, logits, ids, rule, extras[1])
    expected_ids, expected = reference.route(logits.requires_grad_(), rule, *extras)
    expected.backward(upstream)
    assert ids.tolist() == expected_ids.tolist()
    assert relative_error(weights, expected.detach()) < 1e-5
    assert relative_error(of_logits, logits.grad) < 1e-5


@either_path
def test_adamw_is_pytorchs(setup):
    kernels, dtype = setup
    buffers = AdamWBuffers(*torch.zeros(4, 2051).to(DEVICE), torch.zeros(2051).to(DEVICE, dtype))
    theirs = buffers.weights.normal_().clone()
    optimizer = torch.optim.AdamW([theirs], lr=0.1, weight_decay=0.3)
    for count in (1, 2, 3):
        theirs.grad = 0.25 * buffers.gradients.normal_()
        optimizer.step()
        kernels.adamw(buffers, AdamWStep.of(count, 0.1, 0.3, 0.25))
        assert relative_error(buffers.weights, theirs) < 1e-6
        assert buffers.rounded.equal(buffers.weights.to(dtype)) and not buffers.gradients.any()
