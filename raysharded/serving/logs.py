"""The server's log lines about requests."""

from __future__ import annotations

import logging
from collections.abc import Collection
from functools import partial

from raysharded.serving.api_errors import ApiError

log = logging.getLogger(__name__)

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
