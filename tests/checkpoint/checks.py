"""What must hold for a checkpoint in any format, given the dense model that it stands for."""

import pytest

from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import LoadOptions
from tests import support
from tests.training import reference

PROMPT = support.random_prompt(20)


def assert_runs(folder, oracle, **options):
    with support.load_in_process(folder, stages=2, max_context=64, **options) as model:
        error = (model.logits(PROMPT) - support.oracle_logits(oracle, PROMPT)).abs().max()
        assert error < 1e-3, error
        [output] = model.generate([PROMPT], support.greedy(3))
        assert output.token_ids == support.oracle_greedy(oracle, PROMPT, 3)
        return model._runtime.checkpoint


def assert_trains(folder, twin, output):
    """With the losses and the gradients of peft."""
    rows, run = reference.random_rows(4, longest=12), {"steps": 2, "batch_size": 2, "lr": 3e-3}
    with support.load_in_process(folder, stages=2, max_context=64) as model:
        model.finetune(rows, output / "start", steps=1, batch_size=1, lr=0)
        result = model.finetune(rows, output / "end", **run)
    peft = reference.with_adapter(twin, output / "start", True).eval()
    losses, norms = reference.train(peft, rows, **run)
    assert result.losses == pytest.approx(losses, abs=1e-3)
    ours = [entry["grad_norm"] for entry in reference.read_log(output / "end")]
    assert ours == pytest.approx(norms, 1e-2)


def packings(checkpoint):
    """The bits and group size of each packed matrix. Configs do not give the scales' dtype."""
    spec, storage = checkpoint.spec, checkpoint.storage
    formats = {
        name: storage.format(one, part)
        for linear in spec.linears()
        for one in linear.members()
        for part, name in enumerate(one.names)
    }
    formats |= {tensor.name: storage.table_format(tensor) for tensor in spec.tensors()}
    encodings = {name: each.encoding for name, each in formats.items() if each.encoding}
    return {name: (x.bits, x.group_size, x.codebook) for name, x in encodings.items()}


def assert_declared_as_found(folder, **options):
    """So that a plan made before the download holds."""
    checkpoint = Checkpoint(LoadOptions(model=folder, **options))
    declared = packings(checkpoint)
    checkpoint.open_weights()
    assert declared and declared == packings(checkpoint)
