"""`raysharded evaluate`"""

from __future__ import annotations

import json
import logging
import sys
from argparse import Namespace
from collections.abc import Mapping
from contextlib import closing, redirect_stdout
from dataclasses import asdict
from typing import Any

from raysharded.cli.evaluation_report import describe
from raysharded.cli.older_tools import training_defaults
from raysharded.cli.parser import EVALUATION_SETTINGS, options_from
from raysharded.cli.progress import logged_progress
from raysharded.config import FinetuneOptions, LoadOptions, read_config
from raysharded.errors import InputError
from raysharded.evaluation.candidates import candidates_of
from raysharded.evaluation.measure import Answering
from raysharded.evaluation.scores import Comparison, Evaluation
from raysharded.evaluation.selection import select_cases
from raysharded.launch import Launcher
from raysharded.training.fields import REJECTED_FIELDS, Fields
from raysharded.training.files import Record, read_dataset
from raysharded.training.reward_files import load_rewards
from raysharded.training.rewards import Rewards
from raysharded.training.row_source import READERS

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    with redirect_stdout(sys.stderr):  # Rewards may print, and stdout is for the result.
        evaluation = _evaluate(arguments)
    text = json.dumps(asdict(evaluation)) if arguments.json else describe(evaluation)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, errors="replace").decode(encoding))


def _evaluate(arguments: Namespace) -> Evaluation:
    loading = options_from(arguments, LoadOptions)
    defaults = training_defaults(arguments, loading)
    options = _reading_options(arguments, defaults)
    records = read_dataset(options)
    options = FinetuneOptions.layered(
        options.model_dump(include=options.model_fields_set),
        {"objective": _objective(options, records)},
    )
    answering, rows = _answering(arguments, options), READERS[options.objective](records)
    rewards = None
    if options.reward:
        columns = dict.fromkeys(name for row in rows for name in row.columns)
        rewards = Rewards(load_rewards(options.reward), options.reward_weights, columns)

    launcher = Launcher(loading.model_copy(update={"vision": False}).speculating_only_if_asked())
    launcher.open_local_weights()
    model = launcher.checkpoint
    candidates = candidates_of(model, launcher.adapters, options, defaults.get("template"))
    with logged_progress("Tokenizing", "rows") as report:
        cases = select_cases(rows, candidates, options, arguments.limit, report)
    comparison = Comparison(candidates, cases, answering, rewards)

    cutoff = candidates[0].reader.context
    with_answers = min(max(comparison.request_lengths), loading.max_context or model.spec.context)
    launcher.need_context("--cutoff-len", max(cutoff, with_answers), cutoff)
    with closing(launcher.start()) as runtime, logged_progress("Evaluating", "requests") as report:
        return comparison.run(runtime, arguments.samples, report)


def _reading_options(arguments: Namespace, defaults: Mapping[str, Any]) -> FinetuneOptions:
    """A config file is a training run's, so it gives the rows that the run validates on."""
    stored = read_config(arguments.config)
    if arguments.dataset:
        stored |= {"val_set_size": None}
    elif held_out := stored.get("eval_dataset"):
        split = stored.get("eval_split") or stored.get("split")
        stored |= {"dataset": held_out, "split": split, "val_set_size": None}
    elif "dataset" not in stored:
        raise InputError("Name the rows to evaluate on with --dataset.")
    elif not (stored.get("val_set_size") or arguments.val_set_size):
        log.warning("The config file holds out no rows, so these are the rows that it trains on.")
    flags = vars(arguments) | {"max_new_tokens": arguments.max_new_tokens or None}
    layers = ({**defaults, "val_set_size": None, "template": None}, stored, flags)
    return FinetuneOptions.layered(
        *({name: layer.get(name) for name in EVALUATION_SETTINGS} for layer in layers)
    )


def _objective(options: FinetuneOptions, records: list[Record]) -> str:
    if "objective" in options.stated:
        if options.reward and options.objective != "grpo":
            raise InputError(f"--reward does not go with --objective {options.objective}.")
        return options.objective
    if options.reward:
        return "grpo"
    first = records[0].fields if records else None
    is_pair = isinstance(first, Mapping) and Fields(first, "the row").filled(REJECTED_FIELDS)
    return "dpo" if is_pair else "sft"


def _answering(arguments: Namespace, options: FinetuneOptions) -> Answering:
    if arguments.max_new_tokens != 0:
        return Answering(options.stated.get("max_new_tokens"), options.stop)
    if options.objective == "grpo":
        raise InputError("Prompts have no loss, so --max-new-tokens 0 leaves nothing to measure.")
    return Answering(0)
