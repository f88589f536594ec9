"""Load the model in a replica's engine process, and keep up with the other replicas."""

from __future__ import annotations

import asyncio
import gc
import os
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial

from ray.exceptions import RayError

from raysharded.checkpoint.locate import Locator
from raysharded.cluster import embedded, worker_pool
from raysharded.cluster.nodes import live_nodes
from raysharded.config import ServeOptions
from raysharded.launch import Launcher
from raysharded.runtime import Runtime
from raysharded.serving.backend.agreement import agree_on_weights
from raysharded.serving.backend.figures import LoadLog
from raysharded.serving.backend.server import EngineServer
from raysharded.serving.channel import Channel
from raysharded.serving.notes import Notes

_CATCH_UP_SECONDS = 2.5


def load(
    options: ServeOptions,
    application: str,
    share: int,
    channel: Channel,
    loop: asyncio.AbstractEventLoop,
) -> None:
    notes, local = Notes(application), embedded.is_embedded() and len(live_nodes()) == 1
    with ExitStack() as undo:
        # A shared cluster's devices are booked only for a model that has passed its checks.
        workers = _start_workers(options, share, notes) if local else None
        if workers:
            undo.callback(workers.close)
        launcher = Launcher(options, locate=Locator(notes.agree))
        launcher.replica, launcher.notes, launcher.started_workers = share, notes, workers
        launcher.agree_on_weights = partial(agree_on_weights, notes, options, share)
        launcher.on_planned = lambda plan: channel.notify(
            "planned", launcher.checkpoint.prompts(plan.limits.context)
        )
        if local and not launcher.checkpoint.weights_are_local:
            launcher.preflight(devices_are_local=True)  # Before any is downloaded.
        runtime = launcher.start(on_progress=partial(channel.notify, "progressed"))
        undo.callback(runtime.close)
        server = EngineServer(runtime, options, notes, channel, loop)
        undo.pop_all()
    gc.freeze()  # A full collection would walk all imported modules, and stop every stream.
    threading.Thread(target=_keep_up, args=(runtime, server), daemon=True).start()


def _start_workers(
    options: ServeOptions, share: int, notes: Notes
) -> worker_pool.RayWorkerPool | None:
    """They import PyTorch while this process opens the checkpoint."""
    stages = options.stage_count(worker_pool.count_gpus())
    if stages > (os.cpu_count() or 1):  # The number has not been checked yet.
        return None
    workers = worker_pool.RayWorkerPool(options, stages, share, notes)
    workers.start()
    return workers


def _keep_up(runtime: Runtime, server: EngineServer) -> None:
    load_log = LoadLog(runtime)
    while not server.draining:
        load_log.tick()
        with suppress(RayError):
            if server.registry.behind:
                server.registry.catch_up(runtime)
        time.sleep(_CATCH_UP_SECONDS)
