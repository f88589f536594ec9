"""Parts of the files that stay on the hub, through the hub client's file system."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING, TypeVar

from raysharded.checkpoint.locate import Source
from raysharded.errors import summary

if TYPE_CHECKING:
    from huggingface_hub import HfFileSystem

T = TypeVar("T")
R = TypeVar("R")

_CONNECTIONS = 16
# The hub limits the rate of requests, and a mixture's experts may have 20,000 small tensors.
_MOST_REQUESTS = 2000


def sizes_on_hub(source: Source, files: list[str]) -> dict[str, int]:
    """Empty if the server gives only whole files, which `cat_file` would hold in memory."""
    from huggingface_hub.utils import build_hf_headers, http_stream_backoff

    sizes = {}
    try:
        for file in files:
            sizes[file] = _hub(source).size(_path(source, file))
        url, headers = _hub(source).url(_path(source, file)), {"range": "bytes=0-0"}
        with http_stream_backoff("GET", url, headers=build_hf_headers() | headers) as answer:
            return {} if answer.status_code == 200 else sizes
    except Exception as error:  # The hub client raises its HTTP library's errors too.
        why = "there is no such file" if isinstance(error, FileNotFoundError) else summary(error)
        raise source.download_error(file, why) from None


def read_span(source: Source, file: str, span: range) -> bytes | None:
    """None if the server answers with other bytes than those."""
    try:
        content = _hub(source).cat_file(
            _path(source, file), span.start, span.stop, cache_type="none"
        )
    except Exception as error:
        raise source.download_error(file, summary(error)) from None
    return content if len(content) == len(span) else None


def read_spans(
    source: Source, spans: Iterable[tuple[str, range]]
) -> dict[tuple[str, range], bytes]:
    """By file and span, less what the server would not give.

    Neighbours share a request. Where the spans are very many, so do those that lie near.
    """
    wanted = sorted({each for each in spans if each[1]}, key=lambda each: (each[0], each[1].start))
    ends = {file: span.stop for file, span in wanted}
    reach = sum(ends.values()) // _MOST_REQUESTS if len(wanted) > _MOST_REQUESTS else 0
    runs: list[tuple[str, list[range]]] = []
    for file, span in wanted:
        last = runs[-1][1] if runs and runs[-1][0] == file else None
        if last and span.start <= max(last[-1].stop, last[0].start + reach):
            last.append(span)
        else:
            runs.append((file, [span]))
    distinct: dict[bytes, bytes] = {}  # Thousands of linears may have the same `g_idx`.

    def read(run: tuple[str, list[range]]) -> dict[tuple[str, range], bytes]:
        file, neighbours = run
        first = neighbours[0].start
        if not (content := read_span(source, file, range(first, neighbours[-1].stop))):
            return {}
        pieces = {span: content[span.start - first : span.stop - first] for span in neighbours}
        return {(file, span): distinct.setdefault(piece, piece) for span, piece in pieces.items()}

    return {key: piece for pieces in in_parallel(read, runs) for key, piece in pieces.items()}


def in_parallel(request: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        return list(pool.map(request, items))


@lru_cache(maxsize=16)
def _hub(source: Source) -> HfFileSystem:
    """One for all threads, so that the repository is listed once."""
    from huggingface_hub import HfFileSystem

    return HfFileSystem(skip_instance_cache=True)


def _path(source: Source, file: str) -> str:
    return f"{source.name}@{source.revision}/{file}"
