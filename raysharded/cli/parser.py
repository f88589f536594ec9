"""The flags, made from the settings schema so that a setting has one name everywhere."""

from __future__ import annotations

import argparse
import logging
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal, NoReturn, TypeVar, get_args, get_origin

from raysharded.chat.messages import EFFORTS
from raysharded.cli import foreign_flags, older_tools
from raysharded.config import (
    ADMIN_KEY_VARIABLE,
    KEY_VARIABLE,
    KEY_VARIABLES,
    FinetuneOptions,
    LoadOptions,
    RolloutOptions,
    Sampling,
    Schema,
    ServeOptions,
    read_config,
)
from raysharded.errors import InputError

log = logging.getLogger(__name__)

PEERS = ["transformers", "torch-int4", "llama.cpp"]
SERVING_CASES = ["http", "prefix", "adapters"]
SIZING_SETTINGS = (
    "lora_r",
    "target_modules",
    "lora_dropout",
    "batch_size",
    "micro_batch_size",
    "cutoff_len",
)
"""The training settings that decide its memory and its speed."""
PLANNING_SETTINGS = (*SIZING_SETTINGS, "objective", "num_generations", "max_new_tokens")
EVALUATION_SETTINGS = (
    *("dataset", "split", "encoding", "columns", "sample_by", "data_type", "objective"),
    *("cutoff_len", "truncate", "template", "train_on_prompt", "use_eos_token"),
    *("val_set_size", "seed", "max_new_tokens", "stop", "reward", "reward_weights"),
)
"""The training settings that decide which rows are validated on, and how."""
_EVALUATION_HELP = {
    "objective": "read the rows as answers (sft), preferences (dpo) or prompts (grpo); default: "
    "grpo with --reward, else told from the first row",
    "template": "prompt template for instruction rows; default: each model's own",
    "val_set_size": "take only the rows that finetune holds out with this value and --seed",
    "seed": "the --seed of that run; default: 42",
}
_EXPORT_SETTINGS = (
    *("model", "revision", "weights", "tokenizer", "mmproj", "chat_template", "hf_overrides"),
    *("adapter", "quantize", "quantize_rest", "group_size", "wbits", "groupsize", "dtype"),
)
_EXPORT_HELP = {
    "adapter": "the PEFT LoRA adapter to export",
    "quantize": "round dense weights to nf4, fp4, int4 or int8 before merging, or none; default: "
    "as the adapter was trained",
    "quantize_rest": "round the other linear layers too; default: as the adapter was trained",
    "dtype": "data type of the tensors; default: the checkpoint's 16-bit type, else bfloat16; "
    "float32 for GGUF",
}
EXAMPLES = {
    "plan": "raysharded plan Qwen/Qwen3-32B --gpu-memory 24 24 --max-context 32k",
    "generate": 'raysharded generate Qwen/Qwen3-8B --chat "Name a fruit."',
    "serve": "raysharded serve Qwen/Qwen3-32B --gpus 0 1 --max-context 32k --port 8000",
    "finetune": "raysharded finetune Qwen/Qwen3-8B --dataset chats.jsonl --output my-lora",
    "evaluate": "raysharded evaluate Qwen/Qwen3-8B --adapter my-lora --dataset held-out.jsonl",
    "export": "raysharded export Qwen/Qwen3-8B --adapter my-lora --output my-model",
    "perplexity": "raysharded perplexity Qwen/Qwen3-8B --text wiki.txt --quantize nf4",
    "bench": "raysharded bench Qwen/Qwen3-8B --quantize int4 --batches 1 32",
}

_NUMBER_LISTS = ("gpus", "gpu_memory", "cpu_memory", "layers", "bandwidth")
_NUMBERS = re.compile(r"(-?[\d.]+\s*[a-z]{0,3}[,\s]*)*+", re.IGNORECASE)
_LISTS = (*_NUMBER_LISTS, "target_modules", "allowed_hosts", "reward_weights")
_REPEATABLE_LISTS = ("served_name", "cors_origins")
_METAVARS = {
    "served_name": "NAME",
    "cors_origins": "ORIGIN",
    "quantize": "FORMAT",
    "gpu_memory": "SIZE",
    "cpu_memory": "SIZE",
    "kv_memory": "SIZE",
    "gpus": "INDEX",
    "layers": "N",
    "bandwidth": "GB/S",
    "hf_overrides": "JSON",
    "max_context": "TOKENS",
    "chat_template": "FILE",
    "mmproj": "FILE",
    "draft_model": "MODEL",
    "dataset": "FILE",
    "stop_token_ids": "ID,...",
    "reward": "FILE.py:FUNCTION",
    "reward_weights": "WEIGHT",
    "max_new_tokens": "N",
    "num_generations": "N",
    "stop": "TEXT",
    "output": "DIR",
    "target_modules": "NAME",
    "columns": "FIELD=COLUMN,...",
    "logit_bias": "ID=BIAS,...",
}
_MODEL_HELP = "MODEL is a folder, a Hugging Face hub id or a preset. It is the same as --model."
_ENCODING_HELP = "the text's encoding, such as gbk, if not UTF-8, UTF-16 or UTF-32"
_EOS_HELP = "end each answer with the EOS token; default: 1"
_OWN_SAMPLING_FLAGS = ("max_tokens", "temperature", "stop")

Options = TypeVar("Options", bound=LoadOptions)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(
            allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings
        )

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = older_tools.dashed(sys.argv[1:] if args is None else args)
        self._reject_foreign_flags(words[:1])
        older_tools.translate(arguments := super().parse_args(words, namespace))
        return arguments

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See '{self.prog} --help'.")

    def _reject_foreign_flags(self, words: Sequence[str]) -> None:
        """Runs before argparse, which would read `-hf` as `-h` and `-c 4096` as a model."""
        is_value = False
        for word in words:
            name = foreign_flags.flag_name(word)
            own = self._option_string_actions.get(name)
            if not (own or is_value) and name in foreign_flags.MESSAGES:
                raise InputError(foreign_flags.MESSAGES[name])
            is_value = own is not None and own.nargs is None and word == name


class _CommandParser(_Parser):
    """Takes the model from the words that no flag has used.

    As an argparse positional it would take the value of a mistyped flag, and the error would then
    name the real model.
    """

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        end = args.index("--") if "--" in args else len(args)
        self._reject_foreign_flags(args[:end])
        arguments, unused = super().parse_known_args(args[:end], namespace)
        if unknown := [word.partition("=")[0] for word in unused if word.startswith("-")]:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        by_flag = [] if arguments.model is None else [arguments.model]
        models = list(dict.fromkeys([*by_flag, *unused, *args[end + 1 :]]))
        if len(models) > 1:
            if any(getattr(arguments, name, None) for name in KEY_VARIABLES):
                # Neither is quoted, because one may be meant as a second key.
                self.error("got two different models; give one, and repeat the flag for each key")
            self.error(f"got two different models, {models[0]!r} and {models[1]!r}; give one")
        if models:
            arguments.model = models[0]
        elif not (getattr(arguments, "server", None) or "model" in read_config(arguments.config)):
            arguments.model = _pop_model_after_numbers(arguments)
            if arguments.model is None:
                self.error(
                    "the model is required. Put it first, since some flags take several values: "
                    f"{self.prog} MODEL [options]"
                )
        return arguments, []

    def error(self, message: str) -> NoReturn:
        bad_value = re.match(r"argument (\S+): (?!expected)", message)
        action = bad_value and self._option_string_actions.get(bad_value[1])
        if action and action.nargs in ("+", "*"):
            message += f". If that is the model, put it first: {self.prog} MODEL [options]"
        super().error(message)


def _pop_model_after_numbers(arguments: argparse.Namespace) -> str | None:
    """In `--gpu-memory 10 10 MODEL`, argparse gives the model to the flag."""
    for name in _NUMBER_LISTS:
        values = getattr(arguments, name) or []
        if len(values) > 1 and not _NUMBERS.fullmatch(values[-1]):
            return values.pop()
    return None


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="raysharded",
        description="Run a 4-bit model split over several GPUs.",
        epilog=f"example:\n  {EXAMPLES['serve']}",
    )
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", parser_class=_CommandParser
    )

    def command(
        name: str, does: str, schema: type[Schema] = LoadOptions, settings: Sequence[str] = ()
    ) -> Any:
        """With `settings`, it has flags for only those of the schema."""
        sub = commands.add_parser(
            name,
            help=does,
            usage="%(prog)s [MODEL] [options]",
            description=f"{does[0].upper()}{does[1:]}.\n\n{_MODEL_HELP}",
            epilog=f"example:\n  {EXAMPLES[name]}",
        )
        loading = sub.add_argument_group("loading")
        loading.add_argument(
            "--config",
            metavar="FILE",
            help="YAML file of these settings; the command line overrides it",
        )
        sub.set_defaults(**dict.fromkeys(schema.model_fields))
        _add_fields(loading, schema, settings or schema.model_fields)
        if name not in ("serve", "plan", "evaluate"):
            loading.add_argument(
                "--use-adapter", metavar="NAME", help="which --adapter to use; default: the first"
            )
        if name != "serve":
            sub.add_argument("--json", action="store_true", help="print one JSON object")
        return sub

    plan = command("plan", "show the split, its memory and its speed without loading any weight")
    plan.add_argument_group("for the predicted speed").add_argument(
        "--hop-ms",
        type=_figure,
        metavar="MS",
        help="latency of sending a step to a stage",
    )
    _add_train_switch(plan, "plan for fine-tuning instead of inference", PLANNING_SETTINGS)
    _add_generate(command("generate", "answer a prompt, or each line of the input"))
    command("serve", "serve the model over HTTP and gRPC", ServeOptions)
    _add_finetune(command("finetune", "train a LoRA adapter, here or on a running server"))
    _add_evaluate(command("evaluate", "compare the model with its adapters on a dataset"))
    does = "merge an adapter into its model, or convert it for llama.cpp"
    _add_export(command("export", does, settings=_EXPORT_SETTINGS))
    _add_perplexity(command("perplexity", "measure how well the model predicts a text"))
    _add_bench(command("bench", "measure prefill and decode speed, and compare with other engines"))
    return parser


def _add_generate(parser: argparse.ArgumentParser) -> None:
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", help="raw text to continue")
    prompt.add_argument("--chat", metavar="TEXT", help="a user's message, put in the chat template")
    prompt.add_argument(
        "--instruction",
        metavar="TEXT",
        help="a task, put in the template that the adapter was trained with",
    )
    parser.add_argument("--input", metavar="TEXT", help="the input that goes with --instruction")
    parser.add_argument(
        "--image", action="append", metavar="FILE", help="an image for --chat; repeatable"
    )
    parser.add_argument(
        "--reasoning-effort",
        choices=("none", *EFFORTS),
        help="how long the model thinks in a chat; default: the model's",
    )
    parser.add_argument("--interactive", action="store_true", help="answer each line of stdin too")
    group = parser.add_argument_group("sampling")
    group.add_argument(
        "--max-new-tokens",
        dest="max_tokens",
        type=_count,
        metavar="N",
        help="maximum new tokens; default: 256",
    )
    group.add_argument("--do-sample", action="store_true", help="sample instead of greedy decoding")
    group.add_argument(
        "--temperature", help="implies --do-sample; default when sampling: the model's, else 1"
    )
    group.add_argument("--stop", action="append", metavar="TEXT", help="a stop string; repeatable")
    _add_fields(group, Sampling, (n for n in Sampling.model_fields if n not in _OWN_SAMPLING_FLAGS))

    add = group.add_argument
    add("--min-length", type=_whole, metavar="N", help="minimum tokens, prompt included")
    add("--max-length", type=_count, metavar="N", help="maximum tokens, prompt included")
    older_tools.add_generate_flags(parser, _count)


def _add_finetune(parser: argparse.ArgumentParser) -> None:
    apart = ("use_eos_token", "reward", *RolloutOptions.model_fields)
    names = (name for name in FinetuneOptions.model_fields if name not in apart)
    _add_fields(group := parser.add_argument_group("training"), FinetuneOptions, names)
    group.add_argument("--use-eos-token", metavar="1|0", help=_EOS_HELP)
    group = parser.add_argument_group("with --objective grpo")
    _add_fields(group, FinetuneOptions, ("reward", *reversed(RolloutOptions.model_fields)))
    add = parser.add_argument_group("on a server").add_argument
    add(
        "--server",
        metavar="URL",
        help="train on this running server; MODEL may then name an adapter to start from",
    )
    add("--name", help="name to serve the new adapter under; default: the name of --output")
    add(
        "--api-key",
        help=f"the server's admin key; default: {ADMIN_KEY_VARIABLE}, else {KEY_VARIABLE}",
    )
    older_tools.add_finetune_flags(parser)


def _add_export(parser: argparse.ArgumentParser) -> None:
    for action in parser._actions:
        action.help = _EXPORT_HELP.get(action.dest, action.help)
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--format",
        choices=("safetensors", "gguf"),
        default="safetensors",
        help="safetensors: the merged model; gguf: the adapter alone; default: safetensors",
    )


def _add_train_switch(
    parser: argparse.ArgumentParser, does: str, settings: tuple[str, ...] = SIZING_SETTINGS
) -> None:
    group = parser.add_argument_group("training")
    group.add_argument("--train", action="store_true", help=does)
    _add_fields(group, FinetuneOptions, settings)


def _add_evaluate(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the dataset, read as by finetune")
    of_answers = ("stop", "reward", "reward_weights")
    apart = ("use_eos_token", "max_new_tokens", *of_answers)
    _add_fields(group, FinetuneOptions, (n for n in EVALUATION_SETTINGS if n not in apart))
    for action in group._group_actions:
        action.help = _EVALUATION_HELP.get(action.dest, action.help)
    group.add_argument("--use-eos-token", metavar="1|0", help=_EOS_HELP)
    group.add_argument("--limit", type=_count, metavar="N", help="take only the first N rows")
    _add_fields(group := parser.add_argument_group("answers"), FinetuneOptions, of_answers)
    add = group.add_argument
    add(
        "--max-new-tokens",
        type=_whole,
        metavar="N",
        help="maximum tokens per answer, or 0 to generate none; default: the row's own plus 256",
    )
    add(
        "--samples", type=_whole, default=3, metavar="N", help="rows to show answers of; default: 3"
    )


def _add_perplexity(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", required=True, metavar="FILE", help="a plain text file to score")
    parser.add_argument("--encoding", help=_ENCODING_HELP)
    parser.add_argument(
        "--context", type=_count, metavar="N", help="tokens per window; default: 2048"
    )


def _add_bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--prompt-tokens", type=_count, default=512, metavar="N", help="prompt length; default: 512"
    )
    add(
        "--new-tokens",
        type=_count,
        default=64,
        metavar="N",
        help="decode steps to time; default: 64",
    )
    add(
        "--batches",
        type=_count,
        nargs="+",
        default=[1, 8, 32],
        metavar="N",
        help="batch sizes; default: 1 8 32",
    )
    add("--repeats", type=_count, default=3, metavar="N", help="runs per median; default: 3")
    add("--in-process", action="store_true", help="run the stages in this process, without Ray")
    add(
        "--peers",
        nargs="+",
        choices=PEERS,
        default=PEERS,
        help="engines to compare with; default: all that can run here",
    )
    add("--no-peers", dest="peers", action="store_const", const=[], help="measure raysharded alone")
    add = parser.add_argument_group("instead of prefill and decode").add_argument
    add(
        "--serving",
        nargs="*",
        choices=[*SERVING_CASES, "memory", "load"],
        help="measure what these serving features cost or save; default: all but memory and load",
    )
    add(
        "--matmul",
        action="store_true",
        help="time one layer's matmuls on a GPU, with --batches as the row counts",
    )
    add(
        "--splitting",
        action="store_true",
        help="measure the latency per token that each extra stage adds",
    )
    add("--speculation", action="store_true", help="measure speculative decoding (--speculate)")
    add(
        "--offloading",
        action="store_true",
        help="measure offloaded experts against their hit rate, on generated routings",
    )
    add(
        "--memory",
        action="store_true",
        help="measure memory at a full context and batch, and compare it with the plan",
    )
    add("--tokens", type=_count, metavar="N", help="time a text of N tokens, fed one at a time")
    add(
        "--check",
        action="store_true",
        help="also report that text's perplexity; --tokens then defaults to 2048",
    )
    add("--text", metavar="FILE", help="the text for --tokens; default: Python's manual")
    add("--encoding", help=_ENCODING_HELP)
    add("--seed", type=int, default=0, help="chooses the offset in --text; default: 0")
    _add_train_switch(
        parser, "time --repeats training steps on examples of --cutoff-len tokens, and a save"
    )


def _add_fields(group: Any, schema: type[Schema], names: Iterable[str]) -> None:
    """Values stay text here; the schema converts and checks them."""
    for name in names:
        field = schema.model_fields[name]
        settings: dict[str, Any] = {"help": field.description, "default": None}
        flags = [
            f"--{name.replace('_', '-')}",
            *([alias] if (alias := older_tools.ALIASES.get(name)) else []),
        ]
        if name == "adapter":
            settings |= {"action": "append", "metavar": "[NAME=]DIR"}
        elif name in KEY_VARIABLES:
            # One value each, or a model's name that follows would become a key.
            settings |= {"action": "append", "metavar": "KEY"}
        elif name in ("reward", "stop"):
            settings |= {"action": "append", "metavar": _METAVARS[name]}
        elif name in _REPEATABLE_LISTS:
            settings |= {"action": "extend", "nargs": "+", "metavar": _METAVARS[name]}
        elif field.annotation is bool:
            settings["action"] = argparse.BooleanOptionalAction
        elif choices := _choices(field.annotation):
            settings["choices"] = choices
        else:
            settings |= {"metavar": _METAVARS.get(name), "nargs": "+" if name in _LISTS else None}
        plain = not (field.is_required() or field.default_factory or "default:" in settings["help"])
        if plain and field.default:
            shown = " ".join(field.default) if name in _LISTS else field.default
            settings["help"] += f"; default: {shown}"
        group.add_argument(*flags, **settings)


def _choices(annotation: Any) -> tuple[str, ...]:
    options = (annotation, *get_args(annotation))
    return next((get_args(option) for option in options if get_origin(option) is Literal), ())


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _figure(text: str) -> float:
    with suppress(ValueError):
        if 1e-3 <= float(text) <= 1e6:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0.001 to 1000000")


def _whole(text: str) -> int:
    return 0 if text == "0" else _count(text)


def _version() -> str:
    try:
        return f"raysharded {version('raysharded')}"
    except PackageNotFoundError:
        return "raysharded (not installed)"


def given(arguments: argparse.Namespace, schema: type[Schema]) -> dict[str, Any]:
    values = {name: getattr(arguments, name) for name in schema.model_fields}
    return {name: value for name, value in values.items() if value is not None}


def options_from(arguments: argparse.Namespace, schema: type[Options]) -> Options:
    return schema.resolve(arguments.config, **given(arguments, schema))


def note_unread_sampling(arguments: argparse.Namespace) -> None:
    """A config file's sampling settings look as if they were for requests."""
    stored = read_config(arguments.config)
    unread = ", ".join(name for name in stored if name in RolloutOptions.model_fields)
    if unread and stored.get("objective") != "grpo":
        log.warning(
            "%s has %s, which only --objective grpo reads from a file.", arguments.config, unread
        )


def training_options_from(arguments: argparse.Namespace) -> FinetuneOptions:
    """`plan` and `bench` have only some of the flags."""
    names, stored = FinetuneOptions.model_fields, read_config(arguments.config)
    own = {"finetune": names, "plan": PLANNING_SETTINGS}.get(arguments.command, SIZING_SETTINGS)
    flags = {name: getattr(arguments, name) for name in own}
    if not getattr(arguments, "train", True):
        for name in (name for name, value in flags.items() if value is not None):
            raise InputError(f"--{name.replace('_', '-')} goes with --train.")
    return FinetuneOptions.layered({n: v for n, v in stored.items() if n in names}, flags)


def chosen_adapter(arguments: argparse.Namespace, options: LoadOptions) -> str | None:
    """The one that a command's requests use."""
    names, named = list(options.adapter), arguments.use_adapter
    if named is not None and named not in names:
        raise InputError(f"--use-adapter {named} is not one of the adapters given: {names}.")
    chosen = named or next(iter(names), None)
    if len(names) > 1 and named is None:
        log.info("Using the adapter %s. Choose another with --use-adapter.", chosen)
    return chosen
