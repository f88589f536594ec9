"""What a request answers with."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from raysharded.protocol import Logprob

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Output:
    """A whole answer or, in a stream, what is new since the last piece."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    logprobs: list[Logprob] | None = None

    @classmethod
    def join(cls, pieces: Iterable[Output]) -> Output:
        pieces = list(pieces)
        logprobs = [entry for piece in pieces for entry in piece.logprobs or ()]
        return cls(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.token_ids],
            pieces[-1].finish_reason,
            logprobs or None,
        )


def gather(pieces: Sequence[tuple[int, Output]]) -> list[tuple[int, Output]]:
    """One output per request, in the requests' order."""
    if len(pieces) == 1:
        return list(pieces)
    by_request: dict[int, list[Output]] = {}
    for index, piece in pieces:
        by_request.setdefault(index, []).append(piece)
    return [(index, own[0].join(own)) for index, own in sorted(by_request.items())]
