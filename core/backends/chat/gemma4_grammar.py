"""Writes values in the syntax of Gemma 4's tool calls, and turns JSON schemas into grammars of that syntax."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from core.api.chat import Rules, either, literal, to_json
from core.api.chat.lark import ANY_TEXT

QUOTE = '<|"|>'
_BARE_KEY = r'[^\s:<"}]([^:<\n]*[^\s:<])?|\}'
_ANNOTATIONS = {"title", "description", "default", "examples", "$defs", "$schema"}
_KEYWORDS = {
    "string": {"minLength", "maxLength"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
"""The keywords that are enforced on Gemma's own syntax, by type. Numbers and constants are written as in JSON."""
_MAX_DEPTH, _MAX_ITEMS = 16, 256


def spell(value: Any) -> str:
    """Return a value as the chat template writes it, with the keys of objects in alphabetical order."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_spell_key(key)}:{spell(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(spell, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) and QUOTE not in value else to_json(value)


def _spell_key(key: str) -> str:
    return key if re.fullmatch(_BARE_KEY, key) else spell(key)


class ValueRules:
    """Makes the Lark rules for one function's arguments. A schema that it cannot follow is left to JSON."""

    def __init__(self, root: Mapping[str, Any], lenient: bool, rules: Rules) -> None:
        self._lenient, self._rules = lenient, rules
        self._definitions = {"$defs": root["$defs"]} if isinstance(root.get("$defs"), dict) else {}
        self._references: dict[str, str] = {}

    def rule(self, schema: Any, depth: int = 0) -> str:
        """Return the Lark expression for a value of a schema that is part of the root."""
        if depth == 0 and re.search(r'"\$ref": "(?!#/\$defs/)', to_json(schema)):
            return self._json(schema)  # Such a reference makes sense only within the whole schema.
        schema = {} if schema is True else schema
        own = {key: each for key, each in schema.items() if key not in _ANNOTATIONS}
        return (self._native(own, depth + 1) if depth < _MAX_DEPTH else None) or self._json(schema)

    def _json(self, schema: Mapping[str, Any]) -> str:
        return self._rules.json({**schema, **self._definitions}, self._lenient)

    def _native(self, schema: dict[str, Any], depth: int) -> str | None:
        if not schema:
            return self._anything
        kind, keywords = schema.get("type"), schema.keys() - {"type"}
        if schema.keys() == {"$ref"}:
            return self._reference(schema["$ref"], depth)
        if schema.keys() == {"anyOf"} and _are_schemas(schema["anyOf"]) and schema["anyOf"]:
            return either(*(self.rule(each, depth) for each in schema["anyOf"]))
        if keywords in ({"enum"}, {"const"}) and kind in (None, "string"):
            choices = schema.get("enum", [schema.get("const")])
            are_strings = isinstance(choices, list) and choices and all(isinstance(each, str) for each in choices)
            return either(*(literal(spell(each)) for each in choices)) if are_strings else None
        if isinstance(kind, list) and kind and all(isinstance(each, str) for each in kind):
            return either(*(self.rule(_narrowed(schema, each), depth) for each in kind))
        if not (isinstance(kind, str) and kind in _KEYWORDS and keywords <= _KEYWORDS[kind]):
            return None
        if kind == "object":
            return self._object(schema, depth)
        noun = "Length" if kind == "string" else "Items"
        least, most = schema.get(f"min{noun}", 0), schema.get(f"max{noun}")
        bounds = [least] if most is None else [least, most]
        if not all(type(each) is int for each in bounds) or not 0 <= least <= bounds[-1] < 2**31:
            return None
        return self._string(least, most) if kind == "string" else self._array(schema, least, most, depth)

    def _reference(self, reference: Any, depth: int) -> str | None:
        target = self._definitions.get("$defs", {}).get(str(reference).removeprefix("#/$defs/"))
        if not isinstance(target, dict):
            return None
        if reference not in self._references:
            self._references[reference] = ""  # Within itself, a definition is left to JSON.
            self._references[reference] = self._rules.define(self.rule(target, depth))
        return self._references[reference]

    def _string(self, least: int = 0, most: int | None = None) -> str:
        text = f"/(?s:.{{{least},{'' if most is None else most}}})/"
        unquoted = self._rules.without(text, f"({ANY_TEXT} {literal(QUOTE)} {ANY_TEXT})")
        return f"({literal(QUOTE)} {self._rules.through(QUOTE, unquoted)})"

    def _array(self, schema: dict[str, Any], least: int, most: int | None, depth: int) -> str | None:
        if not _are_schemas([items := schema.get("items", True)]) or most == 0 or (most or least) > _MAX_ITEMS:
            return None
        item = self._rules.define(self.rule(items, depth))
        others = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}' if most != 1 else ""
        return f'("[" ({item} {others}){"" if least else "?"} "]")'

    def _object(self, schema: dict[str, Any], depth: int) -> str | None:
        """Allow the listed properties in the template's order, or if the schema lists none, any that it allows."""
        properties, required = schema.get("properties", {}), schema.get("required", [])
        others = schema.get("additionalProperties", not properties)
        if not (isinstance(properties, dict) and isinstance(required, list) and _are_schemas([*properties.values()])):
            return None
        if not all(isinstance(key, str) and key in properties for key in required):
            return None
        if others is not False:
            return None if properties or not _are_schemas([others]) else self._mapping(self.rule(others, depth))
        # From the last property back: `first` may begin at this one or a later one, and `rest` follows an earlier one.
        first, rest = "", ""
        for key in sorted(properties, key=str.lower, reverse=True):
            entry = self._rules.define(f"{literal(_spell_key(key) + ':')} {self.rule(properties[key], depth)}")
            first = self._rules.define(f"{entry} {rest}" + ("" if key in required else f" | {first}"))
            rest = self._rules.define(f'("," {entry}){"" if key in required else "?"} {rest}')
        return f'("{{" {first} "}}")'

    def _mapping(self, value: str) -> str:
        entry = self._rules.define(f'(/({_BARE_KEY}):/ | {self._string()} ":") {value}')
        return f'("{{" ({entry} ("," {entry})*)? "}}")'

    @cached_property
    def _anything(self) -> str:
        scalar = self._json({"type": ["number", "boolean", "null"]})
        return self._rules.recursive(
            lambda value: either(scalar, self._string(), self._mapping(value), f'"[" ({value} ("," {value})*)? "]"')
        )


def _are_schemas(values: Any) -> bool:
    return isinstance(values, list) and all(each is True or isinstance(each, dict) for each in values)


def _narrowed(schema: dict[str, Any], kind: str) -> dict[str, Any]:
    """Return a schema for one of its types, without the keywords that apply only to others."""
    foreign = set().union(*(keywords for other, keywords in _KEYWORDS.items() if other != kind))
    return {key: each for key, each in schema.items() if key not in foreign} | {"type": kind}
