"""`raysharded generate`"""

from __future__ import annotations

import json
import logging
import sys
from argparse import Namespace
from dataclasses import asdict

from raysharded.api import ShardedModel
from raysharded.cli.parser import given, options_from
from raysharded.config import LoadOptions, Sampling
from raysharded.errors import InputError
from raysharded.launch import Blueprint
from raysharded.terminal import printable

log = logging.getLogger(__name__)

_SAMPLING_ONLY = {"seed", "top_k", "top_p", "min_p"}


def run(arguments: Namespace) -> None:
    sampling = Sampling(**{"temperature": int(arguments.do_sample)} | given(arguments, Sampling))
    if sampling.logprobs is not None and not arguments.json:
        raise InputError("--logprobs are printed only with --json.")
    if not sampling.temperature and given(arguments, Sampling).keys() & _SAMPLING_ONLY:
        log.warning("Greedy decoding uses no --seed, --top-k, --top-p or --min-p: add --do-sample.")
    blueprint = Blueprint(options_from(arguments, LoadOptions))
    reader = blueprint.preflight()
    raw = arguments.chat is None
    prompt = reader.read(arguments.prompt) if raw else reader.read_chat(arguments.chat)

    with ShardedModel(blueprint.start()) as model:
        if arguments.json:
            print(json.dumps(asdict(model.generate([prompt], sampling)[0])))
            return
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
        for piece in model.stream(prompt, sampling):
            print(printable(piece.text) if sys.stdout.isatty() else piece.text, end="", flush=True)
        print()
