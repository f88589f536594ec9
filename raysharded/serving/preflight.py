"""Check a model's settings while Ray starts.

That takes PyTorch and transformers. In a process of its own, it holds up nothing else, and the
command does not keep them in memory.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from raysharded.config import GIB, LoadOptions
from raysharded.errors import InputError, RayShardedError, summary
from raysharded.isolation import ForkServer

_REPLY_SECONDS = 60


@contextmanager
def checking(options: LoadOptions) -> Iterator[Callable[[], None]]:
    """Yields a function that waits for the check, and raises what it has refused."""
    server = ForkServer(_check, options, task="Checking the settings", memory=GIB, urgent=True)

    def wait() -> None:
        with closing(server):
            server.fork().call(bool, seconds=_REPLY_SECONDS)  # Any call raises the set-up's error.

    with closing(server):
        yield wait


def plain(error: Exception) -> RayShardedError:
    """For another process, where unpickling another class could import PyTorch."""
    if not isinstance(error, RayShardedError):
        return RayShardedError(f"Loading failed: {summary(error)}")
    return (InputError if isinstance(error, InputError) else RayShardedError)(str(error))


def _check(options: LoadOptions) -> None:
    logging.disable()  # The engine logs the same.
    try:
        from raysharded.launch import Launcher

        Launcher(options).check_fit()
    except Exception as error:
        raise plain(error) from None
