import json

import pytest

from raysharded.bench.report import Workload
from raysharded.bench.suite import Suite
from raysharded.cli.bench import _print
from raysharded.config import LoadOptions
from raysharded.errors import InputError
from tests.models import test_qwen3_moe


def test_a_mixtures_floor_follows_the_experts_that_steps_read(tmp_path, monkeypatch, capsys):
    layers, experts, top_k, one_expert = 3, 16, 2, 3 * 64 * 32 * 4
    settings = test_qwen3_moe.TestQwen3Moe.settings | {"num_experts": experts}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    monkeypatch.setattr("raysharded.bench.suite.copy_bandwidth", lambda _: 1e9)
    options = LoadOptions(model=tmp_path, random_weights=True, quantize="none", dtype="float32")
    report = Suite(options, None, in_process=True).speed(Workload(8, 16, [1, 6], 1), ())

    prefill, one, six = report.rows
    assert (prefill.distinct_experts, one.distinct_experts) == (None, top_k)
    assert six.distinct_experts == pytest.approx(experts * (1 - (1 - top_k / experts) ** 6), 0.25)
    first, second = (1e9 * x.floor_share * x.batch / x.tokens_per_second for x in (one, six))
    more_kv = 5 * (8 + 16 / 2) * layers * 2 * 2 * 16 * 4
    more_experts = (six.distinct_experts - top_k) * layers * one_expert
    assert second - first == pytest.approx(more_kv + more_experts)
    _print(report)
    assert "experts read" in capsys.readouterr().out


def test_offloading_replays_routings_on_both_models(tmp_path, capsys):
    sizes = {"num_experts": 16, "num_hidden_layers": 6, "moe_intermediate_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(test_qwen3_moe.TestQwen3Moe.settings | sizes))
    options = LoadOptions(
        model=tmp_path, random_weights=True, quantize="none", dtype="float32", num_gpus=0
    )
    with pytest.raises(InputError, match="offloads no experts"):
        Suite(options, None, in_process=True).offloading(Workload(8, 8, [1], 1))
    budgets = options.model_copy(update={"gpu_memory": (30 / 1024,), "cpu_memory": (1,)})
    report = Suite(budgets, None, in_process=False).offloading(Workload(8, 8, [1], 1))

    same, *_, uniform = report.offloading
    assert (same.hit_rate, same.lru_hit_rate, same.fetched_bytes) == (1, 1, 0)
    assert 0.1 < uniform.hit_rate < 0.7 and all(row.same_tokens for row in report.offloading)
    assert uniform.fetched_bytes == pytest.approx((1 - uniform.hit_rate) * 6 * 2 * 3 * 64 * 512 * 4)
    _print(report)
    assert "exact LRU" in capsys.readouterr().out
