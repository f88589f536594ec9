"""All that is known of a run, and checked, before a weight is loaded."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from raysharded.checkpoint.adapter import Adapter, stored_shapes
from raysharded.checkpoint.adapter_notes import Notes
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.quantize import Quantization
from raysharded.config import TrainOptions, existing_path, setting_error
from raysharded.errors import InputError
from raysharded.layers.lora import ranks_of
from raysharded.models.spec import ModelSpec
from raysharded.planning.training_memory import Needs
from raysharded.tokenization.prompts import PromptFormat, PromptReader
from raysharded.training import batches, examples, lora, resuming
from raysharded.training.disk import check_disk
from raysharded.training.eval_dataset import EvalDataset
from raysharded.training.journal import check_tensorboard
from raysharded.training.objectives import OBJECTIVES
from raysharded.training.objectives.interface import Run
from raysharded.training.output import Output
from raysharded.training.rates import FIRST_LOSS_SCALE
from raysharded.training.rewards import RewardFunction, reward_names
from raysharded.training.snapshots import LogEntry, Shapes, State, read_state, stored_settings
from raysharded.training.timetable import Periodic

log = logging.getLogger(__name__)

USUAL_CUTOFF = 2048

Tokenize = Callable[[examples.Encoder], examples.Encoded]
"""Runs an encoder over the dataset's rows, in this process or in another."""


@dataclass(frozen=True)
class TrainRequest:
    stated: TrainOptions
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For what neither `stated` nor a resumed run says."""
    start: str | None = None
    """An adapter to start from."""
    resume_from: Path | None = None
    """Instead of the output's last checkpoint."""
    tensorboard: bool = False
    eval_dataset: EvalDataset | None = None
    rewards: Sequence[RewardFunction] = ()


class Recipe:
    def __init__(
        self, train_request: TrainRequest, tokenize: Tokenize, model: Checkpoint, output: Output
    ) -> None:
        self.model, self.output = model, output
        self.tensorboard = train_request.tensorboard
        if self.tensorboard:
            check_tensorboard()
        stated, held_out = train_request.stated, train_request.eval_dataset
        self.resumed = resumed = resuming.checkpoint_to_resume(
            stated, train_request.resume_from, output
        )
        self.earlier = earlier = read_state(resumed) if resumed else None
        self.began = earlier.began if earlier else datetime.now().isoformat(timespec="seconds")
        self.start = self._open_start(train_request)
        self._start_files = _file_stamps(self.start) if self.start else None
        spec, start, reader = model.spec, self.start, model.prompts(model.spec.context)
        inherited = model.format_of(start.prompt_format) if start else PromptFormat()
        reader = reader.adapted(inherited) if inherited.chat_templates else reader
        self.options = options = self._settle(train_request, earlier, reader)
        eval_dataset = held_out.name if held_out else None
        if resumed and earlier:
            resuming.check_options(resumed, earlier, options, eval_dataset)
        _check_validation(options, eval_dataset)
        self.targets = lora.targets_of(start, spec) if start else lora.choose_targets(spec, options)

        options.check_rollout_settings()
        if train_request.rewards and options.objective != "grpo":
            raise setting_error("reward", "--reward goes with --objective grpo.")
        self.objective = OBJECTIVES[options.objective](options)
        self.keeps_reference = (
            earlier.has_reference if earlier else bool(start) and self.objective.uses_reference
        )
        """Whether stages and checkpoints hold the adapter that the run began from."""
        self.cutoff = cutoff_for(model.spec, options)
        used = replace(reader.format, instructions=options.template)
        # Some templates print the date, which must not change when a run is resumed.
        today = datetime.fromisoformat(self.began)
        reader = replace(reader, context=self.cutoff, format=used, today=today)
        encoder = self.objective.encoder(reader)
        self.encoded = tokenize(encoder)
        self.rows, self._learned = self.encoded.rows, _learned_format(inherited, used, self.encoded)
        examples.report(self.encoded, self.cutoff)
        self.training, self.validation = batches.hold_out(
            self.objective.items(self.encoded), options.val_set_size, options.seed
        )
        if held_out:
            self.validation = self.objective.items(held_out.encode(encoder, self.encoded))
        self.batches = batches.Batches(self.training, options.batch_size, options.seed)
        in_epochs = max(math.ceil(round((options.epochs or 1) * self.batches.per_epoch, 9)), 1)
        self.steps = options.steps or in_epochs
        self.objective.bind(
            Run(
                spec=spec,
                targets=self.targets,
                output=output,
                rewards=train_request.rewards,
                items=[*self.training, *self.validation],
                steps=self.steps,
                batches=self.batches,
            )
        )
        self.settings = stored_settings(options) | {"cutoff_len": self.cutoff}
        self.state = State(
            model=self.base,
            began=self.began,
            settings=self.settings,
            data=self.objective.fingerprint(self.training),
            loss_scale=FIRST_LOSS_SCALE,
            clean_steps=0,
            log=[],
            rows=self.encoded.rows_hash,
            has_reference=self.keeps_reference,
            eval_dataset=eval_dataset,
            validation=self.objective.validation_fingerprint(self.validation),
            rewards=reward_names(train_request.rewards),
            comparable_from=0,
            validation_seconds=0.0,
        )
        """What its checkpoints say, but for how far it has come."""
        if resumed and earlier:
            resuming.check_continues(resumed, earlier, self.state, self.steps)
            self.state.comparable_from = resuming.first_comparable(resumed, earlier, self.state)
        elif (options.warmup_steps or 0) >= self.steps:
            log.warning(
                "The run's %d steps end before its %d warm-up steps do. See --warmup-steps.",
                *(self.steps, options.warmup_steps),
            )
        self._check_disk()

    @property
    def saves(self) -> Periodic:
        return Periodic(self.options.save_steps, self.steps)

    @property
    def validations(self) -> Periodic | None:
        every = self.options.eval_steps or self.options.save_steps
        return Periodic(every, self.steps) if self.validation else None

    @property
    def starts_with_checkpoint(self) -> bool:
        """Of step 0, so that nothing later needs the starting adapter's own folder."""
        return not self.earlier_log and (self.start is not None or self.options.keep_best)

    @cached_property
    def shapes(self) -> Shapes:
        """Of the matrices in the adapter's file."""
        ranks = ranks_of(self.targets)
        return stored_shapes(self.model.spec, ranks)

    def start_has_changed(self) -> bool:
        return self.start is not None and _file_stamps(self.start) != self._start_files

    @property
    def earlier_log(self) -> list[LogEntry]:
        """The steps that were taken before a resume."""
        return self.earlier.log if self.earlier else []

    @cached_property
    def needs(self) -> Needs:
        needs = self.objective.needs([*self.training, *self.validation], self.targets)
        return replace(needs, keeps_reference=self.keeps_reference)

    @property
    def base(self) -> str:
        return f"{self.model.name} ({self.model.storage.label})"

    @property
    def notes(self) -> Notes:
        return Notes.of(self._learned, self.model.storage)

    @property
    def began_on(self) -> Quantization | None:
        """How dense weights were held for the run, or the adapter, that this one goes on from."""
        origin = self.earlier or self.start
        return origin.quantization if origin else None

    def check_weights(self) -> None:
        """Once it is settled how they are held."""
        if not self.earlier or self.earlier.model == self.base:
            return
        then, now = self.earlier.quantization, self.model.storage.quantization
        if then and now and self.model.differs_unasked(now, then):
            raise InputError(
                f"{self.resumed} was trained on weights that were {then}, and these are {now}. "
                f"Load the model with {then.flags} to go on as it began."
            )
        log.warning("%s was trained on %s, not on %s.", self.resumed, self.earlier.model, self.base)

    def _open_start(self, train_request: TrainRequest) -> Adapter | None:
        named = None if self.resumed else train_request.start
        path = existing_path(named) if named else None
        if path and path.resolve().is_relative_to(self.output.path.resolve()):
            raise InputError(
                f"The run starts from {named}, and would replace it. Choose another output."
            )
        start = self.resumed or named
        return Adapter.open(str(start), self.model.spec, self.model.files) if start else None

    def _settle(
        self, train_request: TrainRequest, earlier: State | None, reader: PromptReader
    ) -> TrainOptions:
        start, stated, shape = self.start, train_request.stated.stated, {}
        if (
            earlier and train_request.start
        ):  # Flags for these were passed over when the run began, too.
            shape = {name: earlier.settings.get(name) for name in resuming.SHAPE}
        elif start and not earlier:
            config = lora.peft_config(
                self.model.spec, lora.targets_of(start, self.model.spec), "", 0
            )
            targets = config["target_modules"] + config.get("target_parameters", [])
            shape = dict(
                zip(resuming.SHAPE, (config["r"], config["lora_alpha"], targets), strict=True)
            )
            if stated.keys() & resuming.SHAPE:
                log.warning("The rank, alpha and linears are those of %s.", start.where)
        usual = (
            {"template": "chat" if reader.format.chat_templates else "alpaca-lora"},
            train_request.defaults,
            {"val_set_size": 0} if train_request.eval_dataset else {},
            {"template": start and start.prompt_format.instructions},
        )
        return TrainOptions.layered(*usual, earlier.settings if earlier else {}, stated, shape)

    def _check_disk(self) -> None:
        done, own = len(self.earlier_log), self.output.by_step
        saves = self.saves.count_after(done)
        if self.options.keep_best and self.validations and self.options.eval_steps:
            # Any validation may be the best so far, and is then saved.
            both = math.lcm(self.options.save_steps, self.options.eval_steps)
            saves += self.validations.count_after(done)
            saves -= Periodic(both, self.steps).count_after(done)
        check_disk(
            self.output,
            self.options,
            adapter=4 * sum(map(math.prod, self.shapes.values())),
            saves=saves,
            kept=[path for step, path in own.items() if self.earlier and step <= done],
            starts_with_checkpoint=self.starts_with_checkpoint or (done > 0 and 0 in own),
            has_reference=self.keeps_reference,
        )


def _check_validation(options: TrainOptions, eval_dataset: str | None) -> None:
    if eval_dataset and options.val_set_size:
        raise setting_error(
            "val_set_size",
            f"--eval-dataset and --val-set-size {options.val_set_size:g} exclude each other.",
        )
    if options.keep_best and not (eval_dataset or options.val_set_size):
        raise setting_error(
            "keep_best", "--keep-best needs validation: give --eval-dataset or --val-set-size."
        )


def _file_stamps(adapter: Adapter) -> list[tuple[int, int, int]] | None:
    """They change when its weights are written or replaced."""
    try:
        found = [(adapter.files.source.folder / name).stat() for name in adapter.files.sizes]
    except OSError:
        return None
    return [(file.st_ino, file.st_size, file.st_mtime_ns) for file in found]


def _learned_format(
    inherited: PromptFormat, used: PromptFormat, encoded: examples.Encoded
) -> PromptFormat:
    """How the new adapter is to be asked."""
    form = used.instructions if encoded.has_instructions else inherited.instructions
    if encoded.has_chats or form == "chat":
        return replace(used, instructions=form or "chat")
    return replace(inherited, instructions=form)


def cutoff_for(spec: ModelSpec, options: TrainOptions) -> int:
    cutoff = options.cutoff_len or min(spec.context, USUAL_CUTOFF)
    if cutoff > spec.longest_context:
        raise setting_error(
            "cutoff_len",
            f"--cutoff-len {cutoff} is longer than the model's context, {spec.longest_context}.",
        )
    return cutoff
