"""The delta rule's kernels against its recurrence, token by token in float64."""

from itertools import accumulate

import pytest
import torch
from torch.nn.functional import conv1d, normalize, pad, rms_norm, silu, softplus

from raysharded.kernels.gated_delta import DeltaInputs, DeltaState, DeltaWeights
from raysharded.kernels.recurrent import Conv, StateMetadata
from raysharded.layers.gated_delta import GatedDeltaNet
from tests.kernels.cases import packing_of
from tests.support import DEVICE, relative_error

TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class Case:
    def __init__(self, key_heads, heads, key_size, value_size, dtype, device=DEVICE, silu=True):
        layer = GatedDeltaNet(
            "",
            8,
            num_key_heads=key_heads,
            num_value_heads=heads,
            key_size=key_size,
            value_size=value_size,
            taps=4,
            eps=1e-6,
        )
        self.widths, self.like = [*layer.in_proj_qkvz.spec.parts, heads, heads], (device, dtype)
        conv, norm = torch.randn(4, self.widths[0]), torch.rand(value_size) + 0.5
        rates, biases = -torch.logspace(-3, 1, heads), torch.linspace(0, -3, heads)
        self.weights = DeltaWeights(
            *(Conv(conv.to(*self.like)), rates.to(device), biases.to(device), norm.to(*self.like)),
            *(1e-6, key_heads, silu),
        )
        self.stacks = [
            torch.full((4, 2, *shape), torch.nan).to(device, own or dtype)
            for shape, own in layer.state_tensors
        ]

    def tokens(self, count):
        return torch.randn(count, sum(self.widths)).to(*self.like)

    def run(self, kernels, spans, stepwise, padding=0):
        """A span is a row, its first position, its tokens and how many of them are drafts."""
        rows, positions, tokens, drafts = zip(*spans, strict=True)
        lengths = [*map(len, tokens), *[0] * padding]
        columns = (
            [0, *accumulate(lengths)],
            *([*c, *[0] * padding] for c in (rows, positions, drafts)),
        )
        tensors = (torch.tensor(c, dtype=torch.int32, device=self.like[0]) for c in columns)
        inputs = DeltaInputs(*torch.cat(tokens).split(self.widths, 1))
        state = DeltaState(*(stack[:, 1] for stack in self.stacks))
        batch = StateMetadata(*tensors, stepwise + padding, max(lengths))
        return kernels.gated_delta(inputs, self.weights, state, batch).split(lengths)

    def expected(self, tokens):
        qkv, gate, beta, time_step = tokens.double().cpu().split(self.widths, 1)
        conv, rates, biases, norm = (
            each.double().cpu() for each in (self.weights.conv.weight, *self.weights[1:4])
        )
        state, outputs = torch.zeros(self.stacks[1].shape[2:]).double(), []
        heads, key_size, value_size = state.shape
        qkv = silu(conv1d(pad(qkv.T, (3, 0)), conv.T[:, None], groups=qkv.shape[1])).T
        for t, (qk, v) in enumerate(zip(*qkv.tensor_split([-gate.shape[1]], 1), strict=True)):
            q, k = normalize(qk.reshape(2, -1, 1, key_size), dim=-1).repeat_interleave(
                heads // self.weights.num_key_heads, 1
            )
            state = state * (rates * softplus(time_step[t] + biases)).exp()[:, None, None]
            delta = beta[t].sigmoid()[:, None, None] * (v.reshape(heads, 1, -1) - k @ state)
            state = state + k.mT @ delta
            outputs.append(rms_norm(q @ state / key_size**0.5, (value_size,), norm, 1e-6).flatten())
        return torch.stack(outputs) * (silu(gate) if self.weights.gate_is_silu else gate.sigmoid())


@pytest.mark.parametrize(
    "sizes", [(1, 2, 16, 32), pytest.param((16, 48, 128, 128), marks=pytest.mark.gpu)]
)
def test_prompts_decodes_and_drafts(setup, sizes):
    kernels, dtype = setup
    case = Case(*sizes, dtype)
    a, b, c, wrong = map(case.tokens, (145, 30, 5, 7))
    first = case.run(kernels, [(0, 0, c[:1], 0), (3, 0, a[:2], 0), (1, 0, b[:20], 0)], 1)
    second = case.run(kernels, [(0, 1, c[1:2], 0), (3, 2, a[2:140], 0)], 1)
    drafted = [(1, 20, torch.cat((b[20:24], wrong[:4])), 7), (0, 2, torch.cat((c[2:3], wrong)), 7)]
    drafted.append((3, 140, torch.cat((a[140:142], wrong[:1])), 2))
    third = case.run(kernels, drafted, 3, padding=2)
    accepted = torch.tensor([[3, 1], [1, 3]], dtype=torch.int32, device=DEVICE)
    kernels.accept_delta_drafts(DeltaState(*case.stacks), accepted)
    last = case.run(kernels, [(3, 142, a[142:], 0), (1, 24, b[24:], 0), (0, 3, c[3:], 0)], 3)
    for tokens, pieces in (
        (a, (first[1], second[1], third[2][:2], last[0])),
        (b, (first[2], third[0][:4], last[1])),
        (c, (first[0], second[0], third[1][:1], last[2])),
    ):
        expected = case.expected(tokens).split([*map(len, pieces)])
        assert max(map(relative_error, pieces, expected)) < TOLERANCE[dtype]
    assert all(stack[2].isnan().all() and stack[:, 0].isnan().all() for stack in case.stacks)


def test_one_token_over_and_over(setup):
    """Equal keys that hardly decay are the worst case for a chunk's triangular solve."""
    kernels, dtype = setup
    case = Case(1, 1, 32, 16, dtype, silu=False)
    tokens = case.tokens(1).repeat(70, 1)
    tokens[:, -2] = 6
    [out] = case.run(kernels, [(0, 0, tokens, 0)], 0)
    assert relative_error(out, case.expected(tokens)) < TOLERANCE[dtype]


def assert_trains(kernels, case, tokens, lengths):
    """The output, and the gradient of each kind of input apart."""
    tokens, exact = tokens.requires_grad_(), tokens.detach().double().requires_grad_()
    qkvz, ba = tokens.tensor_split([sum(case.widths[:2])], 1)
    out = kernels.packed_gated_delta(qkvz, ba, case.weights, packing_of(lengths))
    expected = torch.cat([case.expected(own) for own in exact.split(lengths) if len(own)])
    out.backward(upstream := torch.randn_like(out))
    expected.backward(upstream.to(expected))
    keys = (case.widths[0] - case.widths[1]) // 2
    widths = [keys, keys, case.widths[1], *case.widths[1:]]
    errors = [*map(relative_error, tokens.grad.split(widths, 1), exact.grad.split(widths, 1))]
    assert relative_error(out, expected) < TOLERANCE[tokens.dtype]
    assert all(error < 2 * TOLERANCE[tokens.dtype] for error in errors), errors


@pytest.mark.parametrize(
    ("sizes", "lengths", "silu"),
    [
        ((2, 4, 64, 16), [3, 0, 1, 126, 3, 0], True),
        ((1, 1, 128, 64), [64, 3], False),
        pytest.param((2, 6, 128, 128), [3, 0, 1, 270, 46, 9, 0], True, marks=pytest.mark.gpu),
        pytest.param((2, 2, 16, 32), [5], True, marks=pytest.mark.gpu),
    ],
)
def test_packed_examples_share_no_state_and_have_the_right_gradients(setup, sizes, lengths, silu):
    kernels, dtype = setup
    case = Case(*sizes, dtype, silu=silu)
    assert_trains(kernels, case, case.tokens(sum(lengths)), lengths)


@pytest.mark.parametrize("activated", [True, False])
def test_a_packed_convolution(setup, activated):
    kernels, dtype = setup
    weight, lengths = torch.randn(4, 136).to(DEVICE, dtype), [2, 0, 25, 10]
    x = torch.randn(37, 140).to(DEVICE, dtype).requires_grad_()
    exact, taps = x.detach().double().requires_grad_(), weight.double().T[:, None]
    out = kernels.packed_conv(x[:, 4:], Conv(weight, 3, activated), packing_of(lengths))
    examples = (pad(own.T, (9, 0)) for own in exact[:, 4:].split(lengths) if len(own))
    expected = torch.cat([conv1d(own, taps, dilation=3, groups=136).T for own in examples])
    expected = silu(expected) if activated else expected
    out.backward(upstream := torch.randn_like(out))
    expected.backward(upstream.double())
    assert relative_error(out, expected) < TOLERANCE[dtype]
    assert relative_error(x.grad, exact.grad) < TOLERANCE[dtype]
