"""Requests to `/v1/fine_tuning/jobs`: OpenAI's, but with the examples in the body."""

from __future__ import annotations

import gc
from typing import Annotated, Any, Literal

from pydantic import Field, StrictStr

from raysharded.chat.messages import Json
from raysharded.config import TrainOptions, setting_error
from raysharded.config.bodies import Body
from raysharded.errors import TooLargeError
from raysharded.serving.parsing.bodies import parse_fields
from raysharded.training.examples import Encoded, Encoder
from raysharded.training.files import numbered
from raysharded.training.row_source import RowSource

FOLDER_NAME = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}$"
MAX_EXAMPLES, MAX_TOKENS = 2**20, 2**26
"""The replica holds them until the job ends."""
TRAINING, VALIDATION = "examples", "validation_examples"
"""The request's fields that hold rows."""
METHODS = {"sft": "supervised", "dpo": "dpo", "grpo": "reinforcement"}
"""OpenAI's name for each objective."""

_FolderName = Annotated[StrictStr, Field(pattern=FOLDER_NAME)]
_Label = Annotated[StrictStr, Field(max_length=512)]
_Number = Annotated[float, Field(gt=0)] | Literal["auto"]


class _Hyperparameters(Body):
    n_epochs: _Number = "auto"
    batch_size: _Number = "auto"
    learning_rate_multiplier: _Number = "auto"

    def settings(self, objective: str) -> Json:
        given = self.model_dump()
        given["epochs"] = given.pop("n_epochs")
        if (factor := given.pop("learning_rate_multiplier")) != "auto":
            # A resumed run of another objective is refused, as it has another rate to multiply.
            given |= {"objective": objective, "lr": factor * usual_rate(objective)}
        return {name: value for name, value in given.items() if value != "auto"}


class _DpoHyperparameters(_Hyperparameters):
    beta: _Number = "auto"


class _Supervised(Body):
    hyperparameters: _Hyperparameters = _Hyperparameters()


class _Dpo(Body):
    hyperparameters: _DpoHyperparameters = _DpoHyperparameters()


class _Method(Body):
    type: Literal["supervised", "dpo", "reinforcement"]
    supervised: _Supervised | None = None
    dpo: _Dpo | None = None
    reinforcement: Any = None

    @property
    def settings(self) -> Json:
        objective = next(name for name, method in METHODS.items() if method == self.type)
        _check_objective(objective, "method")
        for other in sorted(self.model_fields_set - {"type", self.type}):
            raise setting_error("method", f"method has {other}, but its type is {self.type}.")
        own = self.supervised or self.dpo or _Supervised()
        return own.hyperparameters.settings(objective) | {"objective": objective}


class JobRequest(Body):
    """The request's fields, except the examples and the training settings."""

    model: StrictStr | None = Field(None, max_length=4096)
    name: _FolderName | None = None
    suffix: _FolderName | None = None
    method: _Method | None = None
    hyperparameters: _Hyperparameters = _Hyperparameters()
    training_file: _Label = ""
    validation_file: _Label | None = None
    metadata: dict[_Label, _Label] | None = Field(None, max_length=16)

    def options(self, settings: Json) -> TrainOptions:
        """With the request's training settings, which win."""
        by_method = self.method.settings if self.method else {}
        objective = TrainOptions.layered(by_method, settings).objective
        _check_objective(objective, "objective")
        if self.method and METHODS[objective] != self.method.type:
            raise setting_error(
                "objective", f"objective is {objective}, but the method is {self.method.type}."
            )
        return TrainOptions.layered(self.hyperparameters.settings(objective), by_method, settings)


def usual_rate(objective: str) -> float:
    """What `learning_rate_multiplier` multiplies."""
    return TrainOptions(objective=objective).lr


def _check_objective(objective: str, param: str) -> None:
    if objective == "grpo":
        raise setting_error(
            param,
            "A server does not train from rewards, since it never runs a client's code. Run "
            "`raysharded finetune --objective grpo` on a machine of your own.",
        )


class JobReader:
    """Keeps a job's rows in the worker, until the replica has said how to tokenize them."""

    def __init__(self) -> None:
        self._sources: dict[str, RowSource] = {}
        self._examples = self._tokens = 0
        gc.disable()  # The worker ends with the job's reading.

    def read(self, body: bytes) -> tuple[JobRequest, TrainOptions, bool]:
        """Also whether the job has validation examples."""
        fields = parse_fields(body)
        settings = {name: fields.pop(name) for name in fields.keys() & TrainOptions.model_fields}
        lists: dict[str, Any] = {name: fields.pop(name, None) for name in (TRAINING, VALIDATION)}
        request = JobRequest(**fields)
        options = request.options(settings)
        if lists[VALIDATION] is None and not request.validation_file:
            del lists[VALIDATION]
        for name, rows in lists.items():
            if not (rows and isinstance(rows, list)):
                raise setting_error(
                    name, f"Put the rows in {name!r}, as a list: this server stores no files."
                )
        if sum(map(len, lists.values())) > MAX_EXAMPLES:
            raise TooLargeError(f"A job may have {MAX_EXAMPLES} examples.")
        self._sources = {
            name: RowSource(numbered(rows, name), options) for name, rows in lists.items()
        }
        return request, options, VALIDATION in lists

    def encode(self, name: str, encoder: Encoder) -> Encoded:
        _check_objective(encoder.options.objective, "resume")
        encoded = self._sources[name].encode(encoder)
        self._examples += len(encoded.lengths)
        self._tokens += len(encoded.tokens)
        if self._examples > MAX_EXAMPLES or self._tokens > MAX_TOKENS:
            raise TooLargeError(f"A job may have {MAX_EXAMPLES} examples, of {MAX_TOKENS} tokens.")
        return encoded
