"""The process that holds a replica's engine, so that HTTP and the engine share no GIL."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import ray

from raysharded.config import ServeOptions
from raysharded.errors import RayShardedError
from raysharded.serving import local_sockets
from raysharded.serving.channel import Channel
from raysharded.serving.preflight import plain

_NAMESPACE = "raysharded"


class EngineActor:
    """It loads the model at once, whether or not its front has started, and ends with that."""

    def __init__(self, options: ServeOptions, application: str, share: int) -> None:
        gc.set_threshold(50_000)  # The default spends an eighth of the imports on collecting.
        self._channel = Channel("The replica is gone.", on_close=lambda: os._exit(0))
        self._outcome: Future[RayShardedError | None] = Future()
        self._arguments = (options, application, share)
        self._loader: threading.Thread | None = None
        logger = logging.getLogger("raysharded")
        logger.setLevel(options.log_level.upper())
        logger.addHandler(_ToFront(self._channel))

    async def load(self) -> RayShardedError | None:
        """Start loading unless that has begun, and tell why it failed, if it did."""
        if not self._loader:
            loop = asyncio.get_running_loop()
            self._loader = threading.Thread(target=self._run, args=(loop,), daemon=True)
            self._loader.start()
        return await asyncio.wrap_future(self._outcome)

    async def listen(self) -> bytes:
        """The address for its one front."""
        listener, loop = local_sockets.listen(), asyncio.get_running_loop()

        def accept() -> None:
            with listener:
                loop.call_soon_threadsafe(self._channel.open, local_sockets.accept(listener))

        address = listener.getsockname()
        threading.Thread(target=accept, daemon=True).start()
        return address

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            # Imported here, since the front and the command import this module too.
            from raysharded.serving.backend.loading import load

            load(*self._arguments, self._channel, loop)
        except Exception as error:
            self._channel.notify("not_loaded", failure := plain(error))
            self._outcome.set_result(failure)
        else:
            self._outcome.set_result(None)


def start_engine(options: ServeOptions, application: str, share: int, named: bool) -> Any:
    """On this node. If it is `named`, the one that this share already has is returned instead."""
    settings: dict[str, Any] = {
        "num_cpus": 0,
        "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        "scheduling_strategy": "DEFAULT",  # Not in a placement group of the replica's.
    }
    if named:
        settings |= {"name": f"{application}/{share}", "namespace": _NAMESPACE}
    actor: Any = ray.remote(EngineActor)
    return actor.options(get_if_exists=named, **settings).remote(options, application, share)


def kill_engine(application: str, share: int) -> None:
    """The named one of this share, if there is one. Returns once its name is free."""
    with suppress(ValueError):
        while True:
            ray.kill(ray.get_actor(f"{application}/{share}", _NAMESPACE))
            time.sleep(0.1)


class _ToFront(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.notify("log", record.levelno, self.format(record))
