"""The Triton kernels on the padded layout of a prompt graph."""

import pytest
import torch

from raysharded.kernels.gated_delta import DeltaInputs, DeltaState
from raysharded.stage.inputs import Layout
from tests.kernels.cases import paged_case
from tests.kernels.test_gated_delta import TOLERANCE, Case
from tests.steps import context_of
from tests.support import DEVICE, relative_error

only_triton = pytest.mark.parametrize(
    "setup", [("triton", torch.float16)], indirect=True, ids=["triton"]
)


def padded(x, tokens):
    return torch.cat((x, x.new_full((tokens - len(x), *x.shape[1:]), torch.nan)))


@only_triton
@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("spans", [[(40, 1), (3, 1), (0, 20), (17, 5)], [(5, 32)]], ids=len)
def test_attention(setup, spans, window):
    (kernels, dtype), layout = setup, Layout(tokens=32, sequences=6, decodes=3)
    queries, cache, batch, expected = paged_case(
        spans, 2, 1, 16, dtype, DEVICE, window, layout=layout
    )
    out = kernels.attention(padded(queries, layout.tokens), cache, batch, window)
    assert relative_error(out[: len(queries)], expected) < TOLERANCE[dtype]
    assert not out[len(queries) :].any()


@only_triton
def test_the_delta_rule_leaves_other_rows_alone(setup):
    (kernels, dtype), layout = setup, Layout(tokens=32, sequences=6, decodes=3, recurrent=True)
    case = Case(1, 2, 16, 32, dtype)
    state, a, b = DeltaState(*(stack[:, 1] for stack in case.stacks)), *map(case.tokens, (6, 22))

    def run(spans, *pieces):
        inputs = DeltaInputs(*padded(torch.cat(pieces), layout.tokens).split(case.widths, 1))
        batch = context_of(spans, DEVICE, layout=layout).states
        out = kernels.gated_delta(inputs, case.weights, state, batch)
        return out[: sum(map(len, pieces))].split([*map(len, pieces)])

    first, second = run([(0, 5), (0, 3)], a[:5], b[:3]), run([(5, 1), (3, 19)], a[5:], b[3:])
    for tokens, *pieces in zip((a, b), first, second, strict=True):
        assert relative_error(torch.cat(pieces), case.expected(tokens)) < TOLERANCE[dtype]
    assert all(stack[2:].isnan().all() for stack in case.stacks)
