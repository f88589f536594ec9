"""Draw completions from the engine, with the adapter as the stages have trained it so far."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from raysharded.config import Sampling, SamplingRules, TrainOptions
from raysharded.engine.output import Output
from raysharded.engine.request import Rollout
from raysharded.errors import StageError
from raysharded.layers.lora import Target, ranks_of
from raysharded.models.spec import ModelSpec
from raysharded.stage import train_commands
from raysharded.tokenization.prompts import PromptReader
from raysharded.training.pipeline_schedule import PipelineSchedule

_ATTEMPTS = 3
"""A step that fails takes all its requests with it, and the cause may be another user's."""


class RolloutSampler:
    def __init__(
        self,
        spec: ModelSpec,
        targets: dict[str, Target],
        reader: PromptReader,
        options: TrainOptions,
    ) -> None:
        """Every setting is stated, so none comes from the checkpoint's generation_config."""
        rules = options.model_dump(include=set(SamplingRules.model_fields))
        self._sampling = sampling = Sampling(**rules, max_tokens=options.max_new_tokens)
        reader.check_ids([*sampling.logit_bias, *sampling.stop_token_ids])
        tokenizer = reader.need_tokenizer()
        # A stop string can only match what is spelled out.
        shown = tokenizer.find("\0".join(sampling.stop), tokenizer.special_tokens)
        self._reader, self._decode = reader, partial(tokenizer.decode, shown=shown)
        self._can_share = not spec.has_growing_state
        self._ranks = ranks_of(targets)

    def draw(
        self, schedule: PipelineSchedule, seeded: Sequence[tuple[list[int], int]]
    ) -> list[Output]:
        """A completion for each prompt and seed, all in one batch."""
        schedule.tell(train_commands.Publish(self._ranks))
        # The adapter's number stays while its weights change, so it is the salt that keeps these
        # requests from the KV of earlier ones.
        salt, found = uuid.uuid4().bytes, dict[int, Output]()
        for _ in range(_ATTEMPTS):
            answers = {i: Future[Output]() for i in range(len(seeded)) if i not in found}
            requests = [self._request(*seeded[i], salt, answer) for i, answer in answers.items()]
            schedule.generate(requests, answers.values())
            found |= {i: answer.result() for i, answer in answers.items() if not answer.exception()}
            if len(found) == len(seeded):
                return [found[index] for index in range(len(seeded))]
        cause = next(filter(None, (answer.exception() for answer in answers.values())))
        raise StageError(f"A rollout failed {_ATTEMPTS} times. {cause}")

    def _request(
        self, prompt: list[int], seed: int, salt: bytes, answer: Future[Output]
    ) -> Rollout:
        pieces: list[Output] = []

        def sink(piece: Output | Exception) -> None:
            if isinstance(piece, Exception):
                answer.set_exception(piece)
                return
            pieces.append(piece)
            if piece.finish_reason:
                answer.set_result(Output.join(pieces))

        sampling, reader = self._sampling.model_copy(update={"seed": seed}), self._reader
        request = Rollout(prompt, sampling, self._decode, reader.end_tokens, reader.context, sink)
        request.cache_salt, request.has_twins = salt, self._can_share
        return request
