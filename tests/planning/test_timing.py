from dataclasses import replace

import pytest
import torch

from raysharded.checkpoint.quantize import Quantization
from raysharded.checkpoint.storage import Storage
from raysharded.layers.caches import Recurrent
from raysharded.planning.footprint import Footprint
from raysharded.planning.forecast import forecast
from raysharded.planning.timing import DecodeBatch, TimeModel, bandwidths, experts_read
from tests.planning.plans import counts, gpus, plan, spec_of

H100 = 3352e9


def milliseconds(spec, rows, context, layers=None):
    footprint = Footprint(spec, Storage.quantized(spec, Quantization("int4", 128)), torch.bfloat16)
    model = TimeModel(footprint, DecodeBatch(rows, context), "cuda", "Triton", graphs=True)
    return 1e3 * model.seconds(layers or range(spec.num_layers), H100)


def with_caches(change):
    """Llama-3-8B's shape, with `change(layer, cache)` as each layer's cache."""
    spec = spec_of("llama-3-8b")
    caches = {layer: [change(layer, own)] for layer, [own] in spec.caches_by_layer.items()}
    vars(changed := replace(spec))["caches_by_layer"] = caches
    return changed


@pytest.mark.parametrize(
    ("shape", "options", "stages", "hop_ms", "measured", "error"),
    [
        ("llama-3-70b", {"quantize": "int4"}, 1, 0, 61.2, 0.06),
        ("llama-3-8b", {"quantize": "int4", "cuda_graphs": False}, 1, 0, 66.3, 0.02),
        ("llama-3-8b", {"quantize": "int4", "kernels": "torch"}, 1, 0, 6.8, 0.01),
        ("llama-3-8b", {"quantize": "none"}, 1, 0, 139, 0.12),
        ("llama-13b", {"quantize": "int4"}, 1, 0, 210, 0.20),
        ("llama-3-8b", {"quantize": "int4"}, 1, 0.05, 449, 0.11),
        ("llama-3-8b", {"quantize": "int4"}, 1, 4.3, 137, 0.03),
        ("llama-3-8b", {"quantize": "int4"}, 2, 0.05, 333, 0.09),
        ("llama-3-8b", {"quantize": "Q4_0", "random_weights": True}, 1, 0.05, 451, 0.08),
        ("llama-3-8b", {"quantize": "Q4_K_M", "random_weights": True}, 1, 0.05, 417, 0.04),
        ("llama-65b", {"quantize": "int4"}, 2, 0.05, 60.9, 0.08),
        ("llama-30b", {"quantize": "none"}, 4, 0.05, 38.9, 0.02),
        ("qwen3-30b-a3b", {"quantize": "int4"}, 1, 0.05, 498, 0.03),
        ("qwen3.5-35b-a3b", {"quantize": "int4"}, 1, 0.05, 452, 0.09),
        ("qwen3.5-27b", {"quantize": "int4"}, 1, 0.05, 129, 0.09),
    ],
    ids=str,
)
def test_the_rows_of_the_performance_page(shape, options, stages, hop_ms, measured, error):
    made = plan(shape, gpus(*[78] * stages), **options)
    has_links = 0 < hop_ms < 1
    predicted = forecast(made, [H100] * stages, hop_ms / 1e3, has_links).tokens_per_second
    assert predicted == pytest.approx(measured, rel=error)


def test_a_long_context_costs_what_was_measured():
    spec = with_caches(lambda _, own: own)  # Its cache is that of the Mistral-7B that was measured.
    slowing = milliseconds(spec, 1, 16384) - milliseconds(spec, 1, 512)
    assert slowing == pytest.approx(1e3 / 300 - 1e3 / 407, rel=0.05)


def test_a_window_and_a_state_do_not_slow_with_the_context():
    def mixed(layer, own):
        return [own, replace(own, window=1024), Recurrent(per_request=2**21)][layer % 3]

    spec = with_caches(mixed)
    full, window, state = (
        [milliseconds(spec, 8, context, range(i, i + 1)) for context in (256, 1024, 32768)]
        for i in (3, 4, 5)
    )
    assert full[0] < full[1] < full[2] / 2
    assert window == [full[0], full[1], full[1]]
    assert state == [full[1]] * 3  # 1,024 tokens take 4 MiB, and a state is read and written.


def test_layers_with_a_window_count_for_less_in_the_split():
    spec = with_caches(lambda layer, own: replace(own, window=128) if layer < 16 else own)
    windowed, plain = (counts(plan(own, gpus(200, 200))) for own in (spec, "llama-3-8b"))
    assert windowed[0] > plain[0]


def test_more_rows_read_more_experts_but_the_same_dense_weights():
    experts = next(linear for linear in spec_of("qwen3-30b-a3b").linears() if linear.num_experts)
    scores = torch.rand(500, 8, 128, generator=torch.Generator().manual_seed(0))
    distinct = [len(step.unique()) for step in scores.topk(8).indices]
    assert experts_read(experts, 8) == pytest.approx(sum(distinct) / 500, rel=0.01)
    assert (experts_read(experts, 1), experts_read(experts, 10**4)) == (8, 128)

    dense, mixture = spec_of("llama-3-8b"), spec_of("qwen3-30b-a3b")
    assert milliseconds(dense, 8, 0) == milliseconds(dense, 1, 0)
    assert milliseconds(mixture, 8, 0) > 1.3 * milliseconds(mixture, 1, 0)


def test_an_assumed_bandwidth_is_not_weighed_against_a_rated_one():
    unknown, rated = gpus(8, 8)[0], gpus(8, bandwidth=3e12)[0]
    assert bandwidths([rated, rated]) == [3e12, 3e12]
    assert bandwidths([rated, unknown]) == [1e12, 1e12]
