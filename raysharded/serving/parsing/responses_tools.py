"""The tools of `/v1/responses`, as the plain functions that chat templates know, and back."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import Field, StrictStr

from raysharded.chat.messages import MAX_TOOLS, ChatRequest, Json, Tool, no_parameters
from raysharded.config import setting_error
from raysharded.config.bodies import OpenBody
from raysharded.errors import InputError

MAX_DEFINITIONS = 16384
"""Of tools, with those that are deferred or found again. Far fewer may reach the model."""

SEARCH = "tool_search"
CallType = Literal["function_call", "custom_tool_call", "tool_search_call"]

# OpenAI's servers run these themselves, and clients offer some whatever the model.
_HOSTED = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp"),
    *("clock", "programmatic_tool_calling"),
)
_DEFAULT_NAMESPACE = "functions"
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as it is."}},
    "required": ["input"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Callee:
    """A tool as the client knows it."""

    call_type: CallType
    name: str
    namespace: str | None = None

    @property
    def function(self) -> str:
        """The name that the model knows."""
        return function_name(self.name, self.namespace)


def function_name(name: str, namespace: str | None) -> str:
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def wrap_input(text: str) -> str:
    """From a custom tool's input to its function's arguments."""
    return json.dumps({"input": text}, ensure_ascii=False)


def unwrap_input(arguments: Json) -> str | None:
    """Models sometimes give the only parameter another name."""
    values = [arguments["input"]] if "input" in arguments else list(arguments.values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else None


class _Named(OpenBody):
    without_effect = frozenset({"type", "allowed_callers", "async", "output_schema"})

    name: StrictStr
    description: StrictStr = ""
    defer_loading: bool = False


class _Function(_Named):
    parameters: Json = Field(default_factory=no_parameters)
    strict: bool = False


class _InputFormat(OpenBody):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: StrictStr = ""


class _Custom(_Named):
    format: _InputFormat = _InputFormat(type="text")

    def as_function(self) -> _Function:
        text, syntax, grammar = self.description, self.format.syntax, self.format.definition
        if grammar:
            text += f"\n\nIts `input` must match this grammar:\n```{syntax}\n{grammar}\n```"
        fields = self.model_dump(include={"name", "defer_loading"})
        return _Function(**fields, description=text.lstrip(), parameters=_FREE_TEXT)


class _Namespace(_Named):
    tools: list[Any]


class _Search(_Function):
    name: StrictStr = SEARCH
    execution: Literal["server", "client"] = "server"


class Toolset:
    def __init__(self) -> None:
        self.callees: dict[str, Callee] = {}
        """By the names that the model knows."""
        self._tools: dict[str, Tool] = {}
        self._deferred: set[str] = set()
        self._definitions = 0

    def add(self, definition: Any, found: bool = False, described: bool = False) -> list[Tool]:
        """Its functions. A tool that a search has `found` may be known already. A new one that is
        `described` in a message stays out of the template's list, which opens the prompt and would
        make the whole conversation miss the prefix cache."""
        added = []
        for callee, function in self._read(definition):
            name = callee.function
            if name in self.callees and not (found and self.callees[name] == callee):
                raise InputError(f"The tool {name!r:.140} has the same name as another.")
            if name in self._deferred or name not in self._tools:
                self._tools[name] = Tool(
                    name, function.description, function.parameters, function.strict, described
                )
            self.callees[name] = callee
            if function.defer_loading and not found:
                self._deferred.add(name)
            else:
                self._deferred.discard(name)
            added.append(self._tools[name])
        return added

    def shown(self) -> list[Tool]:
        """Deferred tools wait for a search only if the client runs it. This server has none."""
        searches = any(each.call_type == "tool_search_call" for each in self.callees.values())
        hidden = self._deferred if searches else ()
        return [tool for name, tool in self._tools.items() if name not in hidden]

    def _read(
        self, definition: Any, namespace: str | None = None
    ) -> Iterator[tuple[Callee, _Function]]:
        self._definitions += 1
        if self._definitions > MAX_DEFINITIONS:
            raise InputError(f"The request defines over {MAX_DEFINITIONS} tools.")
        match definition:
            case {"type": "function"}:
                function = _Function(**definition)
                yield Callee("function_call", function.name, namespace), function
            case {"type": "custom"}:
                function = _Custom(**definition).as_function()
                yield Callee("custom_tool_call", function.name, namespace), function
            case {"type": "namespace"} if namespace is None:
                yield from self._read_namespace(_Namespace(**definition))
            case {"type": "tool_search"}:
                if (search := _Search(**definition)).execution == "client":
                    yield Callee("tool_search_call", SEARCH), search
            case {"type": str()} if is_hosted(definition):
                pass
            case _:
                raise InputError(
                    "A tool's type must be 'function', 'custom', 'namespace' or 'tool_search' "
                    f"(got {definition!r:.60})."
                )

    def _read_namespace(self, namespace: _Namespace) -> Iterator[tuple[Callee, _Function]]:
        # Its description can be long, so only its first tool carries it.
        about = namespace.description and f"\n\nAbout {namespace.name}: {namespace.description}"
        for definition in namespace.tools:
            for callee, function in self._read(definition, namespace.name):
                description = f"{function.description}{about}".lstrip()
                yield callee, function.model_copy(update={"description": description})
                about = ""


def is_hosted(definition: Json) -> bool:
    """Some types end in a version, as in `web_search_preview_2025_03_11`."""
    return bool(definition["type"].startswith(_HOSTED))


def with_tool_choice(request: ChatRequest, choice: Any, toolset: Toolset) -> ChatRequest:
    match choice:
        case "auto" | "none" | "required":
            return replace(request, tool_choice=choice)
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            if len(tools) > MAX_TOOLS:
                raise setting_error("tool_choice", f"tool_choice allows over {MAX_TOOLS} tools.")
            names = {name for tool in tools for name in _chosen(tool, toolset)}
            return replace(request, tool_choice=mode, allowed_tools=names)
        case {"type": "function" | "custom" | "tool_search"}:
            return request.calling(*_chosen(choice, toolset))
    raise _bad_choice(choice)


def _chosen(choice: Any, toolset: Toolset) -> list[str]:
    match choice:
        case {"type": "function" | "custom", "name": str(name), "namespace": str(namespace)}:
            return [function_name(name, namespace)]
        case {"type": "function" | "custom", "name": str(name)}:
            return [name]
        case {"type": "namespace", "name": str(name)}:
            names = (tool.name for tool in toolset.shown())
            return [each for each in names if toolset.callees[each].namespace == name]
        case {"type": "tool_search"}:
            return [SEARCH]
        case {"type": str()} if is_hosted(choice):
            return []
    raise _bad_choice(choice)


def _bad_choice(choice: Any) -> InputError:
    return setting_error(
        "tool_choice",
        "tool_choice must be 'none', 'auto', 'required', allowed_tools, or the type and name of a "
        f"tool that the client runs (got {choice!r:.100}).",
    )
