"""Parsing only: no test here loads a model."""

import re
import shlex

import pytest

from raysharded import InputError
from raysharded.cli import foreign_flags
from raysharded.cli.parser import EXAMPLES, build_parser, options_from, training_options_from
from raysharded.config import LoadOptions, ServeOptions

PARSER = build_parser()
COMMANDS = PARSER._subparsers._group_actions[0].choices
RUN_THE_MODEL = [name for name in COMMANDS if name != "export"]


def parse(line):
    return PARSER.parse_args(shlex.split(line))


def settings(line):
    """Also checks the values, which the parser leaves as text."""
    arguments = parse(line)
    if arguments.command == "finetune":
        training_options_from(arguments)
    return options_from(arguments, ServeOptions if arguments.command == "serve" else LoadOptions)


def error(line):
    with pytest.raises(InputError) as caught:
        settings(line)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("command", RUN_THE_MODEL)
@pytest.mark.parametrize(
    "words", ["m --stages 2", "--stages 2 m", "--model m", "m --model m", "--gpus 0 -- m"]
)
def test_model_by_position(command, words):
    needed = "--text t" if command == "perplexity" else ""
    assert settings(f"{command} {needed} {words}").model == "m"


@pytest.mark.parametrize("model", ["./m", "01-ai/Yi-6B", "llama-7b-4bit", "7b-chat"])
def test_model_after_a_list_of_numbers(model):
    options = settings(f"serve --gpus 0 2 --gpu-memory 10 9.5GiB {model} --port 1")
    assert (options.model, options.gpu_memory) == (model, (10, 9.5))
    options = settings(f"plan --gpus 0 2 {model}")
    assert (options.model, options.gpus) == (model, (0, 2))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve a --model b", "two different models, 'b' and 'a'"),
        ("serve a --port 1 b", "two different models, 'a' and 'b'"),
        ("serve", "the model is required"),
        ("serve --gpu-memory 10 10GiB", "the model is required"),
        ("serve --allowed-hosts a m", "Put it first"),
        ("finetune --target-modules q_proj m", "Put it first"),
        ("finetune --resume_checkpoint m", "Put it first"),
        ("bench --batches 1 8 m", "put it first"),
        ("bench --serving m", "put it first"),
        ("serve m --gpu-memory 10 ten", "'ten' is not a size"),
        ("serve --stage 2 m", "unrecognized arguments: --stage. See 'raysharded serve --help'"),
    ],
)
def test_mistakes_with_the_model(line, message):
    assert message in error(line)


def test_a_position_overrides_the_config_file_as_the_flag_does(tmp_path):
    (config := tmp_path / "c.yaml").write_text("model: stored")
    assert settings(f"serve --config {config}").model == "stored"
    assert settings(f"serve given --config {config}").model == "given"


def test_a_server_needs_no_model():
    assert parse("finetune --server url").model is None
    assert parse("finetune sql --server url").model == "sql"


def test_a_preset_by_position_has_its_tools_defaults():
    by_flag = parse("generate --model llama-7b-4bit").defaults
    assert parse("generate llama-7b-4bit").defaults == by_flag != parse("generate m").defaults


@pytest.mark.parametrize(("text", "tokens"), [("32k", 2**15), ("32K", 2**15), ("1m", 2**20)])
def test_context_with_a_suffix(text, tokens, tmp_path):
    (config := tmp_path / "c.yaml").write_text(f"max_context: {text}")
    assert settings(f"plan m --max-context {text}").max_context == tokens
    assert settings(f"plan m --config {config}").max_context == tokens
    assert LoadOptions.resolve(model="m", max_context=text).max_context == tokens


@pytest.mark.parametrize("text", ["k", "32kb", "1.5k", "-1k", "1g", "auto", "9" * 50 + "k"])
def test_a_bad_context(text):
    assert "write it like 4096, 32k or 1m" in error(f"plan m --max-context={text}")


def test_a_context_of_zero():
    assert "greater than or equal to 2" in error("plan m --max-context 0k")


@pytest.mark.parametrize("command", [None, *COMMANDS])
def test_help_ends_in_an_example_that_parses(command):
    example = COMMANDS.get(command, PARSER).format_help().splitlines()[-1].strip()
    assert example == EXAMPLES[command or "serve"]
    assert example.startswith(f"raysharded {command or 'serve'} ")
    settings(example.removeprefix("raysharded"))


@pytest.mark.parametrize(
    ("line", "flag", "advice"),
    [
        ("serve m --max-model-len 4096", "--max-model-len", "--max-context"),
        ("serve m --max_model_len=4096", "--max-model-len", "--max-context"),
        ("serve -tp 4096 m", "-tp", "--stages"),
        ("serve m -tp=4096", "-tp", "--stages"),
        ("serve --gpus 0 1 -c 4096 m", "-c", "--max-context"),
        ("serve m -ngl -1", "-ngl", "Leave it out"),
        ("serve m -ngl 4096", "-ngl", "--cpu-memory"),
        ("serve m --cpu-offload-gb 4096", "--cpu-offload-gb", "--cpu-memory"),
        ("serve m --n-cpu-moe 4096", "--n-cpu-moe", "automatically"),
        ("serve -m 4096.gguf", "-m", "GGUF"),
        ("serve -hf org/4096", "-hf", "hub id"),
        ("serve m --speculative-config.method ngram", "--speculative-config", "--speculate"),
        ("""serve '--rope-scaling={"factor": 4096}' m""", "--rope-scaling", "--hf-overrides"),
        ("serve m --top-k 4096", "--top-k", "each request"),
        ("serve m --batch-size 4096", "--batch-size", "--step-tokens"),
        ("generate m --json -p 4096", "-p", "--prompt"),
        ("perplexity m -f 4096", "-f", "--text"),
        ("-m 4096.gguf", "-m", "after the command"),
    ],
)
def test_a_foreign_flag_names_ours(line, flag, advice):
    message = error(line)
    assert message.startswith(f"{flag} is a flag of ") and advice in message
    assert "4096" not in message


def test_our_flags_and_values_are_not_foreign():
    assert parse("generate m --top-k 4 --seed 1 --prompt '-c=1 means'").prompt == "-c=1 means"
    assert parse("generate m --prompt=-c").prompt == "-c"
    assert parse("finetune m --batch-size 4 --verbose").batch_size == "4"


def test_advice_names_flags_that_exist():
    flags = {name: set(parser._option_string_actions) for name, parser in COMMANDS.items()}
    everywhere = set.intersection(*map(flags.get, RUN_THE_MODEL))
    for flag, message in foreign_flags.MESSAGES.items():
        assert flag not in everywhere
        named = [flags[name] for name in flags if f"'{name}'" in message]
        advised = set(re.findall(r"--[a-z-]+", message.removeprefix(flag)))
        assert advised <= everywhere.union(*named), message


def test_a_foreign_flag_exits_with_one_line(run):
    code, out, err = run("serve", "m", "--enforce-eager")
    assert (code, out) == (2, "")
    assert err == "error: --enforce-eager is a flag of vLLM. Use --no-cuda-graphs.\n"


@pytest.mark.parametrize("page", ["migrating.md", "usage.md"])
def test_documented_commands_parse(page, pytestconfig, monkeypatch):
    monkeypatch.chdir(pytestconfig.rootpath)
    text = (pytestconfig.rootpath / "docs" / page).read_text().replace("\\\n", "")
    blocks = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    lines = re.findall(r"^raysharded (.*)", blocks, re.MULTILINE)
    assert lines
    for line in lines:
        settings(line)


def test_the_migration_tables_name_flags_that_exist(pytestconfig):
    text = (pytestconfig.rootpath / "docs/migrating.md").read_text()
    our_column = " ".join(re.findall(r"^\| `.* \| (.*) \|$", text, re.MULTILINE))
    ours = {flag for parser in COMMANDS.values() for flag in parser._option_string_actions}
    assert set() < set(re.findall(r"--[a-z-]+", our_column)) <= ours
