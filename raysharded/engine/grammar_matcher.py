"""Follow running answers through their grammar, in a worker process for each request."""

from __future__ import annotations

import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from raysharded.engine.matchers import Mask, Matchers
from raysharded.isolation import Cancellation, ForkServer, Worker

BUDGET_SECONDS = 10.0
"""For all that one request compiles, and then for each of its masks."""
WORKER_MEMORY = 512 * 2**20
TOTAL_MEMORY = 2 * 2**30
_IDLE_WORKERS = 32
_IDLE_MEMORY = 256 * 2**20
_REUSED_MEMORY = 8 * 2**20

OnMasks = Callable[[list[Mask] | Exception], object]

_keys = itertools.count()


class Compiled(NamedTuple):
    lark: str
    first_mask: Mask
    worker: Worker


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

    def take(self, lark: str, cancellation: Cancellation, spent: float = 0.0) -> Compiled:
        """A worker for the caller alone."""
        with self._lock:
            for compiled in reversed(self._idle):
                if compiled.lark == lark and compiled.worker.alive:
                    self._idle.remove(compiled)
                    return compiled
            oldest = self._idle.popleft().worker if len(self._idle) >= _IDLE_WORKERS else None
        # One that has compiled before is several times faster at it than a new one.
        reusable = oldest and oldest.alive and oldest.memory <= _REUSED_MEMORY
        worker = oldest if oldest and reusable else self.fresh()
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


class _Move(NamedTuple):
    key: int
    tokens: list[int]
    drafts: list[int]
    on_masks: OnMasks


class _Session:
    """A thread that holds a worker while any answer of one request runs."""

    def __init__(self, workers: Workers, lark: str) -> None:
        self._workers, self._lark = workers, lark
        self.live: set[int] = set()
        self.moves: queue.SimpleQueue[_Move | None] = queue.SimpleQueue()
        self._cancellation = Cancellation()
        self._compiled: Compiled | None = None
        self._failure: Exception | None = None
        threading.Thread(target=self._run, name="raysharded-grammar", daemon=True).start()

    def end(self) -> None:
        self._cancellation.cancel()
        self.moves.put(None)

    def _run(self) -> None:
        while True:
            backlog = [self.moves.get(), *(self.moves.get() for _ in range(self.moves.qsize()))]
            if backlog[-1] is None:
                break
            moves = [move for move in backlog if move]
            for move, mask in zip(moves, self._masks(moves), strict=True):
                move.on_masks(mask)
        if self._compiled and self._failure:
            self._compiled.worker.kill()
        elif self._compiled:
            self._workers.keep(self._compiled)

    def _masks(self, moves: list[_Move]) -> list[list[Mask] | Exception]:
        if not self._failure:
            try:
                if not self._compiled:
                    self._compiled = self._workers.take(self._lark, self._cancellation)
                worker, news = self._compiled.worker, [move[:3] for move in moves]
                with self._cancellation.covering(worker):
                    live = self.live.copy()
                    return list(worker.call(Matchers.advance, news, live, seconds=BUDGET_SECONDS))
            except Exception as error:
                self._failure = error
        return [self._failure] * len(moves)


class Grammar:
    """What the answers of one request share."""

    def __init__(self, workers: Workers, lark: str, first_mask: Mask) -> None:
        self._workers, self._lark, self.first_mask = workers, lark, first_mask
        self._session: _Session | None = None

    def advance(self, key: int, tokens: list[int], drafts: list[int], on_masks: OnMasks) -> None:
        self._session = self._session or _Session(self._workers, self._lark)
        self._session.live.add(key)
        self._session.moves.put(_Move(key, tokens, drafts, on_masks))

    def release(self, key: int) -> None:
        if session := self._session:
            session.live.discard(key)
            if not session.live:
                session.end()
                self._session = None


class GrammarMatcher:
    """One answer's place in a grammar. It needs a worker only from its first token on.

    `advance` and `release` are for the engine's thread, and neither waits.
    """

    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self.first_mask = grammar, grammar.first_mask
        self._key: int | None = None
        self._consumed = 0

    def copy(self) -> GrammarMatcher:
        """For another answer of the same request, from the start."""
        return GrammarMatcher(self._grammar)

    def advance(
        self, tokens: list[int], start: int, token: int, drafts: Sequence[int], on_masks: OnMasks
    ) -> None:
        """Ask what may follow the answer `tokens[start:]` and then `token`. Another thread calls
        `on_masks` with that mask, and one after each draft as far as the grammar allows them.

        The next call must come after that and have `token` in its answer, or follow a `release`.
        """
        if self._key is None:
            self._key, self._consumed = next(_keys), 0
        news = [*tokens[start + self._consumed :], token]
        self._consumed += len(news)
        self._grammar.advance(self._key, news, list(drafts), on_masks)

    def release(self) -> None:
        """Forget the place. With the request's last, any work under way for it ends."""
        if self._key is not None:
            self._grammar.release(self._key)
            self._key = None
