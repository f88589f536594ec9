"""The one schema behind the flags, the YAML files, the Serve arguments and the Python keywords."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from raysharded.errors import InputError, SettingError, summary

GIB = 2**30
CONFIG_VERSION = 1
MAX_LOGPROBS = 20
KEY_VARIABLE = "RAYSHARDED_API_KEY"
PATH_SETTINGS = frozenset(("model", "weights", "tokenizer", "adapter_root"))

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|(b))?", re.IGNORECASE)


def _to_gib(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = _SIZE.fullmatch(value.strip())
    if match is None:
        raise ValueError(f"{value!r} is not a size; write it like 10, 9.5GiB or 3500MiB")
    number, prefix, binary, plain_bytes = match.groups()
    if prefix:
        return (
            float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1) / GIB
        )
    return float(number) / GIB if plain_bytes else float(number)


def _to_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item for item in re.split(r"\s*,\s*|\s+(?=[\d.])", value.strip()) if item]
    return [value] if isinstance(value, int | float) else value


def _to_stops(value: Any) -> Any:
    return () if value is None else (value,) if isinstance(value, str) else value


def _to_biases(value: Any) -> Any:
    """From a flag's `ID=BIAS,ID=BIAS`."""
    if isinstance(value, str):
        return dict(item.partition("=")[::2] for item in value.split(","))
    return value


def _to_key(value: Any) -> Any:
    """Errors must not quote it. A file that holds a secret often ends with a newline."""
    if value is None:
        return None
    if not isinstance(value, str):
        raise ValueError("must be text; in YAML, put it in quotes")
    if not re.fullmatch(r"[!-~]+", key := value.strip()):
        raise ValueError(f"is empty, or not ASCII without spaces; it may come from {KEY_VARIABLE}")
    return key


def _to_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check_bits(bits: int) -> int:
    if bits not in (0, 2, 3, 4, 8, 16):
        raise ValueError(f"{bits} is not one of 2, 3, 4, 8 and 16")
    return bits


def _check_adapter_name(name: str) -> str:
    if not (0 < len(name) <= 200 and name.isprintable()):
        raise ValueError(f"{name[:40]!r} is not a name of 1 to 200 printable characters")
    return name


def _to_adapters(value: Any, beside: Path | None = None) -> Any:
    """From `DIR` or `NAME=DIR`, or a list of those. A bare folder gives its own name."""
    if isinstance(value, str | os.PathLike):
        value = [value]
    if not isinstance(value, list | tuple):
        return value
    adapters: dict[str, str] = {}
    for item in map(str, value):
        name, separator, where = item.partition("=")
        if not separator or "/" in name or existing_path(item, beside):
            name, where = Path(os.path.normpath(existing_path(item, beside) or item)).name, item
        if adapters.setdefault(name, where) != where:
            raise ValueError(f"two adapters are called {name!r}; name them as NAME=DIR")
    return adapters


AdapterName = Annotated[str, AfterValidator(_check_adapter_name)]
Gibibytes = Annotated[float, Field(gt=0, le=2**20), BeforeValidator(_to_gib)]
Location = Annotated[str, Field(min_length=1), BeforeValidator(_to_text)]
Count = Annotated[int, Field(ge=1)]
Method = Literal["nf4", "fp4", "int4", "int8", "none"]


def existing_path(name: str | os.PathLike[str], beside: Path | None = None) -> Path | None:
    """The absolute path, or None for a name that is absent or could be no path at all."""
    try:
        path = (beside or Path()) / Path(name).expanduser()
        return path.absolute() if path.exists() else None
    except (OSError, RuntimeError, ValueError):
        return None


class Schema(BaseModel):
    """Immutable settings whose validation errors read as one short message."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        for name, field in type(self).model_fields.items():
            # YAML reads `yes` as True, which would pass for the number 1.
            if isinstance(values.get(name), bool) and field.annotation is not bool:
                raise setting_error(name, f"{name}: takes a value, not {values[name]}")
        try:
            super().__init__(**values)
        except ValidationError as error:
            problems = error.errors()[:3]
            first = next((str(part)[:80] for part in problems[0]["loc"]), None)
            raise setting_error(first, "; ".join(map(_describe, problems))) from None


def setting_error(name: str | None, message: str) -> SettingError:
    error = SettingError(message)
    error.setting = name
    return error


def _describe(problem: Any) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return message
    name = str(problem["loc"][0])[:80]
    if problem["type"] == "extra_forbidden":
        return f"{name!r} is not a known setting"
    if problem["type"] == "missing":
        return f"{name} is required"
    if isinstance(problem.get("ctx", {}).get("error"), SettingError):  # In a list's entry.
        name += "".join(f"[{i}]" for i in takewhile(lambda i: type(i) is int, problem["loc"][1:]))
    if problem["type"] == "value_error":
        return f"{name}: {message}"
    return f"{name}: {message[0].lower()}{message[1:]} (got {repr(problem['input'])[:60]})"


class Sampling(Schema):
    """How one request chooses its tokens and when it ends."""

    max_tokens: Count | None = Field(256, description="most new tokens; the context also ends it")
    min_tokens: int = Field(0, ge=0, description="no end token is chosen before this many")
    temperature: float = Field(1.0, ge=0, description="0 is greedy")
    top_p: float = Field(1.0, gt=0, le=1, description="keep the likeliest tokens up to this mass")
    top_k: int = Field(0, ge=-1, description="keep this many tokens; 0 or -1 keeps all")
    min_p: float = Field(0.0, ge=0, le=1, description="drop tokens below this share of the best")
    seed: int | None = Field(None, description="makes sampling repeatable")
    stop: Annotated[
        tuple[Annotated[str, Field(min_length=1, max_length=1024)], ...],
        BeforeValidator(_to_stops),
    ] = Field((), max_length=64, description="end before any of these strings")
    ignore_eos: bool = Field(False, description="go on past the model's end tokens")
    logprobs: int | None = Field(
        None, ge=0, le=MAX_LOGPROBS, description="report log-probabilities, with N alternatives"
    )
    repetition_penalty: float = Field(
        1.0, ge=1e-3, le=1e3, description="scales down tokens in the prompt or the output"
    )
    presence_penalty: float = Field(
        0.0, ge=-2, le=2, description="subtracted from tokens in the output"
    )
    frequency_penalty: float = Field(
        0.0, ge=-2, le=2, description="subtracted for each time a token is in the output"
    )
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_to_biases)
    ] = Field(default_factory=dict, max_length=1024, description="added to these tokens' logits")


class NamedAdapter(Schema):
    name: AdapterName
    path: Location


class LoadOptions(Schema):
    """Which model to load, and how to lay it over the devices."""

    model: Location = Field(description="a folder, a hub id, or a preset of llmtune or falcontune")
    weights: Location | None = Field(
        None, description="a weight file, folder or hub id, if the weights are not in --model"
    )
    tokenizer: Location | None = Field(
        None, description="a folder or a hub id, if the tokenizer is not with the model"
    )
    adapter: Annotated[dict[AdapterName, Location], BeforeValidator(_to_adapters)] = Field(
        default_factory=dict, description="a PEFT LoRA adapter; repeatable"
    )
    quantize: Method | None = Field(
        None, description="for dense weights; default: nf4, but none where perplexity is measured"
    )
    group_size: Count = Field(128, description="inputs that share a scale, for int4")
    wbits: Annotated[int, AfterValidator(_check_bits)] | None = Field(
        None, description="refuse weights of any other number of bits"
    )
    groupsize: Annotated[int, Field(ge=-1)] | None = Field(
        None, description="refuse weights of any other group size; -1 for no groups"
    )
    stages: Count | None = Field(None, description="default: one per budget, else per GPU, else 1")
    gpus: Annotated[tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(_to_list)] | None = (
        Field(None, min_length=1, description="which visible GPUs, in pipeline order")
    )
    gpu_memory: Annotated[tuple[Gibibytes, ...], BeforeValidator(_to_list)] | None = Field(
        None, min_length=1, description="one budget per stage, in GiB unless a unit is given"
    )
    max_context: Annotated[int, Field(ge=2)] | None = Field(
        None, description="tokens per request; default: the longest that fits"
    )
    kv_memory: Gibibytes | None = Field(None, description="caps each stage's KV pool")
    max_adapters: Annotated[int, Field(ge=0)] | None = Field(
        None,
        description="adapters loaded later that the plan keeps room for; default: 3, if they fit",
    )
    max_lora_rank: Count = Field(16, description="rank of those adapters")
    dtype: Literal["float32", "bfloat16", "float16"] | None = Field(
        None, description="of activations; default: the fastest that is safe on the device"
    )
    random_weights: bool = Field(False, description="real shapes with random values")
    address: Location | None = Field(
        None, description="a Ray cluster; default: RAY_ADDRESS, else an embedded one"
    )
    transport: Literal["auto", "object-store"] = Field(
        "auto", description="how activations travel; auto chooses the object store"
    )
    max_batch: Annotated[int, Field(ge=1, le=1024)] | None = Field(
        None, description="most requests in one step; default: 64, or 16 if memory is short"
    )
    step_tokens: Annotated[int, Field(ge=1, le=16384)] | None = Field(
        None, description="most tokens in one step, so the prefill chunk; default: by memory"
    )
    kernels: Literal["auto", "torch"] = Field(
        "auto", description="torch forces the plain PyTorch kernels that older GPUs use"
    )
    cuda_graphs: bool = Field(True, description="replay decode steps as CUDA graphs")
    prefix_cache: bool = Field(True, description="share KV between prompts that begin alike")
    step_timeout: float = Field(
        600, gt=0, le=86400, description="seconds after which a silent stage counts as dead"
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.weights and self.random_weights:
            raise ValueError("--random-weights and --weights exclude each other")
        budgets = len(self.gpu_memory or ())
        if budgets and self.stages and budgets != self.stages:
            raise ValueError(
                f"--gpu-memory takes one budget per stage: got {budgets} for {self.stages} stages"
            )
        if self.gpus and len(set(self.gpus)) < len(self.gpus):
            raise ValueError("--gpus names a GPU twice; to share GPUs, raise --stages")
        if self.gpus and len(self.gpus) > (stages := self.stage_count(len(self.gpus))):
            raise ValueError(f"--gpus names {len(self.gpus)} GPUs for only {stages} stage(s)")
        return self

    def stage_count(self, gpus: int) -> int:
        return self.stages or len(self.gpu_memory or ()) or gpus or 1

    @classmethod
    def resolve(cls, config: str | os.PathLike[str] | None = None, **given: Any) -> Self:
        """Lay the given settings over those of a YAML file. None counts as not given."""
        stored = _read_config(existing_path(config) or Path(config)) if config is not None else {}
        # One file serves every command, so `generate` passes over what only `serve` reads.
        foreign = ServeOptions.model_fields.keys() - cls.model_fields.keys()
        values = {name: value for name, value in stored.items() if name not in foreign}
        if given.get("weights") is not None:
            values.pop("random_weights", None)
        return cls(**values | {name: value for name, value in given.items() if value is not None})


class ServeOptions(LoadOptions):
    host: Location = Field("127.0.0.1", description="address to listen on")
    port: int = Field(8000, ge=1, le=65535, description="HTTP port")
    grpc_port: int = Field(9000, ge=1, le=65535, description="gRPC port")
    served_name: Location | None = Field(None, description="name in requests; default: --model")
    api_key: Annotated[str | None, BeforeValidator(_to_key)] = Field(
        default_factory=lambda: os.environ.get(KEY_VARIABLE),
        validate_default=True,
        repr=False,
        description=f"clients must send it as a bearer token; default: {KEY_VARIABLE}, else none",
    )
    max_queue: Count = Field(1024, description="with this many waiting, requests are refused")
    adapter_root: Location | None = Field(
        None, description="lets clients load adapters from this folder, and unload any"
    )
    drain_timeout: float = Field(
        60, ge=0, le=86400, description="seconds that requests under way get after SIGTERM"
    )

    @property
    def name(self) -> str:
        return self.served_name or self.model

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if self.name in self.adapter:
            raise ValueError(
                f"the model and an adapter are both called {self.name!r}; use NAME=DIR"
            )
        if self.port == self.grpc_port and "grpc_port" in self.model_fields_set:
            raise ValueError(f"--port and --grpc-port are both {self.port}")
        return self


def _read_config(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, the parser honours a byte-order mark, UTF-16's too.
        stored = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {summary(error)}") from None
    if not isinstance(stored, dict | None):
        raise InputError(f"{path} must hold settings by name, such as 'stages: 2'.")
    values = {str(k).replace("-", "_"): v for k, v in (stored or {}).items() if v is not None}
    version = values.pop("version", CONFIG_VERSION)
    if str(version) != str(CONFIG_VERSION):
        raise InputError(f"{path} has version {version!r}; this release reads {CONFIG_VERSION}.")
    for name in values.keys() & PATH_SETTINGS:
        values[name] = _beside(path, values[name])
    with suppress(ValueError):  # The schema reports it.
        if isinstance(adapters := _to_adapters(values.get("adapter"), path.parent), dict):
            values["adapter"] = {name: _beside(path, where) for name, where in adapters.items()}
    return values


def _beside(config: Path, written: Any) -> Any:
    found = written and isinstance(written, str) and existing_path(written, config.parent)
    return str(found) if found else written
