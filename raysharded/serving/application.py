"""The command's view of its replicas: their loading, their logs and their draining."""

from __future__ import annotations

import logging
import time
from contextlib import suppress
from typing import Any, NoReturn

from ray import serve
from ray.serve.handle import DeploymentHandle

from raysharded.cluster import signals
from raysharded.config import ServeOptions
from raysharded.errors import RayShardedError
from raysharded.serving.deployment import APP, DRAINING_NOTE, FAILURE_NOTE, SERVED_NOTE, Startup
from raysharded.serving.notes import Notes
from raysharded.serving.peers import UNANSWERED, given
from raysharded.terminal import progress_bar

log = logging.getLogger(__name__)

_WATCH_SECONDS = 1.0
_ANSWER_SECONDS = 60
_LAST_LINES_SECONDS = 2


class Application:
    def __init__(self, handle: DeploymentHandle, identity: str, options: ServeOptions) -> None:
        self._handle, self._notes, self._options = handle, Notes(identity), options
        self._replicas: set[str] = set()
        self._ready: set[str] = set()

    def wait_until_loaded(self) -> None:
        self._follow_loading(self._options.replicas)
        self._notes.write(SERVED_NOTE, b"1")

    def drain(self, seconds: float) -> int:
        self._notes.write(DRAINING_NOTE, b"1")  # For a replica that is still starting.
        return sum(self._ask_all("drain", seconds, seconds=self._options.drain_timeout + 10))

    def show_last_lines(self) -> None:
        self._ask(_LAST_LINES_SECONDS)

    def watch(self) -> NoReturn:
        """Pass the replicas' logs on. Serve replaces one that dies or cannot load."""
        reported: set[str] = set()
        while True:
            time.sleep(_WATCH_SECONDS)
            signals.check()
            startups = self._ask()
            if not startups and APP not in serve.status().applications:
                raise RayShardedError("The application was deleted from the cluster.")
            self._report_comings_and_goings(startups)
            failures = {f"{s.failure} The server loads it again." for s in startups if s.failure}
            if error := self._notes.read(FAILURE_NOTE):
                failures.add(f"A new replica cannot load the model. {error.decode()}")
            for failure in failures - reported:
                log.error("%s", failure)
            reported = failures

    def _report_comings_and_goings(self, startups: list[Startup]) -> None:
        present = {startup.replica for startup in startups}
        for name in sorted(self._replicas - present):
            log.warning("Replica %s is gone: it died, fell silent or was no longer needed.", name)
        for name in sorted(present - self._replicas):
            log.info("Replica %s has started.", name)
        ready = {startup.replica for startup in startups if startup.ready}
        for name in sorted(ready - self._ready):
            log.info("Replica %s is ready.", name)
        self._replicas, self._ready = present, ready

    def _follow_loading(self, replicas: int) -> None:
        with progress_bar("Loading") as report:
            answered = False
            while True:
                startups = self._ask()
                signals.check()
                if answered and len(startups) < replicas:
                    raise RayShardedError("The server's process died while it loaded the model.")
                answered = True  # At first the handle may not know of every replica.
                if sum(startup.ready for startup in startups) >= replicas:
                    self._replicas = self._ready = {startup.replica for startup in startups}
                    return
                for startup in startups:
                    if startup.error:
                        raise startup.error
                if total := sum(startup.total for startup in startups):
                    report(sum(startup.done for startup in startups), total)
                time.sleep(0.2)

    def _ask(self, seconds: float = _ANSWER_SECONDS) -> list[Startup]:
        """Also shows what the replicas have logged. One that Serve is replacing is missing."""
        startups = self._ask_all("startup", seconds=seconds)
        for startup in startups:
            who = f"[{startup.replica}] " if self._options.copies > 1 else ""
            for level, message in startup.messages:
                log.log(level, "%s%s", who, message)
        return startups

    def _ask_all(self, method: str, *arguments: Any, seconds: float) -> list[Any]:
        """The answers of the replicas that gave one."""
        with suppress(*UNANSWERED):
            asked = self._handle.broadcast(method, *arguments)
            return given(asked.results(timeout_s=seconds, return_exceptions=True))
        return []
