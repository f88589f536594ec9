"""The names that requests may give as their model, and the adapters that clients add to them."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from raysharded.config import setting_error
from raysharded.errors import RayShardedError, UnknownModelError
from raysharded.runtime import Runtime
from raysharded.serving.backend.lora_registry import LoraRegistry

_LONGEST_PATH = 4096


class ServedModels:
    def __init__(
        self,
        runtime: Runtime,
        base_names: tuple[str, ...],
        registry: LoraRegistry,
        root: Path | None,
    ) -> None:
        self._runtime, self.base_names = runtime, base_names
        self.registry, self.root = registry, root

    @property
    def names(self) -> list[str]:
        adapters = (*self._runtime.adapters.names, *self.registry.found.copy())
        return list(dict.fromkeys((*self.base_names, *adapters)))

    def check(self, model: str) -> None:
        if model not in (served := self.names):
            if refusal := self.registry.refusal(model):
                raise RayShardedError(f"This replica cannot load the adapter. {refusal}")
            listed = ", ".join(map(repr, served))
            raise UnknownModelError(
                f"The model {model!r:.200} is not served here. Served: {listed}."
            )

    def check_new_name(self, name: str, field: str) -> None:
        if name in self.base_names:
            raise setting_error(field, f"{name!r} is the base model's name.")

    def recall(self, model: str | None) -> str | None:
        """The adapter that a request names, or None for the base model. Another replica may have
        loaded it a moment ago, or it may wait in the root."""
        if model is None or model in self.base_names:
            return None
        if self.registry.behind:
            self.registry.catch_up(self._runtime)
        self.check(model)
        self.registry.recall(self._runtime, model)
        return model

    def load(self, name: str, path: str) -> None:
        assert self.root
        self.check_new_name(name, "lora_name")
        self.registry.load(self._runtime, name, str(_inside(self.root, path)))


def _inside(root: Path, given: str) -> Path:
    """Every failure gets the same message, so that it reveals nothing outside the root."""
    with suppress(OSError, RuntimeError, ValueError):
        if (
            len(given) <= _LONGEST_PATH
            and (path := (root / given).resolve()).is_relative_to(root)
            and path.exists()
        ):
            return path
    raise setting_error("lora_path", f"There is no {given!r:.200} under the --adapter-root.")
