"""The server's log lines about requests and load."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection
from functools import partial

from raysharded.runtime import Runtime
from raysharded.serving.api_errors import ApiError

log = logging.getLogger(__name__)

LOAD_SECONDS = 10.0
_MOST_CHARACTERS = 400


def quote(keys: Collection[str], text: str) -> str:
    """A client's text must not end the line, steer a terminal or show a key."""
    for key in sorted(keys, key=len, reverse=True):  # One key may be a part of another.
        text = text.replace(key, "***")
    return repr(text[:_MOST_CHARACTERS])


def log_request(
    request: str, client: str, status: int | str, failure: ApiError | None, keys: Collection[str]
) -> None:
    """One line. `request` is the method and the path, or the RPC."""
    quoted = partial(quote, keys)
    if failure is None:
        level = logging.INFO if status in (499, "CANCELLED") else logging.DEBUG
    elif request == "GET /health" and failure.status == 503:
        level = logging.DEBUG  # That is the answer to the question, and the cause is logged once.
    else:
        level = logging.WARNING if failure.status < 500 else logging.ERROR
    if log.isEnabledFor(level):
        why = f" {quoted(str(failure))}" if failure else ""
        log.log(level, "%s from %s: %s%s", quoted(request), quoted(client), status, why)


class LoadLog:
    """A line every few seconds, unless the engine has been idle since the last."""

    def __init__(self, runtime: Runtime) -> None:
        self._engine = runtime.engine
        self._time, self._counts = time.monotonic(), self._count()

    def tick(self) -> None:
        if (seconds := time.monotonic() - self._time) < LOAD_SECONDS:
            return
        engine, scheduler, counts = self._engine, self._engine.scheduler, self._count()
        prompt, cached, generated = (a - b for a, b in zip(counts, self._counts, strict=True))
        self._time, self._counts = self._time + seconds, counts
        if prompt or generated or scheduler.running or engine.waiting:
            log.info(
                "Load: %d running, %d waiting, %.1f prompt tokens/s (%.0f%% cached), "
                "%.1f generated tokens/s, KV pool %.0f%% used.",
                len(scheduler.running),
                engine.waiting,
                prompt / seconds,
                100 * cached / max(prompt, 1),
                generated / seconds,
                100 * scheduler.cache.used / scheduler.cache.size,
            )

    def _count(self) -> tuple[int, int, int]:
        scheduler = self._engine.scheduler
        return scheduler.prompt_tokens, scheduler.cached_tokens, self._engine.generated_tokens
