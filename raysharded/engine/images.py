"""What a step tells the stages of its sequences' images."""

from __future__ import annotations

import numpy as np

from raysharded.engine.request import Request
from raysharded.engine.scheduler import ScheduledRequest
from raysharded.engine.steps import Spans
from raysharded.errors import InputError
from raysharded.planning.plan import Plan
from raysharded.protocol import ImageChunk, SchedulerOutput
from raysharded.tokenization.images import PromptImage


def check_images(images: tuple[PromptImage, ...], plan: Plan) -> None:
    """The plan may have changed since the prompt was read."""
    if plan.vision is None:
        raise InputError("The vision tower is not loaded, so the model takes no images now.")
    longest, limits = max(image.length for image in images), plan.limits
    if longest > plan.vision.max_tokens:
        raise InputError(f"An image has {longest} tokens, and may have {plan.vision.max_tokens}.")
    if limits.whole_images and longest > limits.step_tokens:
        raise InputError(
            f"An image has {longest} tokens, which this model must compute in one step, and "
            f"--step-tokens is {limits.step_tokens}. Raise it to {plan.vision.max_tokens}."
        )


def add_images(step: SchedulerOutput, spans: Spans, plan: Plan) -> None:
    assert plan.vision is not None
    tower, row, whole = plan.vision.tower, 0, []
    for span in spans:
        for image in span.sequence.images_in(span.start, span.stop):
            start, stop = max(image.start, span.start), min(image.stop, span.stop)
            first, size = row + start - span.start, (image.height, image.width)
            step.images.append(
                ImageChunk(
                    first, start - image.start, stop - start, *size, image.digest, image.pixels
                )
            )
            whole.append((slice(first, first + stop - start), image.stop - 1))
        row += span.stop - span.start
    if tower.bidirectional and whole:
        step.last_visible = np.concatenate([_indices(span) for span in spans])
        for rows, last in whole:
            step.last_visible[rows] = last
    if tower.grid_side:
        _add_mrope(step, spans, tower.grid_side, plan.footprint.spec.model.rope_lookback)


def _add_mrope(step: SchedulerOutput, spans: Spans, side: int, lookback: int) -> None:
    shifts = [span.sequence.position_shifts(side) for span in spans]
    if any(span.sequence.images_in(span.start - lookback, span.stop) for span in spans):
        step.grid_positions = np.block(
            [
                [_grid(_indices(s) - back, s.sequence, own, side) for back in (0, lookback)]
                for s, own in zip(spans, shifts, strict=True)
            ]
        )
    else:
        pairs = zip(spans, shifts, strict=True)
        before = (own[s.sequence.images_before(s.start)] for s, own in pairs)
        step.position_shifts = np.fromiter(before, np.int32)


def _grid(indices: np.ndarray, sequence: Request, shifts: list[int], side: int) -> np.ndarray:
    """The time, row and column of some consecutive tokens. Text has all three alike."""
    before = np.searchsorted([image.stop for image in sequence.images], indices, "right")
    positions = np.repeat((indices + np.array(shifts, np.int32)[before])[:, None], 3, axis=1)
    for image in sequence.images_in(indices[0], indices[-1] + 1):
        inside = (image.start <= indices) & (indices < image.stop)
        offsets = indices[inside] - image.start
        row, column = np.divmod(offsets, image.width // side)
        positions[inside] += np.stack((-offsets, row - offsets, column - offsets), axis=1)
    return positions


def _indices(span: ScheduledRequest[Request]) -> np.ndarray:
    return np.arange(span.start, span.stop, dtype=np.int32)
