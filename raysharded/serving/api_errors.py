"""How each error is reported to a client. gRPC's codes are derived from the HTTP status."""

from __future__ import annotations

import logging
from typing import Any

from raysharded.errors import (
    InputError,
    RayShardedError,
    SettingError,
    TooLargeError,
    TooLongError,
    UnknownModelError,
)

log = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(RayShardedError):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def __reduce__(self) -> tuple[Any, ...]:
        return ApiError, (self.status, str(self), self.code, self.param)

    @classmethod
    def of(cls, error: Exception) -> ApiError:
        match error:
            case ApiError():
                return error
            case UnknownModelError():
                return cls(404, str(error), "model_not_found", "model")
            case TooLongError():
                return cls(400, str(error), "context_length_exceeded")
            case TooLargeError():
                return cls(413, str(error))
            case SettingError():
                return cls(400, str(error), param=error.setting)
            case InputError():
                return cls(400, str(error))
            case RayShardedError():
                return cls(503, str(error))
        log.error("A request failed", exc_info=error)
        return cls(500, f"The server failed with {type(error).__name__}. Its log has more.")

    @property
    def body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


def queue_full(most: int) -> ApiError:
    return ApiError(429, f"The queue of {most} is full. Try again soon.", "queue_full")
