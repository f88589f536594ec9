"""All that is known of a run, and checked, before a weight is loaded."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from raysharded.checkpoint.adapter import Adapter
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import TrainOptions, existing_path, setting_error
from raysharded.engine.prompts import PromptReader
from raysharded.errors import InputError
from raysharded.model.spec import ModelSpec
from raysharded.planning.training import Needs
from raysharded.terminal import OnProgress
from raysharded.training import batches, examples, lora
from raysharded.training.journal import check_tensorboard
from raysharded.training.output import Output
from raysharded.training.rows import Instruction, Row
from raysharded.training.snapshots import LogEntry, State, read_state

log = logging.getLogger(__name__)

USUAL_CUTOFF = 2048

_SHAPE = ("lora_r", "lora_alpha", "target_modules")
_FIXED_FOR_A_RUN = (*_SHAPE, "batch_size", "seed")
_STORED = TrainOptions.model_fields.keys() - {"resume", "overwrite"}


@dataclass(frozen=True)
class Wishes:
    stated: TrainOptions
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For what neither `stated` nor a resumed run says."""
    start: str | None = None
    """An adapter to start from."""
    resume_from: Path | None = None
    """Instead of the output's last checkpoint."""
    tensorboard: bool = False


class Recipe:
    def __init__(
        self,
        wishes: Wishes,
        rows: list[Row],
        model: Checkpoint,
        output: Output,
        on_progress: OnProgress | None = None,
    ) -> None:
        self.model, self.output, self.rows = model, output, len(rows)
        self.tensorboard = wishes.tensorboard
        if self.tensorboard:
            check_tensorboard()
        self.resumed = _checkpoint_to_resume(wishes, output)
        earlier = read_state(self.resumed) if self.resumed else None
        self.began = earlier.began if earlier else datetime.now().isoformat(timespec="seconds")
        self.start = self._open_start(wishes)
        self.options = options = self._settle(wishes, earlier)
        spec, start = model.spec, self.start
        self.targets = lora.targets_of(start, spec) if start else lora.choose_targets(spec, options)
        instructed = any(isinstance(row.sample, Instruction) for row in rows)
        inherited = self.start.template if self.start else None
        self.template = options.template if instructed else inherited

        self.cutoff = cutoff_for(model.spec, options)
        reader = PromptReader(model.tokenizer, model.spec.vocabulary, self.cutoff)
        today = datetime.fromisoformat(self.began)
        self.encoded = examples.Encoder(reader, model.end_tokens, options, today).encode(
            rows, on_progress
        )
        examples.report(self.encoded, self.rows, self.cutoff)
        self.training, self.validation = batches.hold_out(
            self.encoded.examples, options.val_set_size, options.seed
        )
        self.batches = batches.Batches(self.training, options.batch_size, options.seed)
        in_epochs = max(math.ceil(round((options.epochs or 1) * self.batches.per_epoch, 9)), 1)
        self.steps = options.steps or in_epochs
        self.settings = options.model_dump(mode="json", include=_STORED) | {
            "cutoff_len": self.cutoff
        }
        self.data, self.earlier = batches.fingerprint(self.training), earlier
        if earlier:
            self._check_continues(earlier)
        elif (options.warmup_steps or 0) >= self.steps:
            log.warning(
                "The run's %d steps end before its %d warm-up steps do. See --warmup-steps.",
                *(self.steps, options.warmup_steps),
            )

    @property
    def earlier_log(self) -> list[LogEntry]:
        """The steps that were taken before a resume."""
        return self.earlier.log if self.earlier else []

    @cached_property
    def needs(self) -> Needs:
        options, every = self.options, self.encoded.examples
        lengths = sorted((len(example.tokens) for example in every), reverse=True)
        share = examples.count_targets(every) / sum(lengths)
        dropout = options.lora_dropout > 0
        return Needs(
            self.targets, dropout, lengths[0], sum(lengths[: options.examples_at_once]), share
        )

    @property
    def base(self) -> str:
        return f"{self.model.name} ({self.model.storage.label})"

    def _open_start(self, wishes: Wishes) -> Adapter | None:
        start = self.resumed or wishes.start
        return Adapter.open(str(start), self.model.spec, self.model.files) if start else None

    def _settle(self, wishes: Wishes, earlier: State | None) -> TrainOptions:
        start, stated, shape = self.start, wishes.stated.stated, {}
        if earlier and wishes.start:  # Flags for these were passed over when the run began, too.
            shape = {name: earlier.settings.get(name) for name in _SHAPE}
        elif start and not earlier:
            config = lora.peft_config(
                self.model.spec, lora.targets_of(start, self.model.spec), "", 0
            )
            shape = dict(zip(_SHAPE, map(config.get, ("r", *_SHAPE[1:])), strict=True))
            if stated.keys() & _SHAPE:
                log.warning("The rank, alpha and linears are those of %s.", start.where)
        usual = (
            {"template": "alpaca-lora"},
            wishes.defaults,
            {"template": start and start.template},
        )
        return TrainOptions.layered(*usual, earlier.settings if earlier else {}, stated, shape)

    def _check_continues(self, earlier: State) -> None:
        for name in _FIXED_FOR_A_RUN:
            if (then := earlier.settings.get(name)) != self.settings[name]:
                raise setting_error(
                    name,
                    f"{self.resumed} was trained with --{name.replace('_', '-')} {then}, which a "
                    "run cannot change. To start a new one from its weights, give it as --adapter.",
                )
        if earlier.data != self.data:
            raise InputError(
                f"{self.resumed} was trained on other examples: the dataset, the tokenizer or how "
                "rows are cut has changed. To start anew from its weights, give it as --adapter."
            )
        if len(earlier.log) > self.steps:
            raise InputError(f"{self.resumed} is past the {self.steps} step(s) that are asked for.")
        if earlier.model != self.base:
            log.warning("%s was trained on %s, not on %s.", self.resumed, earlier.model, self.base)
        if changed := [n for n, value in self.settings.items() if earlier.settings.get(n) != value]:
            log.info("From here on, with other settings for %s.", ", ".join(changed))


def cutoff_for(spec: ModelSpec, options: TrainOptions) -> int:
    cutoff = options.cutoff_len or min(spec.context, USUAL_CUTOFF)
    if cutoff > spec.context:
        raise setting_error(
            "cutoff_len",
            f"--cutoff-len {cutoff} is longer than the model's context, {spec.context}.",
        )
    return cutoff


def _checkpoint_to_resume(wishes: Wishes, output: Output) -> Path | None:
    stated, own, named = wishes.stated, output.checkpoints, wishes.resume_from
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
    start = existing_path(wishes.start) if wishes.start else None
    if start and start.resolve().is_relative_to(output.path.resolve()):
        raise InputError(
            f"The run starts from {wishes.start}, and would replace it. Choose another output."
        )
    return None
