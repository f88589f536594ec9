"""`generate --chat` with a model that thinks, and with images."""

import json

import pytest

from raysharded.config import LoadOptions
from raysharded.launch import Launcher
from tests import scripted
from tests.models.seeing import LETTERS, NEW_TOKENS, expected, png, save_model


def test_only_the_answer_goes_to_stdout(run, tmp_path, monkeypatch):
    folder = scripted.save_model(tmp_path)
    replies = scripted.Script(monkeypatch, Launcher(LoadOptions(model=folder)).checkpoint.tokenizer)
    replies.say(*["<think>Hm.</think>Yes."] * 3, "No.")
    ask = ("generate", folder, "--chat", "a")
    code, out, err = run(*ask)
    assert (code, out) == (0, "Yes.\n") and "Hm.\n\n" in err
    answer = json.loads(run(*ask, "--json")[1])
    assert (answer["text"], answer["reasoning"], answer["finish_reason"]) == ("Yes.", "Hm.", "stop")
    assert "still thinking" in run(*ask, "--max-new-tokens", 3)[2]
    run(*ask, "--reasoning-effort", "none")
    assert ["</think>" in prompt for prompt in replies.prompts] == [False, False, False, True]


def test_an_image_is_seen_as_transformers_sees_it(run, tmp_path):
    folder, oracle = save_model(tmp_path / "model")
    (file := tmp_path / "a.png").write_bytes(png(0))
    bias = ",".join(f"{token}={bias}" for token, bias in LETTERS.items())
    ask = ("generate", folder, "--chat", "what", "--image", file, "--dtype", "float32")
    out = run(*ask, "--logit-bias", bias, "--max-new-tokens", NEW_TOKENS, "--stages", 2)[1]
    assert out == expected(folder, oracle, png(0)) + "\n"
    code, _, err = run(*ask, "--no-vision")
    assert code == 2 and "--no-vision" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--prompt", "a", "--image", "a.png"), "--image goes with --chat"),
        (("--prompt", "a", "--reasoning-effort", "low"), "goes with --chat"),
        (("--chat", "a", "--image", "absent.png"), "Cannot read absent.png"),
    ],
)
def test_mistakes_are_named(run, tiny, flags, message):
    code, _, err = run("generate", tiny, *flags)
    assert code == 2 and message in err
