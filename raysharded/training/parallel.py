"""Tokenize a large dataset on all cores. Templates run in Python, so threads would not do."""

from __future__ import annotations

import os
import threading
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from raysharded.isolation import ForkServer
from raysharded.terminal import OnProgress
from raysharded.training.examples import Encoded, Encoder
from raysharded.training.rows import Row

# Starting the workers takes about as long as this many rows.
_LEAST_ROWS = 2**14
_PART_ROWS = 2**12
_MOST_WORKERS = 16
# The dataset is the user's own, so these only stop a template that never ends.
_WORKER_BYTES, _PART_SECONDS = 2**36, 3600


def encode_rows(
    encoder: Encoder, rows: list[Row], on_progress: OnProgress | None = None
) -> Encoded:
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    if len(rows) < _LEAST_ROWS or workers == 1:
        return encoder.encode(rows, on_progress)
    whole = encoder.encode([])
    with closing(_encode_parts(encoder, encoder.for_workers(rows), workers)) as parts:
        for part in parts:
            whole.extend(part)
            if on_progress:
                on_progress(whole.rows, len(rows))
    return encoder.from_workers(whole, rows)


def _encode_parts(encoder: Encoder, rows: list[Row], workers: int) -> Generator[Encoded]:
    server = ForkServer(_prepared, encoder, rows[0], task="Tokenizing", memory=_WORKER_BYTES)
    own = threading.local()

    def encode(start: int) -> Encoded:
        own.worker = getattr(own, "worker", None) or server.fork()
        part = rows[start : start + _PART_ROWS]
        return own.worker.call(type(encoder).encode, part, seconds=_PART_SECONDS)

    # The server closes first, which ends the calls that the threads wait for.
    with ThreadPoolExecutor(workers) as threads, closing(server):
        yield from threads.map(encode, range(0, len(rows), _PART_ROWS))


def _prepared(encoder: Encoder, row: Row) -> Encoder:
    """With its template compiled, which every worker would otherwise do."""
    encoder.encode([row])
    return encoder
