"""Holds a tool's arguments to its schema, in a convention's syntax.

llguidance compiles whatever is JSON. The rest is here: unescaped strings, parameters in tags, and
Gemma's objects and arrays.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from raysharded.chat.messages import Json, Tool
from raysharded.chat.parsers.lark import (
    ANY,
    BLANKS,
    Lark,
    Part,
    Tokens,
    containing,
    either,
    literal,
    without,
)
from raysharded.chat.parsers.scanner import ANY_BLANKS
from raysharded.chat.parsers.schemas import (
    COMBINATORS,
    Schema,
    allows,
    reading_schema,
    unenforceable,
)
from raysharded.chat.parsers.syntax import JsonArguments, Parameters, pieces
from raysharded.engine.grammar import check_size, json_rule
from raysharded.errors import InputError

_MAX_TRACKED_KEYS = 64
"""The bits of a rule's parameter."""
_OTHER_KEY = "/[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}/"
_BARE_KEY = re.compile(r'[^\s:,}"<]([^:,}<]*[^\s:,}<])?')
_UNSUPPORTED = (
    *("allOf", "oneOf", "not", "if", "contains", "uniqueItems", "unevaluatedItems"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
)

Member = Callable[[str, Any], str]
"""Makes the expression for a key, given as a terminal's, and a value of a schema."""


def argument_rules(
    tool: Tool, syntax: JsonArguments | Parameters, end: str, tokens: Tokens, prefix: str
) -> list[str]:
    """Candidates, each with its definitions, of which the first that compiles is to be used.

    Models invent arguments if they can, so the first allows unlisted ones only where the schema
    says so. `end` is the markup after the arguments.
    """
    schema = {"type": "object"} | tool.parameters
    check_size(len(json.dumps(schema)))
    plain = "properties" in schema and not schema.keys() & COMBINATORS
    candidates = [{"additionalProperties": False} | schema] * plain + [schema]
    candidates += [] if tool.strict else [{"type": "object"}]
    if syntax == JsonArguments():
        return [json_rule(candidate, tool.strict) for candidate in candidates]

    def build(candidate: Json) -> str:
        lark, root = Lark(tokens, prefix), Schema(tool.parameters)
        with reading_schema():
            if isinstance(syntax, Parameters):
                rule = _ParameterGrammar(lark, root, tool.strict, syntax, end).arguments(candidate)
            else:
                rule = _QuotedGrammar(lark, root, tool.strict, syntax.quote).value(candidate)
        return lark.with_definitions(rule)

    rules = []
    for candidate in candidates[:-1]:
        with suppress(InputError):
            rules.append(build(candidate))
    return [*rules, build(candidates[-1])]


class _SchemaGrammar:
    def __init__(self, lark: Lark, schema: Schema, strict: bool) -> None:
        self._lark, self._schema, self._strict = lark, schema, strict

    def _options(self, schema: Any) -> list[Json]:
        if not (options := self._schema.options(schema)):
            raise unenforceable("part of it allows no value.")
        return options

    def _check(self, option: Json) -> None:
        for keyword in _UNSUPPORTED if self._strict else ():
            if option.get(keyword, False) is not False:
                raise unenforceable(f"this model's tool calls do not support this {keyword}.")

    def _json(self, schema: Any) -> str:
        return self._lark.rule(json_rule(self._schema.standalone(schema), self._strict))

    def _unescaped(self, option: Json, end: list[Part], *excluded: str) -> str:
        """A string and its `end`."""
        self._check(option)
        least, most = option.get("minLength", 0), option.get("maxLength")
        conditions = [f"/(?s:.{{{_counts(least, most)}}})/"] if least or most is not None else []
        conditions += [either(map(literal, option["enum"]))] if "enum" in option else []
        conditions += [_search(option["pattern"])] if "pattern" in option else []
        if not conditions:
            return self._lark.free_text(without(ANY, *excluded), end)
        return self._lark.closed(without(" & ".join(conditions), *excluded), end)

    def _members(self, option: Json, member: Member, separator: str = "") -> str:
        """Each key at most once and in any order, since models do not keep the schema's."""
        self._check(option)
        lark, others = self._lark, option.get("additionalProperties", True)
        required = dict.fromkeys(option.get("required", ()), others)
        listed = required | option.get("properties", {})
        members = [
            lark.rule(member(literal(key), schema))
            for key, schema in listed.items()
            if schema is not False or key in required
        ]
        if others is not False:
            key = without(_OTHER_KEY, *map(literal, listed))
            members.append(lark.rule(member(key, others)))
        # Required keys that there is no bit for come first, and optional ones may be repeated.
        excess = max(len(required) - _MAX_TRACKED_KEYS, 0)
        leading, members = members[:excess], members[excess:]
        tracked = min(len(members) - (others is not False), _MAX_TRACKED_KEYS)

        first, rest = lark.new_name(), lark.new_name()
        for name, lead in ((first, ""), (rest, separator)):
            ways = ['""' + f" %if is_ones([0:{len(required) - excess}])" * bool(required)]
            for bit, rule in enumerate(members):
                once = f"set_bit({bit}) %if bit_clear({bit})"
                ways.append(f"{lead} {rule} {rest}::{once if bit < tracked else '_'}")
            if tracked:
                lark.define(f"{name}::_", "\n  | ".join(ways))
            else:
                lark.define(name, " | ".join(way.removesuffix("::_") for way in ways))
        start = f"{f' {separator} '.join(leading)} {rest if leading else first}"
        return start + "::0x0" * bool(tracked)


class _ParameterGrammar(_SchemaGrammar):
    def __init__(
        self, lark: Lark, schema: Schema, strict: bool, syntax: Parameters, end: str
    ) -> None:
        super().__init__(lark, schema, strict)
        self._syntax = syntax
        self._line_break: list[Part] = [literal("\n")] * syntax.own_lines
        # All that the parser takes for a value's end.
        sequels = either(map(literal, (syntax.start, pieces(end)[0])))
        ends = [f"{literal(syntax.end)} /{ANY_BLANKS}/ {sequels}"]
        self._ended = lark.terminal(containing(*ends, *[f'"\\n" {sequels}'] * syntax.own_lines))

    def arguments(self, schema: Json) -> str:
        return either(self._members(option, self._parameter) for option in self._options(schema))

    def _parameter(self, key: str, schema: Any) -> str:
        lark, syntax, options = self._lark, self._syntax, self._options(schema)
        kinds = {option["type"] for option in options}
        end = [*self._line_break, *lark.parts(syntax.end)]
        values: dict[str, list[str]] = {}
        for option in options:
            if option["type"] == "string":
                # Unless a type is named, the parser would take these for JSON.
                brackets = {"object": '"{"', "array": '"["'} if not syntax.before_type else {}
                begun = [f"({brackets[kind]} {ANY})" for kind in brackets if kind in kinds]
                value = self._unescaped(option, end, self._ended, *begun)
            elif "string" in kinds or syntax.before_type:
                self._check({key: option.get(key) is True for key in ("allOf", "oneOf")})
                part = {key: item for key, item in option.items() if key not in COMBINATORS}
                value = f"{self._json(part)} {lark.sequence(*end)}"
            else:
                value = f"{self._json(schema)} {lark.sequence(*end)}"
            values.setdefault(syntax.type_names.get(option["type"], ""), []).append(value)
            # Qwen's templates print these as Python does, and so do its models.
            for word in (True, False) if "string" in kinds else (True, False, None):
                if syntax.own_lines and allows(option, word):
                    values[""].append(lark.sequence(literal(str(word)), *end))

        def head(type_name: str) -> str:
            after = lark.parts(syntax.before_type + type_name + syntax.after_key)
            return lark.sequence(BLANKS, *lark.parts(syntax.start), key, *after, *self._line_break)

        return either(f"{head(name)} {either(dict.fromkeys(v))}" for name, v in values.items())


class _QuotedGrammar(_SchemaGrammar):
    def __init__(self, lark: Lark, schema: Schema, strict: bool, quote: str) -> None:
        super().__init__(lark, schema, strict)
        self._quote = quote
        self._comma = lark.terminal('"," " "?')
        self._names: dict[str, str] = {}

    def value(self, schema: Any) -> str:
        known = json.dumps(schema)
        if known not in self._names:
            # Named before it is defined, since it may refer to itself.
            name = self._names[known] = self._lark.new_name()
            self._lark.define(name, " | ".join(map(self._option, self._options(schema))))
        return self._names[known]

    def _option(self, option: Json) -> str:
        self._check(option)
        if option["type"] == "string":
            return self._string(option)
        if option["type"] not in ("array", "object"):
            return self._json({key: item for key, item in option.items() if key not in COMBINATORS})
        if "enum" in option:
            return either(self.value(_exactly(value)) for value in option["enum"])
        if option["type"] == "object":
            return f'"{{" {self._members(option, self._member, self._comma)} "}}"'
        return f'"[" {self._items(option)} "]"'

    def _string(self, option: Json) -> str:
        quote = self._lark.parts(self._quote)
        text = self._unescaped(option, quote, containing(literal(self._quote)))
        return f"{self._lark.sequence(*quote)} {text}"

    def _member(self, key: str, schema: Any) -> str:
        is_bare = not key.startswith('"') or _BARE_KEY.fullmatch(json.loads(key))
        quote = [] if is_bare else self._lark.parts(self._quote)
        return f"{self._lark.sequence(*quote, key, *quote, literal(':'))} {self.value(schema)}"

    def _items(self, option: Json) -> str:
        rest, least, most = (
            option.get("items", True),
            option.get("minItems", 0),
            option.get("maxItems"),
        )
        firsts = list(option.get("prefixItems", ()))[:most]
        if rest is False:
            most = len(firsts)
        if most is not None and most < least:
            raise unenforceable("part of it allows no value.")
        if not firsts and most != 0:
            firsts = [rest]
        tail = ""
        if most is None or most > len(firsts):
            counts = _counts(max(least - len(firsts), 0), most and most - len(firsts))
            tail = f"({self._comma} {self.value(rest)}){{{counts}}}"
        for place, schema in reversed(list(enumerate(firsts))):
            item = self._lark.rule(f"{self._comma * bool(place)} {self.value(schema)} {tail}")
            tail = item + "?" * (place >= least)
        return tail


def _counts(least: int, most: int | None) -> str:
    return f"{least:d}," if most is None else f"{least:d},{most:d}"


def _exactly(value: Any) -> Json:
    if isinstance(value, list):
        items = list(map(_exactly, value))
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    if isinstance(value, dict):
        listed = {key: _exactly(item) for key, item in value.items()}
        closed = {"required": list(listed), "additionalProperties": False}
        return {"type": "object", "properties": listed, **closed}
    return {"const": value}


def _search(pattern: str) -> str:
    """JSON Schema's patterns match anywhere, and terminals match whole texts."""
    from llguidance import regex_to_lark

    starts, ends = pattern.startswith("^"), re.search(r"(?<!\\)(\\\\)*\$\Z", pattern) is not None
    inner = pattern[starts : len(pattern) - ends]
    inner = inner.replace("$|^", "|") if starts and ends else inner
    return f"({ANY * (not starts)} /(?:{regex_to_lark(inner, 'dw')})/ {ANY * (not ends)})"
