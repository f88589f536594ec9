"""`raysharded finetune`"""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from contextlib import closing, redirect_stdout
from dataclasses import asdict
from functools import partial

from raysharded.cli import remote
from raysharded.cli.older_tools import training_defaults
from raysharded.cli.parser import chosen_adapter, options_from, training_options_from
from raysharded.cli.progress import logged_progress, training_progress
from raysharded.config import FinetuneOptions, LoadOptions
from raysharded.errors import InputError
from raysharded.launch import Launcher
from raysharded.terminal import printable
from raysharded.training.eval_dataset import open_eval_dataset
from raysharded.training.files import Record, read_dataset
from raysharded.training.output import Output
from raysharded.training.recipe import Recipe, TrainRequest
from raysharded.training.reward_files import load_rewards
from raysharded.training.row_source import RowSource
from raysharded.training.trainer import Trained
from raysharded.tuning import Tuning


def run(arguments: Namespace) -> None:
    options = training_options_from(arguments)
    if options.dataset is None:
        raise InputError("Name the examples with --dataset.")
    records = read_dataset(options)
    if arguments.server:
        trained = remote.finetune(arguments, options, records)
    elif arguments.name or arguments.api_key:
        raise InputError("--name and --api-key go with --server.")
    else:
        with redirect_stdout(sys.stderr):  # Rewards may print, and stdout is for the result.
            trained = _finetune_here(arguments, options, records)
    print(json.dumps(asdict(trained)) if arguments.json else printable(trained.output))


def _finetune_here(
    arguments: Namespace, options: FinetuneOptions, records: list[Record]
) -> Trained:
    dataset, loading = RowSource(records, options), options_from(arguments, LoadOptions)
    if (where := options.output or arguments.defaults.output) is None:
        raise InputError("Name a folder for the adapter with --output.")
    name = chosen_adapter(arguments, loading)
    start = arguments.start_from or (name and loading.adapter[name])
    defaults = training_defaults(arguments, loading)
    train_request = TrainRequest(
        options,
        defaults,
        start,
        arguments.resume_from,
        options.tensorboard,
        open_eval_dataset(options),
        load_rewards(options.reward),
    )

    with Output(where, options.resume, options.overwrite) as output:
        unused = {"adapter": {}, "vision": False, "speculate": 0}
        launcher = Launcher(loading.model_copy(update=unused))
        launcher.open_local_weights()
        with logged_progress("Tokenizing", "rows") as report:
            tokenize = partial(dataset.tokenize, on_progress=report)
            recipe = Recipe(train_request, tokenize, launcher.checkpoint, output)
        launcher.follow(recipe.began_on, str(recipe.resumed or start))
        done = len(recipe.earlier_log)
        if arguments.skip:
            recipe.steps = done
        launcher.training = recipe.needs
        with (
            closing(launcher.start()) as runtime,
            training_progress(done, recipe.steps, recipe.options.logging_steps) as on_step,
        ):
            return Tuning(runtime, recipe, None, on_step).wait()
