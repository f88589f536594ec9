"""Whether the output's disk can hold a run."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from pathlib import Path

from raysharded.config import TrainOptions
from raysharded.errors import InputError
from raysharded.terminal import format_bytes
from raysharded.training.output import Output
from raysharded.training.snapshots import MOMENTS


def check_disk(
    output: Output,
    options: TrainOptions,
    *,
    adapter: int,
    saves: int,
    kept: list[Path],
    starts_with_checkpoint: bool,
    has_reference: bool,
) -> None:
    """For `saves` more checkpoints of an adapter of so many bytes. Of the output's checkpoints,
    the run goes on from those in `kept`, and removes the others."""
    shared = has_reference and output.can_link()
    checkpoint = adapter * (1 + len(MOMENTS) + (has_reference and not shared))
    # That of step 0 has no moments, and its weights are the reference.
    first = starts_with_checkpoint * (0 if shared else adapter * (1 + has_reference))
    count = saves + sum(path.name != "checkpoint-0" for path in kept)
    limit = options.save_total_limit + options.keep_best
    # A checkpoint is removed only once its successor is whole.
    saving = count * checkpoint + first * (options.keep_best or count == 1)
    saving = min(saving, (limit + 1) * checkpoint)
    ending = min(count * checkpoint + first * options.keep_best, limit * checkpoint) + adapter
    most = max(saving, ending) + shared * adapter
    most = max(most, _bytes_in(kept) + (checkpoint if saves else adapter))
    disk = shutil.disk_usage(output.path)
    room = disk.free + _bytes_in(output.checkpoints)
    if most <= room or not disk.total:  # A mounted object store may report no size.
        return
    fewer = ", lower --save-total-limit" * (min(count, options.save_total_limit) > 1)
    fewer += ", do without --keep-best" * options.keep_best
    fewer += ", save only at the end with --save-steps 0" * (saves > 1 and not options.keep_best)
    raise InputError(
        f"The run needs {format_bytes(most)} in {output.path}, and that disk has room for "
        f"{format_bytes(room)}. It holds up to {min(count, limit + 1)} checkpoint(s) of "
        f"{format_bytes(checkpoint)} at once, and the adapter takes {format_bytes(adapter)}. "
        f"Choose another --output{fewer}, or train less with --lora-r or --target-modules."
    )


def _bytes_in(checkpoints: Iterable[Path]) -> int:
    """A file that they share counts once."""
    files = (file.stat() for folder in checkpoints for file in folder.iterdir())
    return sum({file.st_ino: file.st_size for file in files}.values())
