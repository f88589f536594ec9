import json

from raysharded.bench import load
from raysharded.bench.client import Client
from raysharded.bench.report import Report, Workload
from tests.serving import servers


def test_the_load_cases_run_on_random_weights_with_the_made_up_tokenizer(tmp_path, monkeypatch):
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    shape |= {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 400}
    (tmp_path / "config.json").write_text(json.dumps(shape))
    load.save_word_tokenizer(400, tmp_path)
    for name, length in (("_ONE", 9), ("_SHORT", 3), ("_MIXED", 999), ("_LONG", 40)):
        monkeypatch.setattr(load, name, (length, length))
    report = Report("CPU", 64)
    with servers.in_process(tmp_path, random_weights=True, stages=1, max_context=64) as server:
        load.LoadBench(Client(server.port, server.key), Workload(0, 3, [], 1), 400, report).run()
        metrics = server.metrics()
    kinds = ["greedy", "sampled", "penalties", "JSON schema"]
    assert [(row.streams, row.case) for row in report.load] == [
        (1, "first token"),
        *((streams, kind) for streams in (1, 64) for kind in kinds),
        (256, "sampled"),
        (1, "sampled"),
    ]
    assert list(report.skipped) == ["sampled, 64 stream(s), prompts up to 999"]
    assert [each.unit for each in report.comparisons] == ["tokens/s"] * 4 + ["ms"]
    assert metrics["generated_tokens_total"] == 20 + 2 + 3 * (16 + 4 + 4 * 64 + 256 + 1)
