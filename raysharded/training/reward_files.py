"""Import the reward functions that the user names as `file.py:function`."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from raysharded.config import existing_path
from raysharded.errors import InputError
from raysharded.training.rewards import RewardFunction, describe_failure


def load_rewards(given: Iterable[Callable[..., Any] | str]) -> list[RewardFunction]:
    """A file runs once, however many of its functions are named."""
    run_once = cache(_run_file)

    def load(spec: str) -> RewardFunction:
        place, _, name = spec.rpartition(":")
        if not (place and name.isidentifier()):
            raise InputError(f"--reward takes FILE.py:FUNCTION or MODULE:FUNCTION, not {spec!r}.")
        is_file = place.endswith(".py") or not all(map(str.isidentifier, place.split(".")))
        if is_file and not ((path := existing_path(place)) and path.is_file()):
            raise InputError(f"There is no file {place}. Check --reward.")
        try:
            module = run_once(path) if is_file else importlib.import_module(place)
        except (Exception, SystemExit) as error:
            raise InputError(f"Importing {place} raised {describe_failure(error)}") from error
        if not callable(function := getattr(module, name, None)):
            raise InputError(f"{place} has no function {name}. Check --reward.")
        return function

    return [load(each) if isinstance(each, str) else each for each in given]


def _run_file(path: Path) -> ModuleType:
    """Like a script, it can import the modules beside it. They shadow none that are installed."""
    name = f"_reward_{zlib.crc32(bytes(path)):x}"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
