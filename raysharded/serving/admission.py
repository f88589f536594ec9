"""The memory that requests' bodies may take together, and the time that each has to arrive."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterable, Iterator
from contextlib import contextmanager

from raysharded.serving.api_errors import ApiError

MAX_BODY_BYTES = 16 * 2**20
_SMALL_BODY_BYTES = 2**20
BUDGET_BYTES = 256 * 2**20
UPLOAD_SECONDS = 15.0
"""The longest that an upload may stall."""

_KEPT_FOR_SMALL_BODIES = 64 * 2**20
_LEAST_CHARGE = 2**16
_SLOWEST_BYTES_PER_SECOND = 2**16
_STALLED_SECONDS = 1.0


class BodyBudget:
    """Used from one event loop."""

    def __init__(self) -> None:
        self._uploads: set[Upload] = set()
        self.used = 0

    @contextmanager
    def admit(self, size: int, most: int = MAX_BODY_BYTES) -> Iterator[Upload]:
        """Count a body in the budget from before it is read until it has been parsed."""
        upload = Upload(self, most)
        self._uploads.add(upload)
        try:
            self.charge(upload, max(size, _LEAST_CHARGE))
            yield upload
        finally:
            self._release(upload)

    def charge(self, upload: Upload, size: int) -> None:
        if size > upload.most:
            raise ApiError(413, f"The body is larger than {upload.most} bytes.")
        if (more := size - upload.charged) <= 0 or upload not in self._uploads:
            return
        room = BUDGET_BYTES - _KEPT_FOR_SMALL_BODIES * (size > _SMALL_BODY_BYTES)
        # Stalled uploads are dropped, or they could block all others until their deadlines.
        while self.used + more > room:
            others = (each for each in self._uploads if each is not upload)
            slowest = min(others, key=lambda each: each.on_time_until, default=None)
            if slowest is None or slowest.on_time_until > time.monotonic() - _STALLED_SECONDS:
                raise ApiError(
                    429, "Too many requests are being read. Try again soon.", "queue_full"
                )
            slowest.expire()
            self._release(slowest)
        self.used, upload.charged = self.used + more, size

    def _release(self, upload: Upload) -> None:
        if upload in self._uploads:
            self._uploads.remove(upload)
            self.used -= upload.charged


class Upload:
    def __init__(self, budget: BodyBudget, most: int) -> None:
        self._budget, self.most, self.charged = budget, most, 0
        self._deadline = asyncio.timeout(None)
        self.on_time_until = float("inf")
        """During the read: the time up to which the upload has kept the minimum rate."""

    async def read(self, parts: AsyncIterable[bytes]) -> bytes:
        received, size = list[bytes](), 0
        try:
            async with self._deadline:
                self._note_progress(time.monotonic())
                async for part in parts:
                    received.append(part)
                    self._budget.charge(self, size := size + len(part))
                    self._note_progress(self.on_time_until + len(part) / _SLOWEST_BYTES_PER_SECOND)
        except TimeoutError:
            raise ApiError(408, "The body did not arrive in time.") from None
        finally:
            self.on_time_until = float("inf")
        return b"".join(received)

    def expire(self) -> None:
        if not self._deadline.expired():
            self._deadline.reschedule(0)

    def _note_progress(self, earned: float) -> None:
        self.on_time_until = min(earned, time.monotonic())
        left = self.on_time_until + UPLOAD_SECONDS - time.monotonic()
        if self._deadline.when() != 0 and not self._deadline.expired():
            self._deadline.reschedule(asyncio.get_running_loop().time() + left)
