from collections.abc import Iterable as _Iterable
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar

from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper

DESCRIPTOR: _descriptor.FileDescriptor

class FinishReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FINISH_REASON_UNSPECIFIED: _ClassVar[FinishReason]
    FINISH_REASON_STOP: _ClassVar[FinishReason]
    FINISH_REASON_LENGTH: _ClassVar[FinishReason]
    FINISH_REASON_TOOL_CALLS: _ClassVar[FinishReason]

FINISH_REASON_UNSPECIFIED: FinishReason
FINISH_REASON_STOP: FinishReason
FINISH_REASON_LENGTH: FinishReason
FINISH_REASON_TOOL_CALLS: FinishReason

class GenerateRequest(_message.Message):
    __slots__ = (
        "cache_salt",
        "continue_final_message",
        "json_schema",
        "messages",
        "model",
        "omit_special_tokens",
        "prompt",
        "prompt_token_ids",
        "sampling",
        "strict_schema",
    )
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    JSON_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    STRICT_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    OMIT_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CONTINUE_FINAL_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    model: str
    prompt: str
    prompt_token_ids: _containers.RepeatedScalarFieldContainer[int]
    messages: _containers.RepeatedCompositeFieldContainer[Message]
    sampling: Sampling
    json_schema: str
    strict_schema: bool
    omit_special_tokens: bool
    continue_final_message: bool
    cache_salt: str
    def __init__(
        self,
        model: str | None = ...,
        prompt: str | None = ...,
        prompt_token_ids: _Iterable[int] | None = ...,
        messages: _Iterable[Message | _Mapping] | None = ...,
        sampling: Sampling | _Mapping | None = ...,
        json_schema: str | None = ...,
        strict_schema: bool | None = ...,
        omit_special_tokens: bool | None = ...,
        continue_final_message: bool | None = ...,
        cache_salt: str | None = ...,
    ) -> None: ...

class ChatRequest(_message.Message):
    __slots__ = (
        "allowed_tools",
        "cache_salt",
        "continue_final_message",
        "json_schema",
        "messages",
        "model",
        "parallel_tool_calls",
        "reasoning_effort",
        "sampling",
        "strict_schema",
        "thinking_token_budget",
        "tool_choice",
        "tools",
    )
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    TOOL_CHOICE_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOOLS_FIELD_NUMBER: _ClassVar[int]
    PARALLEL_TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    REASONING_EFFORT_FIELD_NUMBER: _ClassVar[int]
    THINKING_TOKEN_BUDGET_FIELD_NUMBER: _ClassVar[int]
    JSON_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    STRICT_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    CONTINUE_FINAL_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    model: str
    messages: _containers.RepeatedCompositeFieldContainer[Message]
    sampling: Sampling
    tools: _containers.RepeatedCompositeFieldContainer[Tool]
    tool_choice: str
    allowed_tools: _containers.RepeatedScalarFieldContainer[str]
    parallel_tool_calls: bool
    reasoning_effort: str
    thinking_token_budget: int
    json_schema: str
    strict_schema: bool
    continue_final_message: bool
    cache_salt: str
    def __init__(
        self,
        model: str | None = ...,
        messages: _Iterable[Message | _Mapping] | None = ...,
        sampling: Sampling | _Mapping | None = ...,
        tools: _Iterable[Tool | _Mapping] | None = ...,
        tool_choice: str | None = ...,
        allowed_tools: _Iterable[str] | None = ...,
        parallel_tool_calls: bool | None = ...,
        reasoning_effort: str | None = ...,
        thinking_token_budget: int | None = ...,
        json_schema: str | None = ...,
        strict_schema: bool | None = ...,
        continue_final_message: bool | None = ...,
        cache_salt: str | None = ...,
    ) -> None: ...

class Tool(_message.Message):
    __slots__ = ("description", "name", "parameters", "strict")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    STRICT_FIELD_NUMBER: _ClassVar[int]
    name: str
    description: str
    parameters: str
    strict: bool
    def __init__(
        self,
        name: str | None = ...,
        description: str | None = ...,
        parameters: str | None = ...,
        strict: bool | None = ...,
    ) -> None: ...

class ToolCall(_message.Message):
    __slots__ = ("arguments", "id", "name")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    arguments: str
    def __init__(
        self, id: str | None = ..., name: str | None = ..., arguments: str | None = ...
    ) -> None: ...

class ChatResponse(_message.Message):
    __slots__ = ("finish_reason", "logprobs", "message", "token_ids", "usage")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    message: Message
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedCompositeFieldContainer[Logprob]
    finish_reason: FinishReason
    usage: Usage
    def __init__(
        self,
        message: Message | _Mapping | None = ...,
        token_ids: _Iterable[int] | None = ...,
        logprobs: _Iterable[Logprob | _Mapping] | None = ...,
        finish_reason: FinishReason | str | None = ...,
        usage: Usage | _Mapping | None = ...,
    ) -> None: ...

class Message(_message.Message):
    __slots__ = ("content", "images", "reasoning", "role", "tool_call_id", "tool_calls")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALL_ID_FIELD_NUMBER: _ClassVar[int]
    role: str
    content: str
    images: _containers.RepeatedScalarFieldContainer[bytes]
    reasoning: str
    tool_calls: _containers.RepeatedCompositeFieldContainer[ToolCall]
    tool_call_id: str
    def __init__(
        self,
        role: str | None = ...,
        content: str | None = ...,
        images: _Iterable[bytes] | None = ...,
        reasoning: str | None = ...,
        tool_calls: _Iterable[ToolCall | _Mapping] | None = ...,
        tool_call_id: str | None = ...,
    ) -> None: ...

class Sampling(_message.Message):
    __slots__ = (
        "frequency_penalty",
        "ignore_eos",
        "logit_bias",
        "logprobs",
        "max_tokens",
        "min_p",
        "min_tokens",
        "presence_penalty",
        "repetition_penalty",
        "seed",
        "stop",
        "stop_token_ids",
        "temperature",
        "top_k",
        "top_p",
    )
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: int | None = ..., value: float | None = ...) -> None: ...

    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    min_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int
    stop: _containers.RepeatedScalarFieldContainer[str]
    ignore_eos: bool
    logprobs: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(
        self,
        max_tokens: int | None = ...,
        min_tokens: int | None = ...,
        temperature: float | None = ...,
        top_p: float | None = ...,
        top_k: int | None = ...,
        min_p: float | None = ...,
        seed: int | None = ...,
        stop: _Iterable[str] | None = ...,
        ignore_eos: bool | None = ...,
        logprobs: int | None = ...,
        repetition_penalty: float | None = ...,
        presence_penalty: float | None = ...,
        frequency_penalty: float | None = ...,
        logit_bias: _Mapping[int, float] | None = ...,
        stop_token_ids: _Iterable[int] | None = ...,
    ) -> None: ...

class GenerateResponse(_message.Message):
    __slots__ = ("finish_reason", "logprobs", "text", "token_ids", "usage")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    text: str
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedCompositeFieldContainer[Logprob]
    finish_reason: FinishReason
    usage: Usage
    def __init__(
        self,
        text: str | None = ...,
        token_ids: _Iterable[int] | None = ...,
        logprobs: _Iterable[Logprob | _Mapping] | None = ...,
        finish_reason: FinishReason | str | None = ...,
        usage: Usage | _Mapping | None = ...,
    ) -> None: ...

class Logprob(_message.Message):
    __slots__ = ("logprob", "top")
    class TopEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: int | None = ..., value: float | None = ...) -> None: ...

    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    logprob: float
    top: _containers.ScalarMap[int, float]
    def __init__(
        self, logprob: float | None = ..., top: _Mapping[int, float] | None = ...
    ) -> None: ...

class Usage(_message.Message):
    __slots__ = ("cached_tokens", "completion_tokens", "prompt_tokens", "reasoning_tokens")
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COMPLETION_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REASONING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int
    def __init__(
        self,
        prompt_tokens: int | None = ...,
        completion_tokens: int | None = ...,
        cached_tokens: int | None = ...,
        reasoning_tokens: int | None = ...,
    ) -> None: ...

class TokenizeRequest(_message.Message):
    __slots__ = ("model", "omit_special_tokens", "text")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    OMIT_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    model: str
    text: str
    omit_special_tokens: bool
    def __init__(
        self,
        model: str | None = ...,
        text: str | None = ...,
        omit_special_tokens: bool | None = ...,
    ) -> None: ...

class TokenizeResponse(_message.Message):
    __slots__ = ("token_ids",)
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, token_ids: _Iterable[int] | None = ...) -> None: ...

class ListModelsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListModelsResponse(_message.Message):
    __slots__ = ("models",)
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[Model]
    def __init__(self, models: _Iterable[Model | _Mapping] | None = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("id", "max_context", "parent")
    ID_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    MAX_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    id: str
    parent: str
    max_context: int
    def __init__(
        self, id: str | None = ..., parent: str | None = ..., max_context: int | None = ...
    ) -> None: ...
