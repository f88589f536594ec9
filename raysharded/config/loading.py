"""The settings for loading a model, and for serving it."""

from __future__ import annotations

import json
import os
import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from raysharded.config.access import (
    ADMIN_KEY_VARIABLE,
    ANY_ORIGIN,
    KEY_VARIABLE,
    Keys,
    Origin,
    keys_in_environment,
)
from raysharded.config.files import PATH_SETTINGS, read_config
from raysharded.config.schema import (
    AdapterName,
    ContextLength,
    Count,
    Gibibytes,
    GibibytesOrZero,
    Location,
    Schema,
    existing_path,
    to_adapters,
)
from raysharded.config.training import FinetuneOptions

Method = Literal["nf4", "fp4", "int4", "int8", "none"]
RANDOM_FORMATS = (
    *("fp8", "fp8-row", "nvfp4", "mxfp4", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),
    *("Q2_K", "Q3_K", "Q4_K", "Q4_K_M", "Q5_K", "Q5_K_M", "Q6_K"),
    *("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
)
"""What `--quantize` can make only with random weights."""
ModelImpl = Literal["auto", "transformers"]
_Bandwidth = Annotated[float, Field(ge=1e-3, le=1e6)]


def _to_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item for item in re.split(r"\s*,\s*|\s+(?=[\d.])", value.strip()) if item]
    return [value] if isinstance(value, int | float) else value


def _from_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None


def _to_names(value: Any) -> Any:
    """A string is one name, commas and all."""
    return value if isinstance(value, list | tuple | None) else [value]


def _check_quantize(name: str) -> str:
    methods = ("auto", *get_args(Method))
    for known in (*methods, *RANDOM_FORMATS):
        if name.lower() == known.lower():
            return known
    raise ValueError(
        f"{name[:40]!r} is not one of {', '.join(methods)}; with --random-weights it may also be "
        f"{', '.join(RANDOM_FORMATS)}"
    )


def _check_bits(bits: int) -> int:
    if bits not in (0, 2, 3, 4, 8, 16):
        raise ValueError(f"{bits} is not one of 2, 3, 4, 8 and 16")
    return bits


class NamedAdapter(Schema):
    name: AdapterName
    path: Location


class LoadOptions(Schema):
    """Which model to load, and how to lay it over the devices."""

    model: Location = Field(
        description="a folder, a GGUF file, a Hugging Face hub id, owner/repo:TAG for one GGUF "
        "quantization on the hub, or a preset"
    )
    revision: Location | None = Field(
        None, description="a branch, tag or commit of a model on the hub; default: main"
    )
    weights: Location | None = Field(
        None, description="a weight file, folder or hub id, if the weights are not in --model"
    )
    tokenizer: Location | None = Field(
        None, description="a folder, GGUF file or hub id, if the tokenizer is not with the model"
    )
    mmproj: Location | None = Field(
        None,
        description="a GGUF model's projector for images; default: the mmproj file beside it",
    )
    chat_template: Location | None = Field(
        None, description="a Jinja file to use instead of the model's chat template"
    )
    model_impl: ModelImpl = Field(
        "auto", description="transformers runs its own layers even for a family that we implement"
    )
    hf_overrides: Annotated[dict[str, Any], BeforeValidator(_from_json)] = Field(
        default_factory=dict, description="a JSON object of settings to lay over config.json"
    )
    adapter: Annotated[dict[AdapterName, Location], BeforeValidator(to_adapters)] = Field(
        default_factory=dict, description="a PEFT LoRA adapter; repeatable"
    )
    quantize: Annotated[str, AfterValidator(_check_quantize)] | None = Field(
        None,
        description="quantize dense weights while loading: nf4, fp4, int4, int8 or none; with "
        "--random-weights also fp8, fp8-row, nvfp4, mxfp4 or a GGUF type such as Q4_K_M; default: "
        "auto, which takes the first of none, int8 and nf4 that fits (none when measuring "
        "perplexity)",
    )
    quantize_rest: Literal["int8", "none"] | None = Field(
        None,
        description="quantize the linear layers that the checkpoint or --quantize leaves in 16 "
        "bits, the LM head included; default: none",
    )
    group_size: Count = Field(128, description="weights per scale, for --quantize int4")
    wbits: Annotated[int, AfterValidator(_check_bits)] | None = Field(
        None, description="fail unless the checkpoint's weights have this many bits"
    )
    groupsize: Annotated[int, Field(ge=-1)] | None = Field(
        None, description="fail unless the checkpoint has this group size; -1 means no groups"
    )
    stages: Count | None = Field(
        None,
        description="number of pipeline stages; default: one per --gpu-memory or --layers value, "
        "else one per GPU, else 1",
    )
    layers: Annotated[tuple[Count, ...], BeforeValidator(_to_list)] | None = Field(
        None,
        min_length=1,
        description="number of layers on each stage; default: the planner's split",
    )
    gpus: Annotated[tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(_to_list)] | None = (
        Field(
            None, min_length=1, description="indices of the visible GPUs to use, in pipeline order"
        )
    )
    num_gpus: Annotated[int, Field(ge=0, le=1024)] | None = Field(
        None,
        description="number of GPUs to reserve, waiting for them if needed; 0 runs on CPUs; "
        "default: one per stage, up to the number that exist",
    )
    gpu_memory: Annotated[tuple[Gibibytes, ...], BeforeValidator(_to_list)] | None = Field(
        None,
        min_length=1,
        description="memory budget of each stage, in GiB unless a unit is given; default: all "
        "free memory",
    )
    cpu_memory: Annotated[tuple[GibibytesOrZero, ...], BeforeValidator(_to_list)] | None = Field(
        None,
        min_length=1,
        description="host memory for a mixture's experts that do not fit, for every stage or for "
        "each, in GiB unless a unit is given; 0 turns offloading off; a dense model puts its last "
        "layers on a CPU stage of this size; default: a mixture's stages share 0.7 of their node's "
        "available memory",
    )
    bandwidth: Annotated[tuple[_Bandwidth, ...], BeforeValidator(_to_list)] | None = Field(
        None,
        min_length=1,
        description="memory bandwidth in GB/s, of all devices or of each stage's, for the split "
        "and the predicted speed; default: as rated",
    )
    max_context: ContextLength | None = Field(
        None,
        description="context length, prompt plus output, such as 4096 or 32k; default: the longest "
        "that fits",
    )
    kv_memory: Gibibytes | None = Field(None, description="maximum size of each stage's KV cache")
    kv_dtype: Literal["auto", "int8"] = Field(
        "auto",
        description="data type of the KV cache; auto follows --dtype, and int8 holds nearly twice "
        "as many tokens",
    )
    max_adapters: Annotated[int, Field(ge=0)] | None = Field(
        None,
        description="reserve memory for this many adapters loaded at run time; default: 3, if "
        "they fit, or 1 with --max-expert-lora-rank",
    )
    max_lora_rank: Count = Field(
        16, description="LoRA rank that --max-adapters reserves memory for"
    )
    max_expert_lora_rank: Count | None = Field(
        None,
        description="LoRA rank that --max-adapters reserves memory for on a mixture's experts; "
        "default: none",
    )
    dtype: Literal["float32", "bfloat16", "float16"] | None = Field(
        None,
        description="data type of activations; default: the fastest that is safe on the device",
    )
    random_weights: bool = Field(
        False, description="use random weights of the model's shapes, for benchmarks"
    )
    address: Location | None = Field(
        None,
        description="address of a Ray cluster to join; default: RAY_ADDRESS, else start an "
        "embedded cluster",
    )
    transport: Literal["auto", "object-store"] = Field(
        "auto",
        description="how activations pass between stages; auto uses direct sockets and shared "
        "memory, and object-store always uses Ray",
    )
    max_batch: Annotated[int, Field(ge=1, le=1024)] | None = Field(
        None, description="maximum requests in one step; default: 16 to 256, as memory allows"
    )
    step_tokens: Annotated[int, Field(ge=1, le=16384)] | None = Field(
        None,
        description="maximum tokens in one step, which is the chunk size of chunked prefill; "
        "default: chosen to fit the memory",
    )
    kernels: Literal["auto", "torch"] = Field(
        "auto", description="torch forces the plain PyTorch kernels that older GPUs use"
    )
    cuda_graphs: bool = Field(True, description="replay decode steps as CUDA graphs")
    prefix_cache: bool = Field(
        True, description="prefix caching: reuse the KV cache of a shared prefix"
    )
    vision: bool = Field(
        True,
        description="load the vision tower, to take images; default: if memory allows",
    )
    speculate: Annotated[int, Field(ge=0, le=15)] | None = Field(
        None,
        description="speculative decoding: maximum draft tokens per step, or 0 for none; default: "
        "3 from the model's MTP layer, 4 from --draft-model, else 7 from n-grams (0 in bench)",
    )
    draft_model: Location | None = Field(
        None,
        description="a folder, GGUF file or hub id of a small model with the same tokenizer, which "
        "proposes the draft tokens",
    )
    step_timeout: Annotated[float, Field(gt=0, le=86400)] | None = Field(
        None,
        description="seconds before a stage that does not respond is replaced; default: 120, on "
        "CPUs 600",
    )
    placement_timeout: float = Field(
        60, ge=0, le=86400, description="seconds to wait for the cluster to provide the GPUs"
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.weights and self.random_weights:
            raise ValueError("--random-weights and --weights exclude each other")
        if self.quantize in RANDOM_FORMATS and not self.random_weights:
            raise ValueError(
                f"--quantize {self.quantize} needs --random-weights. To run real weights in that "
                "format, give a checkpoint that has it and leave --quantize out"
            )
        budgets = len(self.gpu_memory or ())
        if budgets and self.stages and budgets != self.stages:
            raise ValueError(
                f"--gpu-memory takes one budget per stage: got {budgets} for {self.stages} stages"
            )
        if self.gpus and len(set(self.gpus)) < len(self.gpus):
            raise ValueError("--gpus names a GPU twice; to share GPUs, raise --stages")
        if self.gpus and self.num_gpus is not None:
            raise ValueError("--gpus and --num-gpus exclude each other")
        named, stages = len(self.gpus or ()), self.stage_count(0)
        if self.layers and len(self.layers) != stages + self.states_cpu_stage:
            raise ValueError(
                f"--layers takes one count per stage: got {len(self.layers)} for {stages} stage(s)"
            )
        if named > stages * self.copies:
            raise ValueError(f"--gpus names {named} GPUs for only {stages * self.copies} stage(s)")
        if (self.num_gpus or 0) > stages:
            raise ValueError(f"--num-gpus asks for {self.num_gpus} GPUs for only {stages} stage(s)")
        return self

    @property
    def copies(self) -> int:
        """The most pipelines that run side by side."""
        return 1

    @property
    def expects_adapters(self) -> bool:
        """Whether adapters may be loaded later."""
        return False

    @property
    def stated_adapters(self) -> int | None:
        """How many adapters a plan must keep room for. None leaves it to the planner."""
        return 1 if self.max_adapters is None and self.max_expert_lora_rank else self.max_adapters

    @property
    def states_cpu_stage(self) -> bool:
        """Whether --layers has a count for a CPU stage, after one for each of the GPUs' stages."""
        has_budget = bool(self.cpu_memory and self.cpu_memory[-1]) and self.num_gpus != 0
        return has_budget and len(self.layers or ()) == self.stage_count(0) + 1

    @property
    def chooses_gpus(self) -> bool:
        """Whether it is left open which GPUs are used, and how many."""
        stated = self.gpus or self.stages or self.gpu_memory or self.layers
        return not stated and self.num_gpus is None and len(self.cpu_memory or ()) <= 1

    def with_absolute_paths(self) -> Self:
        """For a process that may have another working directory."""

        def absolute(name: str) -> str:
            return str(existing_path(name) or name)

        paths = {name: absolute(path) for name, path in self if name in PATH_SETTINGS and path}
        if self.adapter:
            adapters = {name: absolute(path) for name, path in self.adapter.items()}
            return self.model_copy(update=paths | {"adapter": adapters})
        return self.model_copy(update=paths)

    def speculating_only_if_asked(self) -> Self:
        is_asked = self.speculate is not None or self.draft_model
        return self if is_asked else self.model_copy(update={"speculate": 0})

    def step_seconds(self, device_kind: str) -> float:
        return self.step_timeout or (600 if device_kind == "cpu" else 120)

    def stage_count(self, gpus: int) -> int:
        """Of one pipeline, where all of them together have that many GPUs."""
        if self.num_gpus is None:
            own = (len(self.gpus or ()) or gpus) // self.copies
        else:
            own = self.num_gpus
        return self.stages or len(self.gpu_memory or self.layers or ()) or own or 1

    @classmethod
    def resolve(cls, config: str | os.PathLike[str] | None = None, **given: Any) -> Self:
        """Lay the given settings over those of a YAML file. None counts as not given."""
        # One file serves every command, so `generate` passes over what only the others read.
        known = ServeOptions.model_fields.keys() | FinetuneOptions.model_fields.keys()
        foreign = known - cls.model_fields.keys()
        values = {name: value for name, value in read_config(config).items() if name not in foreign}
        if given.get("weights") is not None:
            values.pop("random_weights", None)
        return cls(**values | {name: value for name, value in given.items() if value is not None})


class ServeOptions(LoadOptions):
    host: Location = Field("127.0.0.1", description="address to listen on")
    port: int = Field(8000, ge=1, le=65535, description="HTTP port")
    grpc_port: int = Field(9000, ge=1, le=65535, description="gRPC port")
    served_name: Annotated[tuple[Location, ...] | None, BeforeValidator(_to_names)] = Field(
        None, description="the model's names in the API, the main one first; default: --model"
    )
    api_key: Keys = Field(
        default_factory=lambda: keys_in_environment("api_key"),
        repr=False,
        description=f"a key that clients must send; repeatable; default: {KEY_VARIABLE}, else none",
    )
    admin_key: Keys = Field(
        default_factory=lambda: keys_in_environment("admin_key"),
        repr=False,
        description="a key that may also train, load and unload adapters; repeatable; default: "
        f"{ADMIN_KEY_VARIABLE}, else the --api-key if there is only one",
    )
    cors_origins: Annotated[tuple[Origin, ...], BeforeValidator(_to_list)] = Field(
        (),
        description="origins of web pages that may call the server, such as "
        "https://chat.example.com; * admits all, and needs a key",
    )
    max_queue: Count = Field(
        1024, description="maximum waiting requests; further ones get HTTP 429"
    )
    adapter_root: Location | None = Field(
        None,
        description="folder in which clients may load and train adapters; also lets them unload "
        "any adapter",
    )
    drain_timeout: float = Field(
        60, ge=0, le=86400, description="seconds that running requests get to finish after SIGTERM"
    )
    allowed_hosts: Annotated[tuple[Location, ...], BeforeValidator(_to_list)] = Field(
        (), description="extra host names that clients may use, such as a reverse proxy's"
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="the lowest level that is logged"
    )
    replicas: Annotated[int, Field(ge=1, le=256)] = Field(
        1, description="number of copies of the model (data parallelism)"
    )
    max_replicas: Annotated[int, Field(ge=1, le=256)] | None = Field(
        None, description="autoscale up to this many replicas; default: --replicas"
    )
    target_requests: Count = Field(
        64,
        description="autoscaling adds a replica above this many running and waiting requests per "
        "replica",
    )

    @property
    def copies(self) -> int:
        return self.max_replicas or self.replicas

    @property
    def expects_adapters(self) -> bool:
        return self.adapter_root is not None

    @property
    def names(self) -> tuple[str, ...]:
        """The base model's."""
        return tuple(dict.fromkeys(self.served_name or [self.model]))

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def all_keys(self) -> tuple[str, ...]:
        """All that open the server."""
        return tuple(dict.fromkeys([*(self.api_key or ()), *(self.admin_key or ())]))

    @property
    def admin_keys(self) -> tuple[str, ...]:
        """A lone key has every right. Of several, none has unless it is named as an admin's."""
        return self.admin_key or (self.all_keys if len(self.all_keys) == 1 else ())

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name in self.names:
            if name in self.adapter:
                raise ValueError(f"the model and an adapter are both called {name!r}; use NAME=DIR")
        if ANY_ORIGIN in self.cors_origins and not self.all_keys:
            raise ValueError(
                "--cors-origins * would let every web page use this server. Name the origins, or "
                f"set {KEY_VARIABLE}"
            )
        if self.copies < self.replicas:
            raise ValueError(f"--max-replicas {self.copies} is below --replicas {self.replicas}")
        if self.port == self.grpc_port and "grpc_port" in self.model_fields_set:
            raise ValueError(f"--port and --grpc-port are both {self.port}")
        return self
