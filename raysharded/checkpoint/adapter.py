"""A LoRA adapter in PEFT's format, checked against the model that it is to change."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from raysharded.checkpoint.adapter_config import AdapterConfig
from raysharded.checkpoint.adapter_notes import NOTES_FILE, Notes
from raysharded.checkpoint.adapter_targets import NamedExperts, Pair
from raysharded.checkpoint.containers import forget_whole_files
from raysharded.checkpoint.formats import identify
from raysharded.checkpoint.formats.base import Matrix
from raysharded.checkpoint.formats.settings import Settings
from raysharded.checkpoint.loader import read_packed
from raysharded.checkpoint.locate import Locator, Source, is_gguf
from raysharded.checkpoint.quantize import Quantization
from raysharded.checkpoint.survey import same_values
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.checkpoint.tokenizer import read_prompt_format
from raysharded.config import existing_path
from raysharded.errors import InputError, summary
from raysharded.layers.linear import Lora
from raysharded.layers.weights import LinearSpec
from raysharded.models.spec import ModelSpec
from raysharded.tokenization.prompts import PromptFormat

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

_WEIGHT_FILES = (WEIGHTS_FILE, "adapter_model.bin")
_PREFIX = "base_model.model."
_KEY = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
# The rows of tokens that were never trained may be too small for a float16 scale.
_UNDERFLOW = 1e-4


def matrix_key(linear: str, matrix: str) -> str:
    """The name of matrix `A` or `B` in the weight file."""
    return f"{_PREFIX}{linear}.lora_{matrix}.weight"


def stored_matrices(
    spec: ModelSpec, targets: Collection[str], name: str, lora_a: np.ndarray, lora_b: np.ndarray
) -> dict[str, np.ndarray]:
    """The keys and contiguous arrays, A's and then B's, of one of an adapter's `targets`."""
    if lora_a.ndim == 3:
        lora_a = lora_a.reshape(-1, lora_a.shape[2])
        lora_b = np.moveaxis(lora_b, 0, 2).reshape(lora_b.shape[1], -1)
    module, arrays = _stored_modules(spec, targets)[name], (lora_a, lora_b)
    return {
        matrix_key(module, letter): np.ascontiguousarray(array)
        for letter, array in zip("AB", arrays, strict=True)
    }


def stored_shapes(spec: ModelSpec, ranks: Mapping[str, int]) -> dict[str, tuple[int, int]]:
    """Of every tensor in the weight file, in the order of `ranks`."""
    sizes = {
        name: (linear.num_experts or 1, outputs, linear.inputs)
        for linear in spec.linears()
        for name, outputs in zip(linear.lora_names, linear.lora_parts, strict=True)
    }
    shapes = {}
    for name, module in _stored_modules(spec, ranks).items():
        experts, outputs, inputs = sizes[name]
        shapes[matrix_key(module, "A")] = experts * ranks[name], inputs
        shapes[matrix_key(module, "B")] = outputs, experts * ranks[name]
    return shapes


def _stored_modules(spec: ModelSpec, targets: Collection[str]) -> dict[str, str]:
    """PEFT wraps a layer's experts once for each stack that it changes, the first innermost."""
    modules, wrappers = {name: name for name in targets}, Counter[str]()
    for linear in reversed(spec.linears()):
        if linear.num_experts and linear.stacked_name in modules:
            experts = linear.stacked_name.rpartition(".")[0]
            modules[linear.stacked_name] = experts + ".base_layer" * wrappers[experts]
            wrappers[experts] += 1
    return modules


@dataclass(frozen=True)
class Adapter:
    where: str
    files: TensorFiles
    targets: dict[str, Pair | NamedExperts]
    """By the name of the model's linear, or of a stack of experts."""
    prompt_format: PromptFormat
    quantization: Quantization | None
    """Of the dense weights that it was trained on, if it says."""

    @classmethod
    def open(
        cls, where: str, spec: ModelSpec, base: TensorFiles | None, locate: Locator | None = None
    ) -> Adapter:
        """Reads the config and the tensors' headers. `base` has the model's own tensors."""
        source, file = _find(where, locate or Locator())
        config, path = source.folder / CONFIG_FILE, source.folder / NOTES_FILE
        notes = Notes.read(path) if path.is_file() else Notes()
        recorded = notes.template or notes.chat_templates
        prompts = notes.prompt_format if recorded else read_prompt_format(source.folder)
        try:
            files = TensorFiles.open(source, [file])
            targets = _Checker(files, AdapterConfig(config), spec, path.is_file()).targets(base)
            where = str(existing_path(where) or where)
            return cls(where, files, targets, prompts, notes.quantization)
        except (TypeError, AttributeError, re.error) as error:
            raise InputError(f"{config} is malformed: {summary(error)}") from None
        finally:
            forget_whole_files()

    @property
    def ranks(self) -> dict[str, int]:
        """As it is served: experts that it names singly go by their `single_name`, so that the
        others take no memory."""
        return {name: target.rank for name, target in self._served.items()}

    @cached_property
    def _served(self) -> dict[str, Pair | NamedExperts]:
        served: dict[str, Pair | NamedExperts] = {}
        for name, target in self.targets.items():
            served |= target.singles() if isinstance(target, NamedExperts) else {name: target}
        return served

    def read(
        self, linears: Iterable[str], dtype: torch.dtype, scaled: bool = True
    ) -> dict[str, Lora]:
        """Those of `linears` that are among its `targets` or `ranks`. Only their tensors are
        read."""
        loras, targets = {}, self._served | self.targets
        for name in filter(targets.__contains__, linears):
            target = targets[name]
            lora_a, lora_b = target.read(self.files)
            lora_b = lora_b.mul_(target.scale if scaled else 1).to(dtype)
            loras[name] = Lora(lora_a.to(dtype), lora_b)
            # A tensor's extremes show any NaN or infinity, many times faster than `isfinite`.
            if not all(x.amax().isfinite() and x.amin().isfinite() for x in loras[name]):
                file = self.files.path(next(iter(self.files.entries)))
                raise InputError(
                    f"{file} has values for {name} that are not finite in {dtype}. Its training "
                    "diverged, or it needs a wider --dtype."
                )
        forget_whole_files()
        return loras


def _find(where: str, locate: Locator) -> tuple[Source, str]:
    path = existing_path(where)
    if path and is_gguf(path):
        raise InputError(f"{where} is a GGUF file. --adapter takes only PEFT's format.")
    named = path.name if path and path.is_file() and path.name != CONFIG_FILE else None
    source = locate(str(path.parent) if path and path.is_file() else where, flag="--adapter")
    names = source.listing(remote=True)
    file = named or next((name for name in _WEIGHT_FILES if name in names), None)
    if file is None or CONFIG_FILE not in names:
        missing = " or ".join(_WEIGHT_FILES) if CONFIG_FILE in names else CONFIG_FILE
        raise InputError(f"{source.name} has no {missing}, so it is not a whole PEFT adapter.")
    return source, file


class _Checker:
    def __init__(
        self, files: TensorFiles, config: AdapterConfig, spec: ModelSpec, is_ours: bool
    ) -> None:
        self._files, self._config, self._spec, self._is_ours = files, config, spec, is_ours
        self._shapes = spec.matrix_shapes()
        self._stacks: dict[str, list[LinearSpec]] = {}
        """By the module of a layer's experts, which transformers 5 holds as two tensors."""
        for linear in spec.linears():
            if linear.num_experts:
                self._stacks.setdefault(linear.stacked_name.rpartition(".")[0], []).append(linear)
        self._frozen = {name for x in spec.linears() if x.lora == "none" for name in x.names}
        self._tensors = {_bare(tensor.name) for tensor in spec.tensors()}
        in_use = {*map(_top_module, (*self._tensors, *self._shapes))}
        self._towers = {*map(_top_module, spec.model.unused_tensors())} - in_use
        self._unused = tuple(map(_bare, spec.model.unused_tensors()))
        aliases = spec.model.aliases().items()
        self._names = {_bare(name): name for name in (*self._shapes, *self._stacks)} | {
            _bare(other.removesuffix(".weight")): name.removesuffix(".weight")
            for name, other in aliases
            if other.removesuffix(".weight") not in self._shapes
        }

    def targets(self, base: TensorFiles | None) -> dict[str, Pair | NamedExperts]:
        self._check_vocabulary()
        self._config.refuse_unsupported()
        pairs: dict[str, dict[str, str]] = {}
        # Targets such as q_proj match in a vision tower too, which text never passes through.
        keys = [key for key in self._files.entries if _top_module(key) not in self._towers]
        keys = [x for x in keys if not _bare(x.removeprefix(_PREFIX)).startswith(self._unused)]
        if self._files.entries and not keys:
            raise InputError(
                f"{self._files.source.name} changes only {_top_module(min(self._files.entries))}, "
                "which has no effect on text."
            )
        for key in keys:
            if match := _KEY.fullmatch(key.removeprefix(_PREFIX)):
                pairs.setdefault(match[1], {})[match[2]] = key
            else:
                self._check_unchanged(key, base)
        if not pairs:
            raise InputError(
                f"{self._files.source.name} holds no LoRA weights: it was saved empty. A training "
                "checkpoint's pytorch_model.bin may still have them."
            )
        file = self._files.path(next(iter(self._files.entries)))
        targets: dict[str, Pair] = {}
        for module, pair in pairs.items():
            if len(pair) < 2:
                raise InputError(
                    f"{file} lacks weights for {module}: it has only one matrix of two."
                )
            name, target = self._resolve(module, pair["A"], pair["B"])
            targets[name] = target
        # The config spells names as the class does that the adapter was trained on.
        root = max((module.removesuffix(_bare(module)) for module in pairs), key=len)
        for name in self._shapes:
            theirs = root + _bare(name) if root and name != _bare(name) else name
            if (targeted := self._config.targets(theirs)) and name not in targets:
                raise _other_model(f"{file} lacks weights for {name}, which its config targets")
            if targeted is False and name in targets:
                raise InputError(
                    f"{file} changes {name}, which {self._config.path} does not target."
                )
        return self._stacked(targets)

    def _stacked(self, pairs: dict[str, Pair]) -> dict[str, Pair | NamedExperts]:
        """With one entry for each stack whose experts are named singly."""
        stacked: dict[str, NamedExperts] = {}
        for stack in (stack for both in self._stacks.values() for stack in both):
            own = {
                (expert, part): pair
                for expert in range(stack.num_experts)
                for part, name in enumerate(stack.names)
                if (pair := pairs.pop(name.format(expert), None))
            }
            if own and stack.stacked_name in pairs:
                raise InputError(
                    f"{self._files.source.name} changes {stack.stacked_name} both as a whole and "
                    "expert by expert, which is not supported."
                )
            if own:
                stacked[stack.stacked_name] = NamedExperts(stack, own)
        return {**pairs, **stacked}

    def _resolve(self, module: str, lora_a: str, lora_b: str) -> tuple[str, Pair]:
        name = self._names.get(_bare(module.removesuffix(".base_layer")), module)
        if name in self._stacks:
            return self._experts(module, self._stacks[name], lora_a, lora_b)
        if name not in self._shapes and f"{_bare(name)}.weight" in self._tensors:
            raise InputError(
                f"{self._files.path(lora_a)} changes {name}, which is not supported: the model "
                "does not use its weight as a plain linear layer."
            )
        if name not in self._shapes:
            raise _other_model(f"{self._files.path(lora_a)} changes {name}, which this model lacks")
        if name in self._frozen:
            raise InputError(
                f"{self._files.path(lora_a)} changes {name}, which is not supported: its rows are "
                "not the tokens."
            )
        outputs, inputs = self._shapes[name]
        rank, scale = self._config.rank_and_scale(module)
        self._expect(lora_a, lora_b, outputs, inputs, rank)
        return name, Pair(lora_a, lora_b, rank, scale)

    def _experts(
        self, wrapper: str, stacks: list[LinearSpec], lora_a: str, lora_b: str
    ) -> tuple[str, Pair]:
        """The keys do not say which of the two stacks a pair is for, but its shapes do."""
        (first, second), module = stacks, wrapper.removesuffix(".base_layer")
        found = (self._files.entries[lora_b].shape[:1], self._files.entries[lora_a].shape[1:])
        stack = first if found == ((first.outputs,), (first.inputs,)) else second
        # Both are square, as they can be in experts without a gate.
        are_alike = first.outputs == first.inputs == second.inputs
        if are_alike and wrapper == module and self._config.targets_parameter(second.stacked_name):
            stack = second
        # PEFT's releases differ in which way they lay the matrices of a transposed stack.
        is_square = stack.transposed and stack.outputs == stack.inputs
        is_open = are_alike or (is_square and not self._has_first_stack(module, first))
        if is_open and not self._is_ours:
            raise InputError(
                f"{self._files.path(lora_a)} changes {module}, whose layout leaves open which way "
                "its matrices lie."
            )
        parameter = stack.stacked_name.rpartition(".")[2]
        rank, scale = self._config.rank_and_scale(f"{module}.{parameter}")
        self._expect(lora_a, lora_b, stack.outputs, stack.inputs, rank * stack.num_experts)
        return stack.stacked_name, Pair(lora_a, lora_b, rank, scale, stack.num_experts)

    def _has_first_stack(self, module: str, first: LinearSpec) -> bool:
        """With matrices whose shapes show that they lie as expected."""
        keys = (matrix_key(name, "B") for name in (module, f"{module}.base_layer"))
        shapes = (self._files.entries[key].shape[:1] for key in keys if key in self._files)
        return first.outputs != first.inputs and (first.outputs,) in shapes

    def _expect(self, lora_a: str, lora_b: str, outputs: int, inputs: int, rank: int) -> None:
        files = self._files
        for key, shape in ((lora_a, (rank, inputs)), (lora_b, (outputs, rank))):
            if files.entries[key].shape != shape:
                raise _other_model(
                    f"{files.path(key)} stores {key} as {list(files.entries[key].shape)}, but this "
                    f"model and the config's rank imply {list(shape)}"
                )
            files.expect(key, shape)

    def _check_vocabulary(self) -> None:
        spec = self._spec
        for key, entry in self._files.entries.items():
            named = spec.embedding_matrix in key or spec.lm_head in key
            table = named and "lora_" not in key and entry.shape[1:] == (spec.hidden_size,)
            if table and entry.shape[0] != spec.vocab_size:
                raise InputError(
                    f"{self._files.path(key)} has a vocabulary of {entry.shape[0]} in {key}, "
                    f"but the model has {spec.vocab_size}. Added tokens are not supported."
                )

    def _check_unchanged(self, key: str, base: TensorFiles | None) -> None:
        """With an adapter for the head, PEFT also saves the model's head and embedding."""
        name = key.removeprefix(_PREFIX).replace(".base_layer.", ".")
        table = name in (self._spec.embedding, self._spec.head_weight)
        if table and (base is None or _is_copy(self._files, key, base, name)):
            return
        raise InputError(
            f"{self._files.path(key)} holds {key}, which is not supported: only LoRA matrices of "
            "linear layers are."
        )


def _is_copy(files: TensorFiles, key: str, base: TensorFiles, name: str) -> bool:
    """Of a packed matrix, if each row is as near as packing it would have left it."""
    if name in base and same_values(files, key, base, name):
        return True
    if len(shape := files.entries[key].shape) != 2:
        return False
    matrix = Matrix(base, name.removesuffix(".weight"), shape[0], shape[1])
    try:
        stored = identify(matrix, Settings())
    except InputError:
        return False
    if not (encoding := stored.encoding):
        return False
    # Of a row's largest value. An 8-bit float has no more precision there than a 4-bit code.
    tolerance = 1.5 / 2 ** min(encoding.bits, 4 if encoding.codebook else 8)
    for rows, packed in read_packed(matrix, stored, torch.device("cpu")):
        copy = files.read(key, rows).float()
        errors = (packed.dequantize() - copy).square_().mean(1).sqrt_()
        if not (errors <= tolerance * copy.abs().amax(1) + _UNDERFLOW).all():
            return False
    return True


def _bare(name: str) -> str:
    """A multimodal model's text layers have other names in its text-only class."""
    return re.sub(r"^((model|language_model)\.)+", "", name)


def _top_module(name: str) -> str:
    return _bare(name.removeprefix(_PREFIX)).partition(".")[0]


def _other_model(problem: str) -> InputError:
    return InputError(f"{problem}. The adapter is for another model.")
