"""The state of a worker that parses requests."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import TypeVar

from raysharded.chat.parsers import find_convention
from raysharded.chat.template_traits import template_traits
from raysharded.config.bodies import take_unknown_fields
from raysharded.errors import InputError
from raysharded.serving.parsing.bodies import Models
from raysharded.tokenization.prompts import PromptFormat, PromptReader

T = TypeVar("T")


class Readers:
    def __init__(self, names: tuple[str, ...], base: PromptReader) -> None:
        """Workers are forked from this, so what is prepared here costs no request any time."""
        self._names, self._base = names, base
        self._reader = lru_cache(maxsize=256)(self._make_reader)
        for module in iter_modules([str(Path(__file__).parent)]):
            import_module(f"{__package__}.{module.name}")
        # Collecting makes millions of small lists slow to parse. A worker that grows is replaced.
        gc.disable()
        with suppress(InputError):
            reader = self._reader(base.context, None)
            find_convention(reader)
            template_traits(reader)

    def parse(
        self,
        parse: Callable[[Models, bytes], T],
        body: bytes,
        context: int,
        adapters: Mapping[str, PromptFormat],
    ) -> tuple[T, list[str]]:
        """Also the names of the fields that were ignored."""
        formats = {**adapters, **dict.fromkeys(self._names)}
        take_unknown_fields()  # Of a request that was refused.
        readers = {name: self._reader(context, own) for name, own in formats.items()}
        try:
            return parse(Models(self._names, readers), body), take_unknown_fields()
        except RecursionError:
            raise InputError("The request is nested too deeply.") from None

    def _make_reader(self, context: int, adapter: PromptFormat | None) -> PromptReader:
        reader = replace(self._base, context=context)
        return reader.adapted(adapter) if adapter else reader
