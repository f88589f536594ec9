"""Which storages the loading options allow: as declared, as found, or quantized while loading."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import cast

from raysharded.checkpoint.formats.base import Format
from raysharded.checkpoint.formats.settings import Settings
from raysharded.checkpoint.labels import usual_packing
from raysharded.checkpoint.presets import Preset
from raysharded.checkpoint.quantize import Quantization
from raysharded.checkpoint.storage import AUTO_METHODS, Storage
from raysharded.config import RANDOM_FORMATS, LoadOptions, Method
from raysharded.errors import InputError
from raysharded.models.spec import ModelSpec

log = logging.getLogger(__name__)


class StorageChoice:
    """It follows the settings that the config declares, until `found` gives it the tensors'."""

    def __init__(
        self,
        options: LoadOptions,
        spec: ModelSpec,
        settings: Settings,
        preset: Preset | None = None,
        default_quantize: Method | None = None,
    ) -> None:
        """Without `default_quantize`, the default is `auto`."""
        self._options, self._spec, self._settings = options, spec, settings
        self._preset, self._default_quantize = preset, default_quantize
        self._chosen: Quantization | None = None
        self.storages = self._declared()
        """The ways in which the weights may be held, the most exact first."""

    def differs_unasked(self, held: Quantization, other: Quantization) -> bool:
        """Whether they differ in something that the options left open."""
        if self._options.quantize_rest:
            other = replace(other, packs_rest=held.packs_rest)
        return self._options.quantize in (None, "auto") and str(held) != str(other)

    def choose(self, quantization: Quantization) -> None:
        """Settle `--quantize auto`. The first choice holds."""
        self._chosen = self._chosen or quantization
        if len(self.storages) > 1:
            self.storages = self._quantized_while_loading()

    def found(
        self, spec: ModelSpec, settings: Settings, formats: dict[str, Format], path: Path
    ) -> None:
        """Take what a survey of the weights found. `path` is the file that errors name."""
        self._spec, self._settings = spec, settings
        if self._options.quantize in RANDOM_FORMATS:
            self.storages = self._declared()
            return
        self._check_flags(usual_packing(spec, formats), path)
        if any(each.encoding for each in formats.values()):
            self.storages = [self._with_rest(Storage.found(spec, formats))]
            self._pass_over_quantize()
        else:
            self.storages = self._quantized_while_loading()

    def _declared(self) -> list[Storage]:
        settings, options = self._settings, self._options
        if options.quantize in RANDOM_FORMATS:
            storage = Storage.random(self._spec, options.quantize)
            self._check_flags(usual_packing(self._spec, storage.formats), options.quantize)
            return [self._with_rest(storage)]
        if options.wbits in (2, 3, 4, 8) and not settings.where:
            settings = settings._replace(method=settings.method or "gptq", bits=options.wbits)
        if not settings.method:
            return self._quantized_while_loading()
        storage = Storage.declared(self._spec, settings)
        if options.random_weights:
            self._check_flags(usual_packing(self._spec, storage.formats), settings.where)
            self._pass_over_quantize()
        return [self._with_rest(storage)]

    def _with_rest(self, storage: Storage) -> Storage:
        is_asked = self._options.quantize_rest == "int8"
        return storage.with_rest_packed(self._spec) if is_asked else storage

    def _pass_over_quantize(self) -> None:
        if self._options.quantize not in (None, "auto"):
            log.warning("--quantize is for dense weights; these are used as they are stored.")

    def _quantized_while_loading(self) -> list[Storage]:
        # A quantizer that chose to leave every layer dense is obeyed too.
        default = self._preset.quantize if self._preset else None
        default = default or ("none" if self._settings.method else self._default_quantize)
        method, size = self._options.quantize or default, self._options.group_size
        if method and method != "auto":
            forms = [Quantization(cast(Method, method), size)]
        else:
            forms = (
                [self._chosen] if self._chosen else [Quantization(m, size) for m in AUTO_METHODS]
            )
        if rest := self._options.quantize_rest:
            forms = [replace(form, packs_rest=rest == "int8") for form in forms]
        return [Storage.quantized(self._spec, form) for form in forms]

    def _check_flags(self, packing: tuple[int, int], path: Path | str) -> None:
        (bits, size), options = packing, self._options
        if options.wbits and options.wbits != bits:
            found = "is dense (--quantize packs it)" if bits == 16 else f"has {bits}-bit weights"
            raise InputError(f"--wbits is {options.wbits}, but {path} {found}. Leave the flag out.")
        widest = max(linear.inputs for linear in self._spec.linears())
        asked = -1 if (options.groupsize or 0) >= widest else options.groupsize
        if asked and asked != size:
            found = f"groups of {size}" if size > 0 else "no groups"
            raise InputError(
                f"--groupsize is {options.groupsize}, but {path} has {found}. Leave the flag out."
            )
