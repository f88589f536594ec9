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

_FolderName = Annotated[StrictStr, Field(pattern=FOLDER_NAME)]
_Label = Annotated[StrictStr, Field(max_length=512)]
_Number = Annotated[float, Field(gt=0)] | Literal["auto"]


class _Hyperparameters(Body):
    n_epochs: _Number = "auto"
    batch_size: _Number = "auto"
    learning_rate_multiplier: _Number = "auto"

    @property
    def settings(self) -> Json:
        factor = self.learning_rate_multiplier
        rate = factor if factor == "auto" else factor * TrainOptions().lr
        given = {"epochs": self.n_epochs, "batch_size": self.batch_size, "lr": rate}
        return {name: value for name, value in given.items() if value != "auto"}


class JobRequest(Body):
    """The request's fields, except the examples and the training settings."""

    model: StrictStr | None = Field(None, max_length=4096)
    name: _FolderName | None = None
    suffix: _FolderName | None = None
    hyperparameters: _Hyperparameters = _Hyperparameters()
    training_file: _Label = ""
    metadata: dict[_Label, _Label] | None = Field(None, max_length=16)


class JobReader:
    """Keeps a job's rows in the worker, until the replica has said how to tokenize them."""

    _examples: RowSource

    def __init__(self) -> None:
        gc.disable()  # The worker ends with the job's reading.

    def read(self, body: bytes) -> tuple[JobRequest, TrainOptions]:
        fields = parse_fields(body)
        settings = {name: fields.pop(name) for name in fields.keys() & TrainOptions.model_fields}
        examples: Any = fields.pop("examples", None)
        request = JobRequest(**fields)
        options = TrainOptions.layered(request.hyperparameters.settings, settings)
        if not (examples and isinstance(examples, list)):
            raise setting_error(
                "examples", "Put the rows in 'examples', as a list: this server stores no files."
            )
        if len(examples) > MAX_EXAMPLES:
            raise TooLargeError(f"A job may have {MAX_EXAMPLES} examples.")
        self._examples = RowSource(numbered(examples, "examples"), options)
        return request, options

    def encode(self, encoder: Encoder) -> Encoded:
        encoded = self._examples.encode(encoder)
        if len(encoded.lengths) > MAX_EXAMPLES or len(encoded.tokens) > MAX_TOKENS:
            raise TooLargeError(f"A job may have {MAX_EXAMPLES} examples, of {MAX_TOKENS} tokens.")
        return encoded
