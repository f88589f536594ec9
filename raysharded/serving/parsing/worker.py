"""The state of a worker that parses requests."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from typing import TypeVar

from raysharded.errors import InputError
from raysharded.serving.parsing.bodies import Models
from raysharded.serving.parsing.tool_styles import find_style
from raysharded.tokenization.prompts import PromptFormat, PromptReader

T = TypeVar("T")


class Readers:
    def __init__(self, name: str, base: PromptReader) -> None:
        """Workers are forked from this, so what is prepared here costs no request any time."""
        self._name, self._base = name, base
        self._reader = lru_cache(maxsize=256)(self._make_reader)
        for module in ("adapters", "chat", "completions", "rpc", "tokens"):
            import_module(f"{__package__}.{module}")
        # Collecting makes millions of small lists slow to parse. A worker that grows is replaced.
        gc.disable()
        with suppress(InputError):
            find_style(self._reader(base.context, None))

    def parse(
        self,
        parse: Callable[[Models, bytes], T],
        body: bytes,
        context: int,
        adapters: Mapping[str, PromptFormat],
    ) -> T:
        formats = {**adapters, self._name: None}
        readers = {name: self._reader(context, own) for name, own in formats.items()}
        try:
            return parse(Models(self._name, readers), body)
        except RecursionError:
            raise InputError("The request is nested too deeply.") from None

    def _make_reader(self, context: int, adapter: PromptFormat | None) -> PromptReader:
        reader = replace(self._base, context=context)
        return reader.adapted(adapter) if adapter else reader
