"""Follow running answers through their grammar, in a worker process for each request."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from raysharded.engine.matchers import EncodedMask, Mask, MaskDecoder, Matchers
from raysharded.errors import RayShardedError
from raysharded.isolation import Cancellation, Channel, ForkServer, Worker, shared_poller

BUDGET_SECONDS = 10.0
"""For all that one request compiles, and then for each of its masks."""
WORKER_MEMORY = 512 * 2**20
TOTAL_MEMORY = 2 * 2**30
_IDLE_WORKERS = 64
_IDLE_MEMORY = 256 * 2**20
_REUSED_MEMORY = 8 * 2**20
# An answer often ends with a mask under way, which is no reason to lose its worker.
_GRACE_SECONDS = 0.02
# The model is closed, or there is no descriptor or thread to be had.
_NO_WORKER = (RayShardedError, OSError, RuntimeError)

OnMasks = Callable[[list[Mask] | Exception], object]

_keys = itertools.count()


@dataclass(eq=False)
class Compiled:
    lark: str
    first_mask: Mask
    worker: Worker
    decoder: MaskDecoder = field(default_factory=MaskDecoder)
    released: list[int] = field(default_factory=list)
    """The keys of answers that the worker is to forget at its next call."""


class Workers:
    """Forks workers, and keeps the latest that nobody uses, each with its compiled grammar: the
    request that compiled it is about to run, and clients send the same schema again."""

    def __init__(self, tokenizer_json: str, vocabulary: int, end_tokens: list[int]) -> None:
        self._server = ForkServer(
            Matchers,
            tokenizer_json,
            vocabulary,
            end_tokens,
            task="Enforcing the JSON Schema",
            memory=WORKER_MEMORY,
            total_memory=TOTAL_MEMORY,
            urgent=True,
        )
        self._lock = threading.Lock()
        self._idle: deque[Compiled] = deque()
        self._spare = self._server.fork()

    def fresh(self) -> Worker:
        """Forked in advance, so that a request does not wait for that."""
        successor = self._server.fork()
        with self._lock:
            worker, self._spare = self._spare, successor
        return worker if worker.alive else self._server.fork()

    def take_idle(self, lark: str) -> Compiled | None:
        with self._lock:
            for compiled in reversed(self._idle):
                if compiled.lark == lark and compiled.worker.alive:
                    self._idle.remove(compiled)
                    return compiled
        return None

    def take_any(self) -> Worker:
        with self._lock:
            oldest = self._idle.popleft().worker if len(self._idle) >= _IDLE_WORKERS else None
        # One that has compiled before is several times faster at it than a new one.
        reusable = oldest and oldest.alive and oldest.memory <= _REUSED_MEMORY
        return oldest if oldest and reusable else self.fresh()

    def take(self, lark: str, cancellation: Cancellation, spent: float) -> Compiled:
        """A worker for the caller alone. This waits for it to compile."""
        if compiled := self.take_idle(lark):
            return compiled
        worker = self.take_any()
        try:
            with cancellation.covering(worker):
                mask = worker.call(Matchers.compile, lark, seconds=BUDGET_SECONDS, spent=spent)
            if isinstance(mask, Exception):
                raise mask
        except BaseException:
            worker.kill()
            raise
        return Compiled(lark, mask, worker)

    def keep(self, compiled: Compiled) -> None:
        with self._lock:
            idle = self._idle
            idle.append(compiled)
            while len(idle) > _IDLE_WORKERS or sum(c.worker.memory for c in idle) > _IDLE_MEMORY:
                idle.popleft().worker.kill()

    def close(self) -> None:
        self._server.close()


class Grammar:
    """What the answers of one request share: a worker, while any of them runs."""

    def __init__(self, workers: Workers, lark: str, first_mask: Mask) -> None:
        self._workers, self._lark, self.first_mask = workers, lark, first_mask
        self._session: tuple[Compiled, Channel] | None = None
        self._live: set[int] = set()

    def join(self, key: int) -> tuple[Compiled, Channel]:
        self._session = self._session or self._open()
        self._live.add(key)
        return self._session

    def advance(self, key: int, tokens: list[int], drafts: list[int], on_masks: OnMasks) -> None:
        try:
            compiled, channel = self.join(key)
        except _NO_WORKER as error:
            shared_poller().call_later(0, on_masks, error)
            return

        def on_reply(reply: list[EncodedMask] | Exception) -> None:
            decode = compiled.decoder.decode
            on_masks(reply if isinstance(reply, Exception) else list(map(decode, reply)))

        channel.call(Matchers.advance, key, tokens, drafts, compiled.released, on_reply=on_reply)
        compiled.released.clear()

    def release(self, key: int) -> None:
        if self._session and key in self._live:
            compiled, channel = self._session
            self._live.remove(key)
            compiled.released.append(key)
            if not self._live:
                self._session = None
                channel.close(_GRACE_SECONDS, partial(self._workers.keep, compiled))

    def _open(self) -> tuple[Compiled, Channel]:
        if compiled := self._workers.take_idle(self._lark):
            return compiled, Channel(compiled.worker, BUDGET_SECONDS)
        compiled = Compiled(self._lark, self.first_mask, self._workers.take_any())
        channel = Channel(compiled.worker, BUDGET_SECONDS)
        # If this fails, so do the calls that follow it.
        channel.call(Matchers.compile, self._lark, on_reply=lambda _: None)
        return compiled, channel


class GrammarMatcher:
    """One answer's place in a grammar. It holds a worker from `prepare` or `advance` to `release`.

    Those three are for the engine's thread, and none of them waits or raises.
    """

    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self.first_mask = grammar, grammar.first_mask
        self._key, self._consumed = next(_keys), 0

    def copy(self) -> GrammarMatcher:
        """For another answer of the same request, from the start."""
        return GrammarMatcher(self._grammar)

    def prepare(self) -> None:
        """Have a worker forked and the grammar compiled in it while the prompt is computed."""
        with suppress(*_NO_WORKER):  # `advance` will tell.
            self._grammar.join(self._key)

    def advance(
        self, tokens: list[int], start: int, token: int, drafts: Sequence[int], on_masks: OnMasks
    ) -> None:
        """Ask what may follow the answer `tokens[start:]` and then `token`. Another thread calls
        `on_masks` once, with that mask and one after each draft as far as the grammar allows them.
        It must not block, since that thread serves all requests.

        The next call must come after that and have `token` in its answer, or follow a `release`.
        """
        news = [*tokens[start + self._consumed :], token]
        self._consumed += len(news)
        self._grammar.advance(self._key, news, list(drafts), on_masks)

    def release(self) -> None:
        """Forget the place. With the request's last, any work under way for it ends."""
        self._grammar.release(self._key)
        self._key, self._consumed = next(_keys), 0
