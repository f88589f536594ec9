import json
import shutil
import sys

import pytest

from raysharded import Sampling
from raysharded.launch import Launcher
from raysharded.terminal import printable
from tests import support


def test_generate_as_a_program(tiny, oracle):
    pytest.importorskip("ray")
    flags = ["--quantize", "none", "--dtype", "float32", "--stages", 2, "--max-new-tokens", 8]
    result = support.run_command("generate", "--model", tiny, "--prompt", "the", *flags, "--json")
    answer = json.loads(result.stdout)
    assert answer["token_ids"] == support.oracle_greedy(oracle, [1, support.VOCABULARY["▁the"]], 8)
    assert (result.returncode, answer["finish_reason"]) == (0, "length")
    starts = [line.split()[0] for line in result.stderr.splitlines()]
    assert starts == ["Weights", "Speculation:", "Stage", "Stage", "Loaded"]


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ([], {"temperature": 0}),
        (["--do-sample", "--top-k", 9], {"top_k": 9}),
        (
            ["--temperature", 3, "--stop", "a", "--stop", "e"],
            {"temperature": 3, "stop": ["a", "e"]},
        ),
    ],
)
def test_generate_streams_a_chat(run, tiny, flags, settings):
    loading = ["--model", tiny, "--quantize", "none", "--dtype", "float32"]
    code, out, _ = run(
        "generate", *loading, "--chat", "the", "--max-new-tokens", 20, "--seed", 1, *flags
    )
    with support.load_in_process(tiny) as model:
        prompt = model._runtime.tokenizer.encode("<s>[the]:", add_special_tokens=False)
        [expected] = model.generate([prompt], Sampling(max_tokens=20, seed=1, **settings))
    assert (code, out) == (0, expected.text + "\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "/no/such\x1b[2J"], "There is no folder /no/such\\x1b[2J"),
        (["--gpu-memory", "1MiB", "1MiB"], "short"),
        (["--stages", 6], "6 stages are too many for a model of 5 layers"),
        (["--prompt", ""], "The prompt is empty"),
        (["--prompt", "a " * 300], "context length is 256 tokens"),
        (["--max-context", 16, "--prompt", "a " * 20], "context length is 16 tokens"),
        (["--model", "~nobody-here/model"], "There is no folder ~nobody-here"),
        (["--model", "m" * 300], "There is no folder mmm"),
        (["--config", "~nobody-here/a.yaml"], "Cannot read the config file"),
        (["--gpus", 99], "GPU 99"),
        (["--top-p", 2], "top_p"),
        (["--stage", 2], "unrecognized arguments"),
        (["--config", "absent.yaml"], "Cannot read the config file"),
        (["--adapter", "/no/such"], "There is no folder /no/such"),
        (["--use-adapter", "other"], "other is not one of the adapters"),
        (["--num_beams", 4], "Beam search is not supported"),
        (["--max-length", 2], "leaves none for the answer"),
        (["--input", "x"], "--input goes with --instruction"),
        (["--wbits", 4], "model.safetensors is dense"),
        (["--model", "opt-6.7b-4bit"], "OPT architecture"),
    ],
    ids=range(20),
)
def test_mistakes_get_one_line_before_anything_starts(run, tiny, flags, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delattr(Launcher, "start")
    code, out, err = run("generate", "--model", tiny, "--prompt", "a", *flags)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_preset_without_weights_is_refused(run):
    code, out, err = run("generate", "--model", "llama-7b-4bit", "--prompt", "a")
    assert (code, out) == (2, "") and "has no weights of its own" in err.splitlines()[-1]


def test_an_unknown_hub_model(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = support.run_command("plan", "--model", "nobody/nothing")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "nobody/nothing was not found" in result.stderr


def test_plan_needs_no_ray_and_no_weights(run, pytestconfig, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    flags = ["--model", pytestconfig.rootpath / "configs/shapes/llama-65b", "--gpu-memory", 32, 16]
    plan = json.loads(run("plan", *flags, "--json")[1])
    first, second = plan["stages"]
    assert plan["max_context"] == 2048
    assert first["layers"] == [0, second["layers"][0]] and second["layers"][1] == 80
    assert 15 * 2**30 < second["peak_bytes"] <= second["budget_bytes"] == 16 * 2**30
    rows = [line for line in run("plan", *flags)[1].splitlines() if "%" in line]
    assert len(rows) == 2 and all("█" in row for row in rows)


def test_plan_predicts_the_speed(run, tiny, pytestconfig):
    def predicted(*flags, shape="llama-3-8b"):
        model = ["--model", pytestconfig.rootpath / "configs/shapes" / shape, "--quantize", "int4"]
        return json.loads(run("plan", *model, *flags, "--json")[1])["prediction"]

    h100 = ["--bandwidth", 3350, "--gpu-memory", 78]
    # Against measurements in docs/performance.md.
    assert predicted(*h100, "--hop-ms", 0.001)["tokens_per_second"] == pytest.approx(438, rel=0.1)
    assert predicted(*h100, 78)["tokens_per_second"] == pytest.approx(333, rel=0.1)
    near, far = (predicted(*h100, 78, 78, "--hop-ms", ms)["tokens_per_second"] for ms in (1, 21))
    assert 1 / far - 1 / near == pytest.approx(0.06)
    assert predicted("--gpu-memory", 78)["stage_ms"] > predicted(*h100)["stage_ms"]
    assert predicted("--train", "--gpu-memory", 78) is None

    assert "tokens/s, with 1,000 GB/s (assumed" in run("plan", "--model", tiny, *h100[2:])[1]
    assert "Predicted for one stream" in run("plan", "--model", tiny)[1]
    for wrong in (["--hop-ms", "nan"], ["--bandwidth", 0], ["--train", "--hop-ms", 1]):
        code, _, err = run("plan", "--model", tiny, *wrong)
        assert code == 2 and wrong[-2].lstrip("-") in err


def test_plan_checks_the_headers(run, tiny, tmp_path):
    path = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    code, _, err = run("plan", "--model", path.parent)
    assert code == 2 and "truncated" in err
    path = path.rename(tmp_path / "apart.safetensors")
    assert "truncated" in run("plan", "--model", tmp_path / "model", "--weights", path)[2]


@pytest.mark.parametrize("weights", [[], ["--random-weights"]])
def test_bench_has_a_row_per_system_and_case(run, tmp_path, weights):
    pytest.importorskip("bitsandbytes")
    # With AVX-512, bitsandbytes cannot run rows that end inside a block.
    tiny = support.save_llama(tmp_path, intermediate_size=128)
    sizes = ["--prompt-tokens", 20, "--new-tokens", 4, "--batches", 1, 3, 70, "--repeats", 1]
    sizes += ["--peers", "transformers"]
    code, out, _ = run("bench", "--model", tiny, *weights, *sizes, "--in-process", "--json")
    report = json.loads(out)
    cases = {}
    for row in report["rows"]:
        cases.setdefault(row["system"], []).append((row["case"], row["batch"]))
        assert row["tokens_per_second"] > 0 and (row["floor_share"] is None) == (
            row["case"] == "prefill"
        )
    ours, *peers = cases.values()
    assert code == 0 and ours == [("prefill", 1), ("decode", 1), ("decode", 3)]
    assert len(peers) >= 2 and all(peer == [*ours, ("decode", 70)] for peer in peers)
    assert [name.endswith("batch 70") for name in report["skipped"]] == [True]


def test_bench_runs_llama_cpp_or_says_what_it_lacks(run, tiny):
    sizes = ["--prompt-tokens", 8, "--new-tokens", 2, "--batches", 2, "--repeats", 1, "--json"]
    out = run("bench", "--model", tiny, "--in-process", "--peers", "llama.cpp", *sizes)[1]
    report, name = json.loads(out), "llama.cpp Q4_0"
    if support.DEVICE.type != "cpu":
        pytest.skip("it is a peer only on CPUs")
    if shutil.which("llama-batched-bench"):
        assert [row["batch"] for row in report["rows"] if row["system"] == name] == [1, 2]
    else:
        assert "llama-batched-bench on the PATH" in report["skipped"][name]


def test_bench_times_guessing_and_refuses_what_it_cannot_do(run, tmp_path):
    shape = support.save_llama(tmp_path, max_position_embeddings=1024, num_hidden_layers=1)
    flags = ["bench", "--model", shape, "--quantize", "none", "--in-process", "--repeats", 1]
    code, out, _ = run(*flags, "--speculation", "--new-tokens", 3, "--json")
    assert (
        code == 0 and [each["unit"] for each in json.loads(out)["comparisons"]] == ["tokens/s"] * 4
    )
    drafting = ["--random-weights", "--draft-model", shape, "--prompt-tokens", 8, "--json"]
    out = run(*flags, "--speculation", "--new-tokens", 12, *drafting)[1]
    assert [each["unit"] for each in json.loads(out)["comparisons"]] == ["tokens/s", "drafts", "ms"]
    assert "needs --stages 2" in run(*flags, "--splitting")[2]
    assert "--matmul does not go with --memory" in run(*flags, "--matmul", "--memory")[2]


def test_bench_compares_the_prefix_cache_and_adapters(run, tmp_path):
    shape = support.save_llama(tmp_path, max_position_embeddings=1024, num_hidden_layers=1)
    flags = ["--model", shape, "--quantize", "none", "--in-process", "--repeats", 1, "--json"]
    sizes = ["--prompt-tokens", 8, "--new-tokens", 2]
    code, out, _ = run("bench", *flags, *sizes, "--serving", "prefix", "adapters")
    found = json.loads(out)["comparisons"]
    assert code == 0 and [each["unit"] for each in found] == ["ms", "tokens/s", "tokens/s"]
    assert all(each["ratio"] == each["value"] / each["against"] > 0 for each in found)
    code, _, err = run("bench", *flags, *sizes, "--max-context", 512, "--serving")
    assert code == 2 and "1016 tokens" in err


def test_control_characters_are_shown_not_obeyed():
    assert printable("a\x1b[0m\r\x9b\n\t中") == "a\\x1b[0m\\x0d\\x9b\n\t中"
