"""Translate the command lines of llmtune and falcontune into ours. Nothing else knows those tools.

A preset's name in `--model` tells which tool a line was written for, and so which defaults apply.
"""

from __future__ import annotations

import atexit
import logging
import re
import shutil
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raysharded.config import LoadOptions, Template, existing_path, read_config
from raysharded.errors import InputError

log = logging.getLogger(__name__)

ALIASES = {
    "adapter": "--lora-apply-dir",
    "micro_batch_size": "--mbatch-size",
    "output": "--lora-out-dir",
}

_FLAG = re.compile(r"^--[a-z][\w-]*(?==|$)")
_UNSUPPORTED = {
    "opt-6.7b-4bit": "the OPT architecture",
    "falcon-rw-1b": "ALiBi positions",
    "falcon-rw-7b": "ALiBi positions",
}
_TRAINING = {
    **{"batch_size": 2, "epochs": 3, "warmup_steps": 50, "val_set_size": 0.2},
    **{"lora_r": 8, "lora_alpha": 16, "lora_dropout": 0.05},
    **{"cutoff_len": 256, "truncate": "left", "template": "llmtune", "train_on_prompt": True},
}
_STATE_FILE, _CONFIG_FILE = "state.json", "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Defaults:
    """What a command does where its flags are silent."""

    sampling: dict[str, Any] = field(default_factory=dict)
    sampled_with: tuple[str, ...] | None = ("do_sample", "temperature")
    """The flags that turn sampling on. None means that it always is."""
    min_length: int = 0
    max_length: int | None = None
    template: Template | None = None
    """For instructions, which interactive lines then are."""
    echo: bool = False
    """Whether a raw prompt is printed with its continuation."""
    training: dict[str, Any] = field(default_factory=dict)
    output: str | None = None


_TOOLS = {
    "llmtune": Defaults(
        sampling={"top_p": 0.95, "top_k": 50, "temperature": 1},
        sampled_with=None,
        min_length=10,
        max_length=200,
        template="llmtune",
        echo=True,
        training=_TRAINING | {"target_modules": ["q_proj", "v_proj"]},
        output="alpaca_lora",
    ),
    "falcontune": Defaults(
        sampling={"max_tokens": 400, "top_p": 0.95, "top_k": 40, "temperature": 0.8},
        sampled_with=("do_sample",),
        template="llmtune",
        echo=True,
        # Its own default names linears that Falcon lacks; its README gives this one.
        training=_TRAINING | {"target_modules": ["query_key_value"]},
        output="alpaca_lora",
    ),
}


def dashed(words: Sequence[str]) -> list[str]:
    """Those tools spell their flags with underscores."""
    return [_FLAG.sub(lambda flag: flag[0].replace("_", "-"), word) for word in words]


def add_generate_flags(parser: ArgumentParser, count: Callable[[str], int]) -> None:
    add = parser.add_argument_group("flags of llmtune and falcontune").add_argument
    add("--backend", choices=("triton", "cuda", "torch"), help="torch is --kernels torch")
    add("--num-beams", type=count, default=1, metavar="1", help="beam search is not supported")
    add("--use-cache", action="store_true", help="the KV cache is always used")


def add_finetune_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("flags of llmtune and falcontune").add_argument
    add(
        "--resume-checkpoint",
        nargs="?",
        const="",
        metavar="DIR",
        help="--resume, or resume from DIR",
    )
    add("--backend", choices=("triton", "cuda", "torch"), help="torch is --kernels torch")
    add("--skip", action="store_true", help="save the adapter without training it")
    for switch in ("--gradient-checkpointing", "--checkpoint", "--verbose"):
        add(switch, action="store_true", help="accepted and ignored")
    for flag in ("--gradient-checkpointing-ratio", "--local-rank"):
        add(flag, type=float, metavar="N", help="accepted and ignored")


def translate(arguments: Namespace) -> None:
    """Rewrite the flags in our terms, and add `defaults`, `resume_from` and `start_from`."""
    given, stored = vars(arguments), read_config(arguments.config)
    local = not given.get("server")
    tool = _tool(arguments.model or stored.get("model")) if local else None
    arguments.defaults = _TOOLS[tool] if tool else Defaults()
    if tool and arguments.command in ("generate", "finetune", "evaluate"):
        log.info("The model is a preset of %s, whose defaults and template apply.", tool)
    if given.get("backend") == "torch" and local:
        arguments.kernels = "torch"
    if given.get("num_beams", 1) != 1:
        raise InputError("Beam search is not supported. Leave --num-beams out.")
    if modules := given.get("target_modules"):  # As '["a", "b"]', which is not evaluated.
        arguments.target_modules = re.findall(r"""[^\s,\[\]"']+""", " ".join(modules))
    if arguments.command == "finetune":
        output = arguments.output or stored.get("output")
        if tool == "llmtune" and arguments.adapter and not output:
            arguments.output, arguments.adapter = arguments.adapter[-1], []
        _translate_finetune(arguments, arguments.output or output or arguments.defaults.output)
    if arguments.adapter:
        arguments.adapter = [
            f"{name}={_as_peft_folder(where)}" if name else _as_peft_folder(where)
            for name, _, where in (each.rpartition("=") for each in arguments.adapter)
        ]


def training_defaults(arguments: Namespace, options: LoadOptions) -> dict[str, Any]:
    cutoff = {"cutoff_len": options.max_context} if options.max_context else {}
    return arguments.defaults.training | cutoff


def _tool(model: object) -> str | None:
    if not isinstance(model, str) or existing_path(f"{model}/config.json"):
        return None
    if model in _UNSUPPORTED:
        raise InputError(f"The preset {model} needs {_UNSUPPORTED[model]}, which is not supported.")
    if re.fullmatch(r"llama-(7|13|30|65)b-4bit", model):
        return "llmtune"
    return "falcontune" if re.fullmatch(r"falcon-(7|40)b(-instruct(-4bit)?)?", model) else None


def _translate_finetune(arguments: Namespace, output: str | None) -> None:
    if arguments.checkpoint:
        log.warning("--checkpoint changes nothing. `raysharded export` merges an adapter.")
    named, arguments.resume_from, arguments.start_from = arguments.resume_checkpoint, None, None
    if named == "":
        arguments.resume = True
    if not named:
        return
    if (path := existing_path(named)) is None:
        raise InputError(f"There is no folder {named}. Check --resume-checkpoint.")
    folder = existing_path(output) if output else None
    if (path / _STATE_FILE).is_file():
        arguments.resume, arguments.resume_from = True, path
    elif folder and path.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{named} is another program's checkpoint. Choose another output.")
    else:
        log.warning("%s is another program's checkpoint. Only its weights are used.", named)
        arguments.start_from = _as_peft_folder(named)


def _as_peft_folder(named: str) -> str:
    """falcontune's checkpoints have the weights under the model's name, and the config above."""
    if not (given := existing_path(named)):
        return named
    path = given if given.is_dir() else given.parent
    above = [path.parent] if path.name.startswith("checkpoint-") else []
    config = next((f / _CONFIG_FILE for f in (path, *above) if (f / _CONFIG_FILE).is_file()), None)
    files = (given, *(path / name for name in (*_WEIGHT_FILES, "pytorch_model.bin")))
    weights = next(filter(Path.is_file, files), None)
    if not config or not weights:
        return named
    if config.parent == path and (weights == given or weights.name in _WEIGHT_FILES):
        return named
    atexit.register(shutil.rmtree, root := tempfile.mkdtemp(), ignore_errors=True)
    (folder := Path(root, given.name)).mkdir()
    (folder / _CONFIG_FILE).symlink_to(config)
    (folder / f"adapter_model{weights.suffix}").symlink_to(weights)
    return str(folder)
