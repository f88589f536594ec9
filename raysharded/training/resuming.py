"""Which checkpoint a run goes on from, and whether it is still the same run."""

from __future__ import annotations

import logging
from pathlib import Path

from raysharded.config import RolloutOptions, TrainOptions, setting_error
from raysharded.errors import InputError
from raysharded.training.output import Output
from raysharded.training.snapshots import State, stored_settings
from raysharded.training.validation import validations_in

log = logging.getLogger(__name__)

SHAPE = ("lora_r", "lora_alpha", "target_modules")
"""The options that an adapter's own matrices settle."""

_FIXED_FOR_A_RUN = ("objective", *SHAPE)
_FIXED_BY_A_STEP = ("batch_size", "seed")
_SHAPING_EXAMPLES = (
    *("cutoff_len", "truncate", "template", "train_on_prompt", "use_eos_token", "data_type"),
    *("val_set_size", "max_new_tokens"),
)
_SHAPING_VALIDATION = {"dpo": ["beta"], "grpo": [*RolloutOptions.model_fields]}


def checkpoint_to_resume(stated: TrainOptions, named: Path | None, output: Output) -> Path | None:
    """The one that is `named`, or else the output's last."""
    own = output.checkpoints
    if named and own and named.resolve().parent != output.path.resolve():
        raise InputError(
            f"{output.path} has checkpoints of its own. Go on from them with --resume, or choose "
            "another output."
        )
    if named and own and named.name != own[-1].name and not stated.overwrite:
        raise InputError(
            f"Going on from {named} would replace the later {own[-1].name}. Allow that with "
            "--overwrite, or choose another output."
        )
    if stated.resume and (named or own):
        return named or own[-1]
    if stated.resume:
        log.info("%s has no checkpoint, so the run starts from its first step.", output.path)
    return None


def check_options(
    checkpoint: Path, earlier: State, options: TrainOptions, eval_dataset: str | None
) -> None:
    """What can be told before the rows are tokenized."""
    settings = stored_settings(options)
    for name in _FIXED_FOR_A_RUN + (_FIXED_BY_A_STEP if earlier.log else ()):
        if (then := earlier.settings[name]) != settings[name]:
            raise setting_error(
                name,
                f"{checkpoint} was trained with {_flag(name)} {then}, which a run cannot change. "
                "To start a new one from its weights, give it as --adapter.",
            )
    if earlier.eval_dataset and not eval_dataset:
        raise InputError(
            f"{checkpoint} was validated on {earlier.eval_dataset}. Give --eval-dataset again."
        )


def check_continues(checkpoint: Path, earlier: State, now: State, steps: int) -> None:
    if earlier.log:  # A run that failed in its first step may go on with mended rows.
        _check_examples(checkpoint, earlier, now)
    if len(earlier.log) > steps:
        raise InputError(f"{checkpoint} is past the {steps} step(s) that are asked for.")
    if changed := [name for name, value in now.settings.items() if earlier.settings[name] != value]:
        log.info("From here on, with other settings for %s.", ", ".join(changed))


def first_comparable(checkpoint: Path, earlier: State, now: State) -> int:
    """The step from which the validations measure what the next ones will."""
    measured = max(validations_in(earlier.log), default=-1) >= earlier.comparable_from
    if not measured or not (how := _other_validation(earlier, now)):
        return earlier.comparable_from
    if now.settings["keep_best"]:
        raise setting_error(
            "keep_best",
            f"{checkpoint} was validated {how}, so --keep-best cannot compare its steps with "
            "later ones. Go on as it began, or start anew from its weights with --adapter.",
        )
    log.warning("%s was validated %s, so the figures will not compare.", checkpoint, how)
    return len(earlier.log) + 1


def _other_validation(earlier: State, now: State) -> str | None:
    for name in _SHAPING_VALIDATION.get(now.settings["objective"], ()):
        if earlier.settings[name] != now.settings[name]:
            return f"with another {_flag(name)}"
    if earlier.rewards != now.rewards:
        return f"with the reward(s) {', '.join(earlier.rewards)}"
    if earlier.validation is None:  # They were held out of the run's own dataset.
        return None if earlier.data == now.data else "on other examples"
    return None if earlier.validation == now.validation else "on other examples"


def _check_examples(checkpoint: Path, earlier: State, now: State) -> None:
    anew = "To start anew from its weights, give it as --adapter."
    if earlier.data == now.data:
        return
    if earlier.rows not in (None, now.rows):
        raise InputError(
            f"{checkpoint} was trained on other examples: the rows have changed. {anew}"
        )
    for name in _SHAPING_EXAMPLES:
        if (then := earlier.settings[name]) != now.settings[name]:
            raise setting_error(
                name,
                f"{checkpoint} was trained on other examples, made with {_flag(name)} {then}. "
                f"{anew}",
            )
    unsure = "" if earlier.rows else " It has no record of its rows, so check --dataset."
    log.warning(
        "The rows give other tokens than %s was trained on. The run goes on with these.%s",
        *(checkpoint, unsure),
    )


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
