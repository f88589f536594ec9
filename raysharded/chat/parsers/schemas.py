"""Tells which values a JSON Schema allows, for markup in which values are not JSON."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any
from urllib.parse import unquote

from raysharded.chat.messages import Json
from raysharded.errors import InputError, summary

TYPES = ("string", "number", "boolean", "null", "array", "object")
COMBINATORS = frozenset(("$ref", "allOf", "anyOf", "oneOf"))

_MAX_STEPS = 50_000
_STEPS_PER_SCHEMA = 20
_ANNOTATIONS = ("title", "description", "default", "examples", "$defs", "definitions")
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: value % step == 0,
}


def unenforceable(problem: str) -> InputError:
    return InputError(f"The JSON Schema cannot be enforced: {problem}")


@contextmanager
def reading_schema() -> Iterator[None]:
    """Clients send schemas that are not valid, so any keyword may hold anything."""
    try:
        yield
    except InputError:
        raise
    except RecursionError:
        raise unenforceable("it is nested too deeply, or refers only to itself.") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise unenforceable(f"it is not valid ({summary(error)}).") from None


def type_of(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
    return "null" if value is None else kinds.get(type(value), "object")


def allows(option: Json, value: Any) -> bool:
    """For one of `Schema.options`. What is inside an array or object is not looked at."""
    kind = type_of(value)
    if option["type"] != kind and (option["type"], kind) != ("number", "integer"):
        return False
    bounds = option.keys() & _BOUNDS if kind in ("integer", "number") else ()
    within = all(_BOUNDS[name](value, option[name]) for name in bounds)
    return within and value in option.get("enum", [value])


class Schema:
    """A tool's parameters, against which references are resolved."""

    def __init__(self, root: Json) -> None:
        self.root = root
        self._steps = 0

    def options(self, schema: Any) -> list[Json]:
        """Schemas that together allow what `schema` does, each with one `type` and no `const`.

        `allOf` or `oneOf` remains in one, as True, only where it is wider than it should be.
        """
        self._steps, options = 0, []
        for flat in self._flatten(schema):
            for kind in _types(flat):
                option = flat | {"type": kind}
                if "enum" in flat:
                    unlisted = {key: item for key, item in option.items() if key != "enum"}
                    option["enum"] = [value for value in flat["enum"] if allows(unlisted, value)]
                if option.get("enum", True):
                    options.append(option)
        return options

    def arguments(self) -> dict[str, list[Any]]:
        """The schemas of each listed argument, and under "" those of any other."""
        found: dict[str, list[Any]] = {}
        for option in self.options({"type": "object"} | self.root):
            others = {"": option.get("additionalProperties") or {}}
            for key, schema in (others | option.get("properties", {})).items():
                found.setdefault(key, []).append(schema)
        return found

    def standalone(self, schema: Any) -> Json:
        """Part of the root, with all that it refers to."""
        if '"$ref": "#' not in json.dumps(schema):
            return schema
        whole = json.dumps(schema | {"$defs": {"root": self.root}})
        return json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))

    def _flatten(self, schema: Any) -> list[Json]:
        if isinstance(schema, bool):
            return [{}] * schema
        own = {key: item for key, item in schema.items() if key not in COMBINATORS}
        if "const" in own:
            own["enum"] = [own.pop("const")]
        if "oneOf" in schema:
            own["oneOf"] = True
        groups = [[part] for part in schema.get("allOf", ())]
        groups += [schema[key] for key in ("anyOf", "oneOf") if key in schema]
        groups += [[self._resolve(schema["$ref"])]] if "$ref" in schema else []
        flats = [own]
        for group in groups:
            choices = [flat for member in group for flat in self._flatten(member)]
            self._spend(len(group) * _STEPS_PER_SCHEMA)
            for flat, choice in product(flats, choices):
                self._spend(_steps_to_merge(flat, choice))
            flats = [_merge(flat, choice) for flat, choice in product(flats, choices)]
        return flats

    def _spend(self, steps: int) -> None:
        """Parsers read schemas on the engine's thread, and alternatives multiply."""
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise unenforceable("it has too many alternatives.")

    def _resolve(self, reference: str) -> Any:
        start, *path = unquote(reference).split("/")
        if start != "#":
            raise unenforceable(f"{reference!r:.80} is not a path within it.")
        found: Any = self.root
        for step in path:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
        return found


def _types(schema: Json) -> list[str]:
    named = schema.get("type", TYPES)
    kinds = [named] if isinstance(named, str) else list(named)
    for kind in set(kinds) - {*TYPES, "integer"}:
        raise unenforceable(f"{kind!r:.80} is not a type.")
    return kinds


def _steps_to_merge(first: Json, second: Json) -> int:
    keys = ("properties", "required", "enum")
    sizes = (len(each) + sum(len(each.get(key, ())) for key in keys) for each in (first, second))
    return _STEPS_PER_SCHEMA + sum(sizes) + len(first.get("enum", ())) * len(second.get("enum", ()))


def _merge(first: Json, second: Json) -> Json:
    merged = first | second
    for key in first.keys() & second.keys():
        a, b = first[key], second[key]
        if a == b or key in _ANNOTATIONS:
            continue
        if key == "type":
            pairs = [{x, y} for x in _types(first) for y in _types(second)]
            merged[key] = [min(p) for p in pairs if len(p) == 1 or p == {"integer", "number"}]
        elif key == "properties":
            merged[key] = a | b | {name: {"allOf": [a[name], b[name]]} for name in a if name in b}
        elif key == "required":
            merged[key] = a + b
        elif key == "enum":
            merged[key] = [value for value in a if value in b]
        else:
            merged["allOf"] = True
    for one, other in ((first, second), (second, first)):
        unlisted = other.get("properties", {}).keys() - one.get("properties", {}).keys()
        if unlisted and one.get("additionalProperties", True) is not True:
            merged["allOf"] = True
    return merged
