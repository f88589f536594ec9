"""What all requests to generate have in common."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, StrictStr

from raysharded.chat.messages import ChatRequest, Json
from raysharded.chat.prompt import AnswerFormat, read_chat
from raysharded.config import Sampling, setting_error
from raysharded.config.bodies import OpenBody
from raysharded.engine.grammar import Constraint
from raysharded.serving.parsing.bodies import Models
from raysharded.tokenization.images import PromptImage

MAX_PROMPT_TOKENS = 2**24
"""Summed over a request's answers, since each holds its prompt."""

CacheSalt = Annotated[StrictStr, Field(max_length=1024)]


class GeneratingRequest(OpenBody):
    """The fields that every HTTP API has."""

    model: StrictStr | None = None
    stream: bool = False
    cache_salt: CacheSalt = ""

    def __init__(self, /, **values: Any) -> None:
        own = type(self).model_fields
        refuse_unsupported(values, {k: v for k, v in _FOREIGN.items() if k not in own})
        super().__init__(**values)


@dataclass(frozen=True, kw_only=True)
class Parsed:
    """A request to generate, checked and tokenized."""

    model: str
    """As the client named it."""
    adapter: str | None
    prompts: list[array[int]]
    sampling: Sampling
    n: int = 1
    stream: bool = False
    cache_salt: str = ""
    constraint: Constraint | None = None
    continues_text: bool = True
    images: tuple[PromptImage, ...] = ()
    answer_format: AnswerFormat | None = None

    def __post_init__(self) -> None:
        if sum(map(len, self.prompts)) * self.n > MAX_PROMPT_TOKENS:
            raise setting_error("n", f"Prompt tokens times n is over {MAX_PROMPT_TOKENS}.")


def common_fields(models: Models, request: GeneratingRequest) -> Json:
    """Of a `Parsed`."""
    return {
        "model": request.model or models.base,
        "adapter": models.find(request.model)[0],
        "stream": request.stream,
        "cache_salt": request.cache_salt,
    }


def chat_fields(models: Models, request: GeneratingRequest, chat: ChatRequest) -> Json:
    """Of a `Parsed`: all that a chat needs but `sampling`."""
    prompt = read_chat(models.find(request.model)[1], chat)
    return common_fields(models, request) | {
        "prompts": [array("i", prompt.tokens)],
        "constraint": prompt.constraint,
        "continues_text": prompt.continues_text,
        "images": prompt.images,
        "answer_format": prompt.answer_format,
    }


def refuse_unsupported(fields: Json, neutral_values: Json) -> None:
    """Remove fields that would change the answer, unless they have the value that does not."""
    for name, neutral in neutral_values.items():
        if (value := fields.pop(name, neutral)) != neutral and value not in ("", [], {}):
            raise setting_error(name, f"{name} is not supported; leave it out.")


def take_sampling(fields: Json, default_max_tokens: int | None) -> Sampling:
    """Remove the sampling settings from `fields`. Every API takes them all, by these names."""
    chosen = {name: fields.pop(name) for name in Sampling.model_fields if name in fields}
    # What clients send to mean nothing, or to mean greedy.
    if chosen.get("logprobs") is False:
        del chosen["logprobs"]
    if isinstance(stop := chosen.get("stop"), str | list):
        chosen["stop"] = [one for one in ([stop] if isinstance(stop, str) else stop) if one != ""]
    if chosen.get("top_p") == 0:
        chosen |= {"top_p": 1, "top_k": 1}
    return Sampling(**{"max_tokens": default_max_tokens} | chosen)


# Fields that would change the answer, each with the value that would not. An API may have some.
_FOREIGN: Json = {
    # Those of the other APIs.
    **dict.fromkeys(("messages", "input", "system", "instructions", "tools", "stop_sequences")),
    **dict.fromkeys(("max_output_tokens", "max_completion_tokens", "response_format", "text")),
    **dict.fromkeys(("output_config", "reasoning_effort", "reasoning", "thinking")),
    **dict.fromkeys(("thinking_token_budget", "enable_thinking", "chat_template_kwargs")),
    **dict.fromkeys(("echo", "continue_final_message"), False),
    "n": 1,
    # The extensions of vLLM, SGLang, llama.cpp and others.
    **dict.fromkeys(("max_new_tokens", "thinking_budget")),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar")),
    **dict.fromkeys(("structured_outputs", "grammar", "json_schema", "regex", "ebnf")),
    **dict.fromkeys(("bad_words", "allowed_token_ids", "logits_processors", "prompt_logprobs")),
    **dict.fromkeys(("truncate_prompt_tokens", "chat_template", "documents", "prompt_embeds")),
    **dict.fromkeys(("mm_processor_kwargs", "lora", "lora_path", "n_predict", "samplers")),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "no_stop_trim"), False),
    **dict.fromkeys(("typical_p", "tfs_z", "repeat_penalty", "length_penalty"), 1),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), 0),
    **dict.fromkeys(("top_a", "n_probs"), 0),
    "top_n_sigma": -1,
    "skip_special_tokens": True,
}
