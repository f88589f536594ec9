import numpy as np
import pytest
import torch

from raysharded.kernels.reference import TorchKernels
from raysharded.layers.lora import Dropout, Target, TrainableAdapter
from raysharded.layers.weights import LinearSpec
from tests.support import load_in_process, relative_error
from tests.training.reference import random_rows

LINEAR = LinearSpec(("a", "b", "c"), (8, 4, 4), 300)


@pytest.fixture
def adapter():
    adapter = TrainableAdapter(
        [LINEAR], {"a": Target(2, 1.5), "c": Target(3, 0.5)}, torch.device("cpu"), torch.float32
    )
    chance = np.random.default_rng(0)
    shapes = {"a": ((2, 300), (8, 2)), "c": ((3, 300), (4, 3))}
    adapter.write(
        "weights", {n: [chance.normal(size=s) for s in pair] for n, pair in shapes.items()}
    )
    return adapter


def dropout_of(share, tokens):
    noise = np.random.RandomState(1).randint(-(2**31), 2**31, tokens, np.int32) | 1
    return Dropout(share, torch.from_numpy(noise))


@pytest.mark.parametrize("share", [0.05, 0.5])
def test_inputs_are_dropped_independently_at_the_stated_rate(adapter, share):
    dropped = dropout_of(share, 4000).dropped(adapter.updates[LINEAR]).double()
    assert dropped.mean().item() == pytest.approx(share, rel=0.02)
    assert (dropped.mean(0) - share).abs().max() < 0.04
    assert (dropped.T.corrcoef() - torch.eye(300)).abs().max() < 0.12


def test_its_backward_pass_is_autograds(adapter):
    update, dropout = adapter.updates[LINEAR], dropout_of(0.3, 20)
    x, upstream = torch.randn(20, 300, requires_grad=True), torch.randn(20, 16)
    pairs = {
        n: [torch.tensor(m, requires_grad=True) for m in pair]
        for n, pair in adapter.read("weights").items()
    }
    kept = x * ~dropout.dropped(update) / 0.7
    a, c = (kept @ down.T @ up.T for down, up in pairs.values())
    expected = torch.cat((1.5 * a, torch.zeros(20, 4), 0.5 * c), 1)
    expected.backward(upstream)

    out, of_x = torch.zeros(20, 16), torch.zeros(20, 300)
    update.expand_into(out, shrunk := update.shrink(x.detach(), dropout))
    update.backward_into(of_x, upstream, x.detach(), shrunk, dropout)
    adapter.step(1, 0, 0, 10, TorchKernels())
    assert relative_error(out, expected) < 1e-5
    assert relative_error(of_x, x.grad) < 1e-5
    for name, moments in adapter.read("first_moment").items():
        for moment, matrix in zip(moments, pairs[name], strict=True):
            assert relative_error(torch.tensor(moment), matrix.grad) < 1e-5


def test_it_changes_the_losses_but_packing_does_not_change_it(tiny, tmp_path):
    run = {"steps": 5, "lr": 1e-2, "target_modules": ["all-linear", "lm_head"]}
    with load_in_process(tiny, stages=2) as model:
        plain, together, apart = (
            model.finetune(random_rows(8), tmp_path / str(index), **run, **settings).losses
            for index, settings in enumerate(
                ({}, {"lora_dropout": 0.3}, {"lora_dropout": 0.3, "micro_batch_size": 1})
            )
        )
    assert apart == pytest.approx(together, abs=1e-4)
    assert plain != pytest.approx(together, abs=1e-2)
