"""How the command ends at SIGTERM or SIGHUP, whatever it is doing then.

A signal raises `SystemExit`, so that the program cleans up as it unwinds. Native code and
finalizers may swallow that or turn it into another error, so the signal is remembered too.
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_ENDINGS = (signal.SIGTERM, signal.SIGHUP)
_codes: dict[int, int] = {}
_received: list[int] = []


def install(sigterm_code: int) -> None:
    _codes.update({number: 128 + number for number in _ENDINGS} | {signal.SIGTERM: sigterm_code})
    _received.clear()
    for number in _ENDINGS:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _unwind)


def received() -> int | None:
    """The first signal, if one has come."""
    return _received[0] if _received else None


def check() -> None:
    """Raise the exit of a signal that has come, in case it was swallowed."""
    if number := received():
        sys.exit(_codes[number])


@contextmanager
def exiting_at_once() -> Iterator[None]:
    """For imports: they leave nothing to clean up, and an exception in one can abort Python."""
    ours = [number for number in _ENDINGS if signal.getsignal(number) is _unwind]
    with _handled(ours, lambda number, _: os._exit(_codes[number])):
        yield


@contextmanager
def ignored() -> Iterator[None]:
    """For a short cleanup that must not be cut off."""
    with _handled((*_ENDINGS, signal.SIGINT), lambda *_: None):
        yield


@contextmanager
def _handled(numbers: Iterable[int], handler: Callable[[int, Any], object]) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)


def _unwind(number: int, _: Any) -> None:
    _received.append(number)
    check()
