"""The Ray Serve application. `build_app` is the import path that `serve run` takes."""

from raysharded.serving.deployment import build_app

__all__ = ["build_app"]
