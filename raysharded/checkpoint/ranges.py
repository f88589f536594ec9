"""Parts of a file that stays on the hub, by HTTP range requests.

The hub client's own file system would take the whole file from a server that ignores ranges.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from raysharded.checkpoint.locate import Source
from raysharded.errors import summary

T = TypeVar("T")
R = TypeVar("R")

_CONNECTIONS = 16
_ATTEMPTS = 3
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


class Part(NamedTuple):
    content: bytes
    file_size: int


def read_part(source: Source, file: str, span: range) -> Part | None:
    """None if the server gives only whole files. A span may run past the file's end."""
    from huggingface_hub import hf_hub_url

    try:
        return _remote_file(hf_hub_url(source.name, file, revision=source.revision)).read(span)
    except Exception as error:  # The hub client raises its HTTP library's errors too.
        raise source.download_error(file, summary(error)) from None


def read_spans(
    source: Source, spans: Iterable[tuple[str, range]]
) -> dict[tuple[str, range], bytes]:
    """By file and span, less what the server would not give. Neighbours share a request."""
    runs: list[tuple[str, list[range]]] = []
    for file, span in sorted(set(spans), key=lambda each: (each[0], each[1].start)):
        if runs and runs[-1][0] == file and runs[-1][1][-1].stop == span.start:
            runs[-1][1].append(span)
        elif span:
            runs.append((file, [span]))
    distinct: dict[bytes, bytes] = {}  # Thousands of linears may have the same `g_idx`.

    def read(run: tuple[str, list[range]]) -> dict[tuple[str, range], bytes]:
        file, neighbours = run
        first = neighbours[0].start
        if not (part := read_part(source, file, range(first, neighbours[-1].stop))):
            return {}
        pieces = {span: part.content[span.start - first : span.stop - first] for span in neighbours}
        return {(file, span): distinct.setdefault(piece, piece) for span, piece in pieces.items()}

    return {key: piece for pieces in in_parallel(read, runs) for key, piece in pieces.items()}


def in_parallel(request: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        return list(pool.map(request, items))


class _RemoteFile:
    """Remembers where the hub redirects to, which saves a round trip and the hub's rate limit."""

    def __init__(self, url: str) -> None:
        self._url = self._location = url

    def read(self, span: range) -> Part | None:
        if (location := self._location) != self._url:
            try:
                return self._get(location, span)
            except Exception:  # Signed addresses expire.
                self._location = self._url
        return self._get(self._url, span)

    def _get(self, url: str, span: range, attempts: int = _ATTEMPTS) -> Part | None:
        from huggingface_hub import constants
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

        headers = build_hf_headers()
        headers |= {"range": f"bytes={span.start}-{span.stop - 1}", "accept-encoding": "identity"}
        if urlsplit(url)[:2] != urlsplit(self._url)[:2]:
            headers.pop("authorization", None)
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with http_stream_backoff("GET", url, headers=headers, timeout=timeout) as response:
            if response.status_code != 416:  # The answer for an empty file.
                hf_raise_for_status(response)
            stated = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))
            if response.status_code != 206 or not stated:
                return None
            first, last, size = map(int, stated.groups())
            if (first, last + 1) != (span.start, min(span.stop, size)):
                return None
            self._location = str(response.url)
            try:
                return Part(response.read(), size)
            except Exception:  # The hub client retries only until the answer begins.
                if attempts == 1:
                    raise
        return self._get(url, span, attempts - 1)


_remote_file = lru_cache(maxsize=1024)(_RemoteFile)
