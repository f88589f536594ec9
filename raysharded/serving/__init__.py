"""The Ray Serve application. `build_app` is the import path that `serve run` takes."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raysharded.serving.deployment import build_app

__all__ = ["build_app"]


def __getattr__(name: str) -> Any:
    # The workers that parse requests import this package, and need neither Ray nor PyTorch.
    if name == "build_app":
        from raysharded.serving.deployment import build_app

        return build_app
    raise AttributeError(f"module 'raysharded.serving' has no attribute {name!r}")
