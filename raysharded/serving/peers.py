"""How a replica reaches the others of its application, those that start later too."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

from ray import serve
from ray.exceptions import RayError, RaySystemError
from ray.serve.exceptions import RayServeException
from ray.util.placement_group import placement_group

from raysharded.cluster import ray_internals
from raysharded.errors import RayShardedError

T = TypeVar("T")

Question = Callable[..., Awaitable[T | None]]

UNANSWERED = (RayError, RayServeException, TimeoutError)
ANSWER_SECONDS = 5.0


class Peers:
    """The other replicas. This base class is for a server that has none.

    A question is a function that each of the others calls with its own `Service`. Those that
    raise, do not answer in time or answer None are left out.
    """

    name = ""
    several = False

    async def ask(
        self, question: Question[T], *arguments: Any, seconds: float = ANSWER_SECONDS
    ) -> list[T]:
        return []


class ServePeers(Peers):
    def __init__(self, application: str, most: int) -> None:
        """`application` is unique to one binding of it."""
        context = serve.get_replica_context()
        self.name, self._application, self._most = context.replica_tag, application, most
        self._address = (context.deployment, context.app_name)

    @property
    def several(self) -> bool:  # type: ignore[override]
        return self._most > 1 or serve.get_replica_context().world_size > 1

    def claim_share(self, seconds: float) -> int:
        """A number that no other replica has. Serve's ranks will not do, since they shift."""
        deadline = time.monotonic() + seconds
        while self._most > 1:
            for number in range(self._most):
                # A placement group's name is taken at once, and is free when its maker has died.
                with suppress(RaySystemError):
                    placement_group([{"memory": 1}], name=f"{self._application}/{number}")
                    return number
            if time.monotonic() > deadline:
                raise RayShardedError(f"More than max_replicas ({self._most}) replicas are alive.")
            time.sleep(1)
        return 0

    async def ask(
        self, question: Question[T], *arguments: Any, seconds: float = ANSWER_SECONDS
    ) -> list[T]:
        with suppress(*UNANSWERED):
            if self.several:
                asked = self._handle.broadcast("answer", self.name, question, *arguments)
                return given(await asked.results_async(timeout_s=seconds, return_exceptions=True))
        return []

    @cached_property
    def _handle(self) -> Any:
        return ray_internals.unchecked_deployment_handle(*self._address)


def given(answers: list[Any]) -> list[Any]:
    return [each for each in answers if each is not None and not isinstance(each, BaseException)]
