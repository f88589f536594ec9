"""The form of the weights that all of an application's replicas take under `--quantize auto`."""

from __future__ import annotations

import time
from typing import Any

from raysharded.checkpoint.storage import AUTO_METHODS
from raysharded.config import Method, ServeOptions
from raysharded.serving.notes import Notes

_CHOICE, _PROPOSAL = "quantize", "quantize/{}"
_POLL_SECONDS = 0.1


def agree_on_weights(notes: Notes, options: ServeOptions, replica: int, own: Method) -> Method:
    """The lowest precision that any of the first replicas needs. Later replicas adopt it."""
    notes.write(_PROPOSAL.format(replica), own.encode())
    deadline = time.monotonic() + options.placement_timeout
    while not (chosen := notes.read(_CHOICE)):
        written = (notes.read(_PROPOSAL.format(each)) for each in range(options.copies))
        proposals: list[Any] = [note.decode() for note in written if note]
        if len(proposals) >= options.replicas or time.monotonic() > deadline:
            notes.write_once(_CHOICE, max(proposals, key=AUTO_METHODS.index).encode())
        else:
            time.sleep(_POLL_SECONDS)
    return next(method for method in AUTO_METHODS if method == chosen.decode())
