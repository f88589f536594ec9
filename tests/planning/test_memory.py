"""The memory model against what CPU stages really allocate. tests/stage does so on a GPU."""

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from raysharded.checkpoint.quantize import Quantization
from raysharded.config import LoadOptions
from raysharded.launch import Blueprint
from raysharded.planning.plan import make_plan
from raysharded.stage.device import describe_cpu
from raysharded.stage.messages import Draw, Step
from raysharded.stage.stage import Stage
from tests import support


def traced(action):
    """The result, the bytes that PyTorch still holds afterwards, and the most that it held."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        result = action()
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = np.cumsum([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())])
    return result, held[-1], held.max()


def step_of(spans, hidden):
    spans = np.array([(before, new, new) for before, new in spans], np.int32).T
    tokens, blocks = spans[1].sum(), (-(-(spans[0] + spans[1]) // 16)).sum()
    draws = [Draw(row, 0, temperature=1, top_p=0.9, logprobs=3) for row in range(spans.shape[1])]
    step = Step(np.zeros(tokens, np.int32), spans, np.zeros(blocks, np.int32), draws)
    step.hidden = np.zeros((tokens, hidden), np.float32).view(np.uint8)
    return step


@pytest.mark.parametrize("method", ["none", "int4", "int8", "nf4"])
@pytest.mark.parametrize("vocabulary", [300, 32000])
def test_stages_stay_within_their_plan(tmp_path, method, vocabulary):
    if method == "nf4":
        pytest.importorskip("bitsandbytes")
        Quantization(method, 0).apply(torch.ones(1, 64))  # Its first use caches some tables.
    shape = {"hidden_size": 128, "intermediate_size": 352, "max_position_embeddings": 16384}
    support.save_llama(
        tmp_path, vocab_size=vocabulary, tie_word_embeddings=True, mlp_bias=True, **shape
    )
    blueprint = Blueprint(
        LoadOptions(model=tmp_path, quantize=method, max_batch=20, step_tokens=160)
    )
    files = blueprint.open_weights()

    for planned in make_plan(blueprint.spec, blueprint.options, [describe_cpu(1)] * 2).stages:
        stage, weights, _ = traced(lambda p=planned: Stage(p.config, torch.device("cpu")))
        assert 0 <= weights - planned.weight_bytes < 1024  # Rotary frequencies.
        _, kv, peak = traced(lambda s=stage: list(s.load(files)))
        assert kv == planned.kv_bytes
        assert peak <= max(kv, planned.workspace_bytes)

        peaks = [
            traced(lambda s=stage, spans=spans: s.run(step_of(spans, 128)))[2]
            for spans in ([(2000, 160)], [(16000, 160)], [(500, 1)] * 19 + [(0, 141)])
        ]
        assert max(peaks) <= planned.workspace_bytes
        assert peaks[1] < 1.02 * peaks[0]
