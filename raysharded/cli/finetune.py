"""`raysharded finetune`"""

from __future__ import annotations

import json
import logging
from argparse import Namespace
from contextlib import closing
from dataclasses import asdict

from raysharded.checkpoint.presets import find_preset
from raysharded.cli import remote
from raysharded.cli.dialects import OLDER_OUTPUT, training_defaults
from raysharded.cli.parser import chosen_adapter, options_from, training_options_from
from raysharded.cli.progress import training_progress
from raysharded.config import FinetuneOptions, LoadOptions, existing_path
from raysharded.errors import InputError
from raysharded.launch import Blueprint
from raysharded.terminal import printable, progress_bar
from raysharded.training.files import Record, read_dataset
from raysharded.training.output import Output
from raysharded.training.recipe import Recipe, Wishes
from raysharded.training.rows import check_rows
from raysharded.training.snapshots import STATE_FILE
from raysharded.training.trainer import Trained
from raysharded.tuning import Tuning

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    named = arguments.resume_checkpoint
    if named == "" or (named and existing_path(f"{named}/{STATE_FILE}")):
        arguments.resume = True
    options = training_options_from(arguments)
    if options.dataset is None:
        raise InputError("Name the examples with --dataset.")
    records = read_dataset(options)
    if arguments.server:
        trained = remote.finetune(arguments, options, records)
    elif arguments.name or arguments.api_key:
        raise InputError("--name and --api-key go with --server.")
    else:
        trained = _finetune_here(arguments, options, records)
    print(json.dumps(asdict(trained)) if arguments.json else printable(trained.output))


def _finetune_here(
    arguments: Namespace, options: FinetuneOptions, records: list[Record]
) -> Trained:
    rows, loading = check_rows(records), options_from(arguments, LoadOptions)
    preset, where = find_preset(loading.model), options.output
    if preset:
        log.info(
            "%s is a preset of %s, whose defaults and template apply.", loading.model, preset.tool
        )
        if where is None and preset.tool == "llmtune" and arguments.adapter:
            where, loading = arguments.adapter[-1], loading.model_copy(update={"adapter": {}})
    if (where := where or (OLDER_OUTPUT if preset else None)) is None:
        raise InputError("Name a folder for the adapter with --output.")
    if arguments.checkpoint:
        log.warning("--checkpoint changes nothing: an adapter is never merged into the model.")
    wishes = _wishes(arguments, options, loading, where)

    with Output(where, options.resume, options.overwrite) as output:
        blueprint = Blueprint(loading.model_copy(update={"adapter": {}}))
        blueprint.open_local_weights()
        with progress_bar("Tokenizing") as on_progress:
            recipe = Recipe(wishes, rows, blueprint.checkpoint, output, on_progress)
        done = len(recipe.earlier_log)
        if arguments.skip:
            recipe.steps = done
        blueprint.training = recipe.needs
        with (
            closing(blueprint.start()) as runtime,
            training_progress(done, recipe.steps, recipe.options.logging_steps) as on_step,
        ):
            return Tuning(runtime, recipe, None, on_step).wait()


def _wishes(
    arguments: Namespace, options: FinetuneOptions, loading: LoadOptions, output: str
) -> Wishes:
    name = chosen_adapter(arguments, loading)
    start, resume_from = name and loading.adapter[name], None
    if named := arguments.resume_checkpoint:
        if (path := existing_path(named)) is None:
            raise InputError(f"There is no folder {named}. Check --resume-checkpoint.")
        if (path / STATE_FILE).is_file():
            resume_from = path
        elif (folder := existing_path(output)) and path.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{named} is another program's checkpoint. Choose another output.")
        else:
            log.warning("%s is another program's checkpoint. Only its weights are used.", named)
            start = named
    return Wishes(options, training_defaults(loading), start, resume_from, options.tensorboard)
