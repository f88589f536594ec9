"""Everything that the loading options name: config, weights and tokenizer, wherever each lies."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from raysharded.checkpoint.containers import forget_whole_files
from raysharded.checkpoint.discovery import (
    SUFFIXES,
    NoWeightsError,
    find_weights,
    has_config,
    has_standard_weights,
    has_weight_files,
    with_sibling_shards,
)
from raysharded.checkpoint.drafter import Drafter, check_draft_model, check_draft_tokenizer
from raysharded.checkpoint.formats.settings import Settings, read_settings
from raysharded.checkpoint.generation_config import (
    gguf_sampling_defaults,
    listed_end_tokens,
    read_sampling_defaults,
)
from raysharded.checkpoint.gguf.files import GgufFiles
from raysharded.checkpoint.gguf.header import Header
from raysharded.checkpoint.gguf.tokenizer import Vocabulary
from raysharded.checkpoint.locate import Locator, Source, is_gguf, read_json, refuse_foreign_files
from raysharded.checkpoint.presets import find_preset
from raysharded.checkpoint.quantize import Quantization
from raysharded.checkpoint.storage import Storage
from raysharded.checkpoint.storage_choice import StorageChoice
from raysharded.checkpoint.survey import survey
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.checkpoint.tokenizer import has_tokenizer, read_prompt_format, read_tokenizer
from raysharded.checkpoint.vision import NoTowerError, Vision
from raysharded.config import LoadOptions, Method, existing_path
from raysharded.errors import InputError
from raysharded.layers.norm import RMSNorm
from raysharded.models.config import modernize, override, transformers_config
from raysharded.models.decoder import Decoder
from raysharded.models.registry import describe, describe_mtp
from raysharded.models.spec import ModelSpec
from raysharded.text_files import read_text
from raysharded.tokenization.prompts import PromptFormat, PromptReader
from raysharded.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class _Text(NamedTuple):
    tokenizer: Tokenizer | None
    format: PromptFormat
    folder: Path | None = None


class Checkpoint:
    """`spec` and `storages` follow the config until `open_weights` has seen the tensors.

    A GGUF file's header lists them with the config, so they are seen from the start.
    """

    def __init__(
        self,
        options: LoadOptions,
        default_quantize: Method | None = None,
        locate: Locator | None = None,
    ) -> None:
        """Without `default_quantize`, the default is `auto`."""
        self._options = options
        self.locate = locate or Locator()
        self.name, self.preset = options.model, find_preset(options.model)
        self.source = None if self.preset else self.locate(options.model, options.revision)
        if self.preset and options.revision:
            raise InputError(f"--revision is for a model on the hub, and {self.name} is a preset.")
        self._gguf = self._open_gguf()
        stated, self._own_settings, where = self._read_config()
        where += " with --hf-overrides" if options.hf_overrides else ""
        try:
            self.config = modernize(override(modernize(stated), options.hf_overrides))
        except (ValueError, TypeError) as error:
            raise InputError(f"{where} is not a usable model config: {error}.") from None
        self.spec = describe(self.config, where, options.model_impl)
        if self.runs_on_transformers:
            from raysharded.checkpoint.conversions import refuse_other_conversions

            refuse_other_conversions(self.spec, where)
        _refuse_unknown_overrides(options.hf_overrides, stated, self.config)
        self.files: TensorFiles | None = None
        self.stored_files: TensorFiles | None = None
        """With every tensor as the files name it, unless they are GGUF."""
        remote = self.source and options.weights and not self.weights_are_local
        self._settings = self._settings_for(self._weights_source if remote else None)
        self._choice = StorageChoice(
            options, self.spec, self._settings, self.preset, default_quantize
        )
        self._mtp: Drafter | None = None
        if options.speculate != 0 and not options.draft_model:
            with self._ngrams_on_error():
                mtp = describe_mtp(self.config, self.spec)
                self._mtp = Drafter.declared(mtp, self._settings) if mtp else None
        if self._gguf:
            self._survey_gguf(self._gguf)
        self._draft = self._open_draft_model()
        self.vision: Vision | None = None
        self._projector_config: dict[str, Any] | None = None
        self._why_no_vision = ""
        with self._text_only_on_error():
            self.vision = self._declare_vision()

    @property
    def drafter(self) -> Drafter | None:
        """The draft model if one is given, else the MTP layer if there is one."""
        if draft := self._draft:
            return Drafter(draft.spec, draft.storage, draft.files)
        return self._mtp

    @contextmanager
    def _ngrams_on_error(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._mtp = None
            log.info("The MTP layer cannot be used, so drafts come from n-grams. %s", error)

    def _open_draft_model(self) -> Checkpoint | None:
        name, options = self._options.draft_model, self._options
        if name is None or options.speculate == 0:
            return None
        own = LoadOptions(
            model=name, random_weights=options.random_weights, vision=False, speculate=0
        )
        with _naming_the_draft_model():
            draft = Checkpoint(own, "none", self.locate)
            tokenizer = draft.tokenizer
        check_draft_model(name, draft.spec, self.spec)
        if tokenizer and self.tokenizer:
            check_draft_tokenizer(name, tokenizer, self.tokenizer)
        return draft

    @property
    def vision_is_required(self) -> bool:
        """Whether it was asked for, and is not just the default."""
        options = self._options
        return options.vision and bool(options.mmproj or "vision" in options.model_fields_set)

    def drop_vision(self, reason: str) -> None:
        self.vision, self._why_no_vision = None, reason

    @contextmanager
    def _text_only_on_error(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if self.vision_is_required:
                raise
            self.drop_vision(str(error))
            if not isinstance(error, NoTowerError):
                log.warning("The model takes no images. %s", error)

    def _declare_vision(self) -> Vision:
        options, model = self._options, self.spec.model
        if options.mmproj and not self._gguf:
            raise InputError(f"--mmproj is for a GGUF model, and {self.name} is not one.")
        has_config = self._gguf or isinstance(self.config.get("vision_config"), dict)
        if not (isinstance(model, Decoder) and model.vision_tower and has_config):
            raise NoTowerError("This model does not take images.")
        if not options.vision or options.random_weights:
            flag = "--random-weights" if options.vision else "--no-vision"
            raise NoTowerError(f"The model was loaded with {flag}, so it takes no images.")
        if not self._gguf:
            folder = self.source.folder if self.source else None
            return Vision.declared(model.vision_tower, self.config, folder)
        if not (projector := self._gguf.projector(self.config, options.mmproj)):
            raise NoTowerError(
                "Images need a projector, and no mmproj*.gguf lies beside the model. Name one "
                "with --mmproj."
            )
        config, files = projector
        self._projector_config = config
        return Vision.declared(model.vision_tower, config, None).surveyed(files, Settings())

    @property
    def whole_config(self) -> dict[str, Any]:
        """`config`, to which a GGUF model's projector adds the vision tower."""
        return (self.vision and self._projector_config) or self.config

    def _survey_gguf(self, gguf: GgufFiles) -> None:
        try:
            self._survey(gguf.tensor_files(self.spec), gguf.header.path)
        except InputError as error:
            if self._options.hf_overrides:
                error.args = (f"{error} Its metadata was changed by --hf-overrides.",)
            raise
        if self._mtp:
            with self._ngrams_on_error():
                self._survey_mtp(self._mtp, gguf.tensor_files(self._mtp.spec))
        if self._options.random_weights:
            self.files, self._mtp = None, self._mtp and replace(self._mtp, files=None)

    def _survey_mtp(self, mtp: Drafter, files: TensorFiles) -> None:
        assert self.files is not None
        embedding = self.files.of_matrix(self.spec.embedding_matrix)
        self._mtp = mtp.surveyed(files, self._settings, embedding)

    def _read_config(self) -> tuple[dict[str, Any], Settings, str]:
        """With the quantization that it declares, and what errors call it."""
        if self.preset:
            return self.preset.config, Settings(), self.name
        if self._gguf:
            return self._gguf.config(), Settings(), str(self._gguf.header.path)
        assert self.source is not None
        stated, folder = _read_config_json(self.source), self.source.folder
        return stated, read_settings(folder, stated), str(folder / "config.json")

    def _open_gguf(self) -> GgufFiles | None:
        source, weights = self.source, self._options.weights
        if weights and weights.lower().endswith(".gguf"):
            raise _gguf_as_weights(weights)
        if source is None or (weights and not source.tag and has_config(source)):
            return None
        if (gguf := GgufFiles.open(source)) and weights:
            raise InputError(f"{gguf.header.path} has its own weights. Leave --weights out.")
        return gguf

    @property
    def gguf_file(self) -> Path | None:
        """The first part of a GGUF model, unless its weights are random."""
        return self._gguf.header.path if self._gguf and not self._options.random_weights else None

    @property
    def gguf_header(self) -> Header | None:
        return self._gguf.header if self._gguf else None

    @property
    def settings(self) -> Settings:
        """The quantization that it declares."""
        return self._settings

    @property
    def runs_on_transformers(self) -> bool:
        return not isinstance(self.spec.model, Decoder)

    @property
    def storages(self) -> list[Storage]:
        """The ways in which the weights may be held, the most exact first."""
        return self._choice.storages

    @property
    def storage(self) -> Storage:
        """The smallest, until one is chosen."""
        return self.storages[-1]

    def differs_unasked(self, held: Quantization, other: Quantization) -> bool:
        return self._choice.differs_unasked(held, other)

    def choose(self, quantization: Quantization) -> None:
        """Settle `--quantize auto`. The first choice holds."""
        self._choice.choose(quantization)

    @property
    def weights_are_local(self) -> bool:
        """Whether opening them would download nothing."""
        on_hub = self.source is not None and self.source.on_hub
        if named := self._options.weights:
            return existing_path(named) is not None or (named.endswith(SUFFIXES) and not on_hub)
        return self.preset.weights is None if self.preset else not on_hub

    @property
    def storage_is_certain(self) -> bool:
        """Early GPTQ files declare nothing, so weights still on the hub may be anything."""
        options = self._options
        if self.files or options.random_weights or self._settings.method or self.source is None:
            return True
        return not options.weights and has_standard_weights(self.source)

    def open_weights(self, optional: bool = False, download: bool = True) -> None:
        """Check every tensor against the config.

        Without `download`, files stay on the hub if they can be read there in parts.
        """
        if self.files and download:
            self._mtp = self._mtp and self._mtp.fetched()
            self.files = self.files.fetch_all()
            with self._text_only_on_error():
                self.vision = self.vision and self.vision.fetched()
        if self.files or self._options.random_weights:
            return
        try:
            source, names = self._find_weights()
        except NoWeightsError:
            if optional and not self._options.weights:
                return
            raise
        self._settings = self._settings_for(source)
        if not self._options.weights and not names[0].startswith(("model", "pytorch_model")):
            log.info("The weights are in %s.", source.folder / names[0])
        try:
            self.stored_files = files = TensorFiles.open(source, names, download)
            self._survey(files, source.folder / names[0])
            if self._mtp:
                with self._ngrams_on_error():
                    self._survey_mtp(self._mtp, files)
            with self._text_only_on_error():
                self.vision = self.vision and self.vision.surveyed(files, self._settings)
        finally:
            forget_whole_files()
        self._compare_configs(source)

    def open_draft_weights(self, local_only: bool, optional: bool, download: bool) -> None:
        """As `open_weights`, for the draft model."""
        if self._draft and (self._draft.weights_are_local or not local_only):
            with _naming_the_draft_model():
                self._draft.open_weights(optional, download)

    def _survey(self, files: TensorFiles, path: Path) -> None:
        self.spec, self.files, formats = survey(self.spec, files, self._settings)
        self._choice.found(self.spec, self._settings, formats, path)

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._text.tokenizer

    @property
    def tokenizer_folder(self) -> Path | None:
        """None for a GGUF file's."""
        return self._text.folder

    def prompts(self, context: int) -> PromptReader:
        prompt_format = self._text.format
        if self._stated_template:
            prompt_format = PromptFormat({"default": self._stated_template})
        given = (self.tokenizer, self.spec.vocab_size, context, self.end_tokens)
        images = self.vision.tower.image_format if self.vision else self._why_no_vision
        model_type = self.config.get("model_type", "")
        return PromptReader(*given, prompt_format, model_type=model_type, images=images)

    def format_of(self, adapter: PromptFormat) -> PromptFormat:
        """Trainers save a copy of the model's template, which `--chat-template` replaces too."""
        if self._stated_template and adapter.chat_templates == self._text.format.chat_templates:
            return replace(adapter, chat_templates={"default": self._stated_template})
        return adapter

    @cached_property
    def sampling_defaults(self) -> dict[str, Any]:
        if self._gguf:
            return gguf_sampling_defaults(self._gguf.header)
        source = self.source or self._weights_source
        return read_sampling_defaults(source.folder) if source else {}

    @cached_property
    def _stated_template(self) -> str | None:
        path = self._options.chat_template
        if path and not (source := read_text(path)).strip():
            raise InputError(f"--chat-template {path} is empty.")
        return source if path else None

    @cached_property
    def _text(self) -> _Text:
        def read(folder: Path) -> _Text:
            templates = read_prompt_format(folder).chat_templates
            return _Text(read_tokenizer(folder, self.config), PromptFormat(templates), folder)

        if named := self._options.tokenizer:
            source = self.locate(named, flag="--tokenizer")
            if has_tokenizer(source.folder) and not source.tag:
                given = read(source.folder)
            elif gguf := GgufFiles.open(source):
                given = _text_of(Vocabulary(gguf.header))
            else:
                raise InputError(f"--tokenizer {named} has no tokenizer.json or tokenizer.model.")
            if self._vocabulary and not given.format.chat_templates:
                return given._replace(format=PromptFormat(self._vocabulary.chat_templates()))
            return given
        if self._vocabulary:
            return _text_of(self._vocabulary)
        if self.source and has_tokenizer(self.source.folder):
            return read(self.source.folder)
        if (apart := self._weights_source) and has_tokenizer(apart.folder):
            # It may be some other model's. A vocabulary is padded by a few hundred at most.
            found = read(apart.folder)
            assert found.tokenizer is not None
            if -1 <= self.spec.vocab_size - found.tokenizer.size <= self.spec.vocab_size // 100:
                log.info("The tokenizer is the one in %s.", apart.folder)
                return found
        if self.preset is None or self._options.random_weights:
            return _Text(None, PromptFormat())
        try:
            return read(self.locate(self.preset.tokenizer).folder)
        except InputError as error:
            raise InputError(
                f"{error} Or name a folder with its tokenizer in --tokenizer."
            ) from None

    @cached_property
    def _vocabulary(self) -> Vocabulary | None:
        return Vocabulary(self._gguf.header) if self._gguf else None

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        source = None if self._gguf else self.source or self._weights_source
        tokens = listed_end_tokens(self.config, source.folder if source else None)
        if tokenizer := self.tokenizer:
            # Early LLaMA configs have both ids one too low, so their end token is the start token.
            if self.config.get("bos_token_id") != tokenizer.start_token:
                tokens -= {tokenizer.start_token}
            tokens |= {tokenizer.end_token}
        if self._vocabulary:
            tokens |= self._vocabulary.end_tokens
        return frozenset(
            token for token in tokens if token is not None and 0 <= token < self.spec.vocab_size
        )

    @cached_property
    def _weights_source(self) -> Source | None:
        options = self._options
        if options.random_weights:
            return None
        named = options.weights or (self.preset.weights if self.preset else None)
        if named is None:
            return self.source
        if (path := existing_path(named)) and path.is_file():
            if is_gguf(path):
                raise _gguf_as_weights(named)
            return Source(named, path.parent)
        if not path and named.endswith(SUFFIXES):
            # The name of a file in the model's folder or repository.
            if self.source and named in self.source.listing(remote=True):
                return self.source
            raise InputError(f"There is no file {named}. Check --weights.")
        source = self.locate(named, flag="--weights")
        if source.tag or (source.sizes(".gguf") and not has_weight_files(source)):
            raise _gguf_as_weights(named)
        return source

    def _find_weights(self) -> tuple[Source, list[str]]:
        source, options = self._weights_source, self._options
        if source is None:
            raise NoWeightsError(
                f"The preset {options.model} has no weights of its own. Name the file with "
                "--weights, or try the model's shape with --random-weights."
            )
        if options.weights:
            path = existing_path(options.weights)
            if path.is_file() if path else options.weights.endswith(SUFFIXES):
                return source, with_sibling_shards(Path(options.weights).name)
        return find_weights(source, options.wbits not in (None, 0, 16), options.groupsize)

    def _settings_for(self, weights: Source | None) -> Settings:
        """Those beside the weights come first."""
        settings = self._own_settings
        if weights and weights != self.source:
            nearer = read_settings(weights.folder, _config_beside(weights))
            settings = nearer if nearer.method else settings
        if self.preset and not settings.method:
            settings = self.preset.settings
        if self._options.groupsize and not (settings.where and settings.group_size):
            settings = settings._replace(group_size=self._options.groupsize)
        return settings

    def _compare_configs(self, weights: Source) -> None:
        """Tensors show a model's sizes, but not these."""
        if weights == self.source or self.runs_on_transformers:
            return
        if not (stated := _config_beside(weights)):
            return
        with suppress(InputError, ValueError):
            ours, theirs = _arithmetic(self.spec), _arithmetic(describe(modernize(stated), ""))
            for name in ours:
                if theirs[name] != ours[name]:
                    log.warning(
                        "%s differs from the config of --model (in %s), which is the one in use.",
                        *(weights.folder / "config.json", name),
                    )
                    return


@contextmanager
def _naming_the_draft_model() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"--draft-model: {error}") from None


def _arithmetic(spec: ModelSpec) -> dict[str, object]:
    return {
        "rotary": spec.rotary,
        "norm_eps": {m.eps for m in spec.model.modules() if isinstance(m, RMSNorm)},
        "windows": [cache.window for cache in spec.paged_caches],
        "heads": {cache.num_heads for cache in spec.paged_caches},
    }


def _refuse_unknown_overrides(
    overrides: dict[str, Any], stated: dict[str, Any], config: dict[str, Any]
) -> None:
    """transformers would keep a misspelt key, and nothing would change."""
    if not overrides:
        return
    loaded = transformers_config(config)
    known = {"rope_scaling", "rope_theta", *stated, *(stated.get("text_config") or ())}
    for each in (loaded, loaded.get_text_config(decoder=True)):
        known.update(dir(each.__class__), each.attribute_map, (f.name for f in fields(each)))
    if "quantization_config" in overrides:
        raise InputError("--hf-overrides cannot change quantization_config.")
    if unknown := {*overrides, *(overrides.get("text_config") or ())} - known:
        raise InputError(
            f"--hf-overrides names {min(unknown)!r:.80}, which the model's config does not have."
        )


def _config_beside(weights: Source) -> dict[str, Any]:
    """A folder with a lone weight file may have any program's config.json."""
    try:
        return read_json(weights.folder / "config.json")
    except InputError:
        return {}


def _text_of(vocabulary: Vocabulary) -> _Text:
    return _Text(vocabulary.tokenizer(), PromptFormat(vocabulary.chat_templates()))


def _gguf_as_weights(named: str) -> InputError:
    return InputError(f"{named} is in GGUF format, which has its own config. Give it as --model.")


def _read_config_json(source: Source) -> dict[str, Any]:
    if not has_config(source):
        names = source.listing(remote=True)
        refuse_foreign_files(source, names)
        if "adapter_config.json" in names:
            raise InputError(
                f"{source.name} is an adapter. Give it as --adapter, beside its model."
            )
        raise InputError(f"{source.name} has no config.json, so it is not a model's folder.")
    return read_json(source.folder / "config.json")
