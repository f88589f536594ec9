"""What a replica's front and its engine tell each other.

The front calls the coroutines of `backend.server.EngineServer`, and the engine notifies the plain
methods of `engine_client.EngineClient`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from raysharded.engine.output import Output
from raysharded.serving.api_errors import ApiError
from raysharded.tokenization.prompts import PromptFormat

Method = Literal[
    "generate",
    "score",
    "ping",
    "status",
    "metrics",
    "models",
    "check_model",
    "recall_adapter",
    "load_adapter",
    "unload_adapter",
    "follow_adapter",
    "adapter_reservations",
    "create_job",
    "list_jobs",
    "describe_job",
    "job_events",
    "cancel_job",
    "job_files",
    "is_training",
    "drain",
    "abort",
    "close",
]

Delivery = tuple[int, Output | ApiError, int, int]
"""An answer's number, its next piece, and its cached and its reasoning tokens so far."""

CANCEL_JOB_SECONDS = 30
"""The longest that `cancel_job` waits for the job to save."""


@dataclass(frozen=True)
class EngineState:
    """What the front needs for every request. A change is sent after each step and before each
    reply, so the front's copy is never older than the last reply."""

    context: int = 0
    adapters: dict[str, PromptFormat] = field(default_factory=dict)
    trouble: str | None = None
    """Why nothing is generated right now."""
    refuses: bool = False
    """Whether new requests fail for that reason, and do not wait."""
    failed: bool = False
    """Whether that is for good."""
