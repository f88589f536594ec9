"""A job's record as OpenAI's events: its creation, each step, and its end."""

from __future__ import annotations

import re
from typing import Any

from raysharded.serving.api_errors import ApiError
from raysharded.serving.backend.job_records import Record

_Event = dict[str, Any]


def list_events(identity: str, record: Record, after: str | None, limit: int) -> dict[str, Any]:
    """A page of them, newest first. An event's id holds its place, which never changes."""
    prefix, ended = f"ftevent-{identity.removeprefix('ftjob-')}-", record.ending is not None
    opening, steps = _opening(record), len(record.log)
    stop = len(opening) + steps + ended
    if after is not None:
        named = re.fullmatch(re.escape(prefix) + "([0-9]{1,12})", after)
        if not named or int(named[1]) >= stop:
            raise ApiError(400, f"The job has no event {after!r:.80}.", param="after")
        stop = int(named[1])

    def event(place: int) -> _Event:
        step = place - len(opening)
        own = opening[place] if step < 0 else _step(record, step) if step < steps else _end(record)
        return {"id": f"{prefix}{place}", "object": "fine_tuning.job.event"} | own

    page = [event(place) for place in reversed(range(max(stop - limit, 0), stop))]
    return {"object": "list", "data": page, "has_more": stop > limit}


def _opening(record: Record) -> list[_Event]:
    labels, at = record.labels.model_dump(), record.labels.created_at
    events = [_message(at, "info", f"Created the job, to train {labels['name']}.")]
    if any(lost := (labels.get("cut", 0), labels.get("skipped", 0))):
        events.append(_message(at, "warn", "{} row(s) were cut, and {} skipped.".format(*lost)))
    return events


def _step(record: Record, index: int) -> _Event:
    entry, steps = record.log[index], record.log[index].get("steps")
    data = entry | {"total_steps": steps, "train_loss": entry["loss"]}
    text = f"Step {index + 1}/{steps}: training loss={entry['loss']:.4f}"
    if "val_loss" in entry:
        data["valid_loss"] = entry["val_loss"]
        text += f", validation loss={entry['val_loss']:.4f}"
    return _message(record.time_of(index), "info", text) | {"type": "metrics", "data": data}


def _end(record: Record) -> _Event:
    ending = record.ending
    assert ending
    if ending.error:
        return _message(ending.finished_at, "error", f"The job failed: {ending.error['message']}")
    text = "The job has succeeded." if ending.status == "succeeded" else "The job was cancelled."
    return _message(ending.finished_at, "info", text)


def _message(at: int, level: str, text: str) -> _Event:
    return {"created_at": at, "level": level, "message": text, "type": "message", "data": {}}
