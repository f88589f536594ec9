"""What the commands choose where the flags are silent."""

import json
import shutil
from pathlib import Path

import pytest

from raysharded import InputError, ShardedModel
from raysharded.config import GIB, LoadOptions, ServeOptions
from raysharded.launch import Launcher
from raysharded.stage.device import DeviceInfo
from tests import flaky, support
from tests.cli.older_tools import LONG, WITHOUT_INPUT
from tests.training.reference import write_rows

SHAPES = Path(__file__).parents[2] / "configs/shapes"
RELEASED = Path(__file__).parents[1] / "training"
ROWS = [{"instruction": f"Say {word}.", "output": word} for word in "abc"]


def planned(run, shape, *flags):
    code, out, err = run("plan", "--model", SHAPES / shape, "--json", *flags)
    assert code == 0, err
    return json.loads(out), err


@pytest.mark.parametrize(
    ("shape", "flags", "method"),
    [
        ("llama-3-8b", "79", "none"),
        ("llama-3-8b", "24", "none"),
        ("llama-3-8b", "12", "int8"),
        ("llama-3-8b", "9", "nf4"),
        ("llama-3-8b", "11 --train", "nf4"),
        ("llama-3-8b", "11 --max-context 2048", "int8"),
        ("llama-3-8b", "24 --train", "none"),
        ("mistral-7b", "16", "int8"),
        ("mistral-7b", "16 --max-context 2048", "none"),
        ("llama-3-8b", "79 --quantize int4", "int4"),
    ],
)
def test_auto_takes_the_most_exact_form_that_fits(run, shape, flags, method):
    plan, err = planned(run, shape, "--gpu-memory", *flags.split())
    assert plan["quantize"] == method
    assert (f"--quantize auto takes {method}" in err) == ("--quantize" not in flags)


def test_defaults_give_way_before_the_precision_unless_adapters_are_expected(run):
    options = {"model": SHAPES / "llama-3-8b", "gpu_memory": [17.3]}
    alone = Launcher(LoadOptions(**options)).plan()
    assert (alone.storage.method, alone.spare_adapters, alone.limits.context) == ("none", 0, 8192)
    served = Launcher(ServeOptions(**options, adapter_root=".")).plan()
    assert (served.storage.method, served.spare_adapters) == ("int8", 3)


@pytest.fixture
def cards(monkeypatch):
    def install(*sizes, old=()):
        def describe(index, ask_free):
            traits = {"capability": (7, 0), "obstacle": "old"} if index in old else {}
            return DeviceInfo("cuda", f"card{index}", str(index), sizes[index] * GIB, **traits)

        monkeypatch.setattr("torch.cuda.device_count", lambda: len(sizes))
        monkeypatch.setattr("raysharded.launch.describe_gpu", describe)

    return install


@pytest.mark.parametrize(
    ("shape", "sizes", "old", "used"),
    [
        ("llama-3-8b", (79, 2), (), [79]),
        ("llama-3-8b", (4, 79), (), [79]),
        ("llama-3-8b", (32, 79), (0,), [79]),
        ("llama-3-8b", (24, 24), (), [24, 24]),
        ("llama-3-8b", (12, 8), (), [12, 8]),
        ("llama-3-70b", (24, 2, 24), (), [24, 24]),
        ("llama-3-70b", (24, 4, 24), (), [24, 4, 24]),
        ("llama-3-70b", (24, 24), (1,), [24, 24]),
    ],
)
def test_a_gpu_that_would_hinder_is_left_out(run, cards, shape, sizes, old, used):
    cards(*sizes, old=old)
    plan, err = planned(run, shape)
    assert [stage["budget_bytes"] // GIB for stage in plan["stages"]] == used
    assert ("Leaving out" in err) == (len(used) < len(sizes))


@pytest.mark.parametrize("flags", ["--gpus 0 1", "--stages 2", "--num-gpus 2"])
def test_a_gpu_that_was_asked_for_is_used(run, cards, flags):
    cards(79, 4)
    assert len(planned(run, "llama-3-8b", *flags.split())[0]["stages"]) == 2


def test_the_choice_holds_through_a_recovery(tiny, monkeypatch):
    flaky.hurry(monkeypatch)
    options = LoadOptions(model=tiny, stages=2, step_timeout=1)
    launcher = Launcher(options)
    launcher.agree_on_weights = lambda own: "int8"
    with ShardedModel(runtime := launcher.start(in_process=True)) as model:
        before = model.logits([1, 5, 9])
        runtime._workers.remove(1)
        assert model.logits([1, 5, 9]).equal(before)
        assert (len(model.stages), runtime.plan.storage.method) == (1, "int8")


def test_generate_is_greedy_until_told_to_sample(run, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    support.edit_json(folder / "generation_config.json", temperature=0.3, repetition_penalty=2)

    def said(model, *flags):
        line = ["--prompt", "the", "--max-new-tokens", 30, "--ignore-eos", "--quantize", "none"]
        return run("generate", "--model", model, *line, *flags)[1]

    sampled = ("--do-sample", "--seed", 1)
    assert said(folder) == said(tiny)
    assert said(folder, *sampled) != said(tiny, *sampled)
    assert said(folder, *sampled) == said(
        tiny, *sampled, "--temperature", 0.3, "--repetition-penalty", 2
    )


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "data.json", ROWS)
    return ["--model", support.save_llama(tmp_path / "model", num_hidden_layers=2, **LONG)]


TRAIN = ["--dataset", "data.json", "--output", "out"]


def test_an_adapter_is_asked_as_it_was_trained(run, model, requests):
    Path("own.jinja").write_text("{% for m in messages %}({{ m.content }}){% endfor %}=")
    for flags, prompt in (
        ([], "[Hi]:"),
        (["--template", "alpaca-lora"], WITHOUT_INPUT.format("Hi")),
        (["--chat-template", "own.jinja"], "(Hi)="),
    ):
        assert run("finetune", *model, *TRAIN, "--overwrite", *flags)[0] == 0
        for mode in ("--instruction", "--chat"):
            assert (
                run("generate", *model, "--adapter", "out", mode, "Hi", "--max-new-tokens", 1)[0]
                == 0
            )
            assert requests[-1][0] == prompt


def test_chat_template_replaces_the_model_s_and_an_adapter_s_copy_of_it(run, model, requests):
    Path("own.jinja").write_text("({{ messages[0].content }})", "utf-16")
    support.save_adapter(model[1], Path("copy"))
    shutil.copy(model[1] / "chat_template.jinja", "copy")
    line = ["generate", *model, "--chat", "Hi", "--max-new-tokens", 1, "--chat-template"]
    assert run(*line, "own.jinja")[0] == run(*line, "own.jinja", "--adapter", "copy")[0] == 0
    assert [text for text, _, _ in requests] == ["(Hi)"] * 2
    assert "Cannot read absent.jinja" in run(*line, "absent.jinja")[2]


def test_an_adapter_selects_the_form_that_it_was_trained_on(run, model):
    def form(*flags):
        return json.loads(run("plan", *model, "--json", *flags)[1])["weights"]

    assert run("finetune", *model, *TRAIN, "--quantize", "int4", "--group-size", 32)[0] == 0
    assert (form(), form("--adapter", "out")) == ("unquantized", "int4 in groups of 32")
    assert form("--adapter", "out", "--quantize", "int8") == "int8"
    assert (
        "Weights int4 in groups of 32"
        in run("finetune", *model, *TRAIN, "--resume", "--steps", 2)[2]
    )
    Path("out/raysharded.json").write_text('{"version": 1, "template": null}')
    assert form("--adapter", "out") == "nf4"
    Path("out/raysharded.json").unlink()
    assert form("--adapter", "out") == "unquantized"


def test_a_released_run_goes_on_as_it_began(run, tiny, tmp_path, monkeypatch, logged):
    """The release wrote `version-1-nf4` with its defaults, and gave `<s>the` two start tokens."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RELEASED / "version-1-nf4", "out")
    rows = [{"text": "<s>the"}, {"instruction": "Say a.", "output": "a"}]
    write_rows(tmp_path / "data.json", rows)
    with (
        ShardedModel(Launcher(LoadOptions(model=tiny)).start()) as unquantized,
        pytest.raises(InputError, match="Load the model with --quantize nf4"),
    ):
        unquantized.finetune(rows, "out", resume=True, steps=3)

    line = ["finetune", "--model", tiny, *TRAIN, "--resume", "--json", "--steps"]
    code, out, err = run(*line, 3)
    released = json.loads((RELEASED / "version-1-nf4/checkpoint-2/state.json").read_text())
    assert code == 0 and json.loads(out)["losses"][:2] == [e["loss"] for e in released["log"]]
    assert "Weights nf4" in err and err.count("other tokens") == 1
    notes = json.loads(Path("out/raysharded.json").read_text())
    assert (notes["template"], notes["quantize"]) == ("alpaca-lora", "nf4")

    code, _, err = run(*line, 4)
    assert code == 0 and "warning" not in err
    write_rows(tmp_path / "data.json", [rows[0], rows[1] | {"output": "b"}])
    code, _, err = run(*line, 5)
    assert code == 2 and "the rows have changed" in err


def test_a_program_keeps_room_for_adapters(monkeypatch):
    monkeypatch.setattr(Launcher, "start", Launcher.plan)
    plan = ShardedModel.load(SHAPES / "llama-3-8b", gpu_memory=[17.3])._runtime
    assert (plan.storage.method, plan.spare_adapters) == ("int8", 3)
