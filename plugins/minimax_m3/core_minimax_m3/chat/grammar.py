"""Enforces a function's schema on the nested elements of a MiniMax-M3 tool call.

Plain objects, arrays and strings are enforced as the model writes them. Any other schema, such as a pattern or a
recursive definition, is enforced as JSON inside its element.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from core.api.chat import Rules, either, literal
from core.api.chat.schemas import ANNOTATIONS, is_a_list_of_properties, is_unquoted
from core_minimax_m3.chat.tags import ITEM, NAMESPACE, tag

_ANY_TEXT = "/(?s:.*)/"
_ANY_OPENING = r"/\]<\]minimax\[>\[<[^<>\/\n][^<>\n]*>/"
_ANY_CLOSING = r"/\]<\]minimax\[>\[<\/[^<>\n]+>/"
_DEEPEST = 8
"""How deep elements nest where no schema limits them."""
_MOST_ELEMENTS = 1024
"""The most elements that get rules. References can multiply them, and the rest are enforced as JSON."""
_NULL = {"type": "null"}
_DEFINITION = "#/$defs/"


class Grammar:
    """Adds the rules for one function's arguments. `lenient` skips the keywords that cannot be enforced."""

    def __init__(self, root: Mapping[str, Any], lenient: bool, rules: Rules) -> None:
        self._root, self._lenient, self._rules = root, lenient, rules
        self._definitions = {"$defs": root["$defs"]} if isinstance(root.get("$defs"), dict) else {}
        self._elements = 0

    def arguments(self) -> str:
        """Return the Lark expression for what lies between a call's tags."""
        if is_a_list_of_properties(self._root) and _has_plain_keys(self._root):
            return self._properties(self._root, ())
        return self._rules.json(self._root, self._lenient)

    def _properties(self, schema: Mapping[str, Any], within: tuple[str, ...]) -> str:
        required = schema.get("required", [])
        return " ".join(
            self._element(key, own, within) + "?" * (key not in required) for key, own in schema["properties"].items()
        )

    def _element(self, name: str, schema: dict[str, Any], within: tuple[str, ...]) -> str:
        """Return the name of a rule for one element. `within` has the references that have been followed to it."""
        self._elements += 1
        return self._rules.define(f"{literal(tag(name))} {self._contents(schema, tag(f'/{name}'), within)}")

    def _contents(self, schema: dict[str, Any], end: str, within: tuple[str, ...]) -> str:
        """Return the expression for an element's contents and its closing tag, `end`."""
        if is_unquoted(schema):
            if "enum" in schema:
                return either(*(literal(each + end) for each in schema["enum"]))
            return self._text(end, f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        if not schema.keys() - ANNOTATIONS and "type" not in schema:
            return either(self._text(end), f"{self._any_element}+ {literal(end)}")
        nested = self._nested(schema, within) if self._elements < _MOST_ELEMENTS else None
        if nested is None:
            nested = self._rules.json(schema | self._definitions, self._lenient)
        return f"{nested} {literal(end)}"

    def _nested(self, schema: dict[str, Any], within: tuple[str, ...]) -> str | None:
        """Return the expression for the children of a plain object or array, or None for any other schema."""
        keywords, kind = schema.keys() - ANNOTATIONS, schema.get("type")
        if keywords == {"$ref"} and kind is None and (reference := str(schema["$ref"])) not in within:
            target = self._definitions.get("$defs", {}).get(reference.removeprefix(_DEFINITION))
            return self._nested(target, (*within, reference)) if isinstance(target, dict) else None
        if keywords == {"anyOf"} and kind is None and isinstance(branches := schema["anyOf"], list):
            others = [each for each in branches if each != _NULL]
            is_optional = len(branches) == 2 and len(others) == 1 and isinstance(others[0], dict)
            children = self._nested(others[0], within) if is_optional else None
            return either(children, literal("null")) if children else None
        if kind == "array" and keywords <= {"items", "minItems", "maxItems"}:
            return self._items(schema, within)
        if (
            kind == "object"
            and not keywords - {"additionalProperties"}
            and schema.get("additionalProperties", True) is True
        ):
            return f"{self._any_element}*"
        listed = {"additionalProperties": False} | schema
        is_plain = kind == "object" and is_a_list_of_properties(listed) and _has_plain_keys(listed)
        return self._properties(listed, within) if is_plain else None

    def _items(self, schema: dict[str, Any], within: tuple[str, ...]) -> str | None:
        items, least, most = schema.get("items", {}), schema.get("minItems", 0), schema.get("maxItems", "")
        is_bounded = type(least) is int and least >= 0 and (most == "" or (type(most) is int and most >= max(least, 1)))
        if not (isinstance(items, dict) and is_bounded):
            return None
        return f"{self._element(ITEM, items, within)}{{{least},{most}}}"

    def _text(self, end: str, text: str = _ANY_TEXT) -> str:
        """Return a rule for raw text that holds no tag, and then `end`."""
        return self._rules.through(end, self._rules.without(text, f"({_ANY_TEXT} {literal(NAMESPACE)} {_ANY_TEXT})"))

    @cached_property
    def _any_element(self) -> str:
        """The name of a rule for an element of any name and contents."""
        leaf = f"{self._text(f'{NAMESPACE}</')} /[^<>\\n]+>/"
        element = self._rules.define(f"{_ANY_OPENING} {leaf}")
        for _ in range(_DEEPEST):
            element = self._rules.define(f"{_ANY_OPENING} ({leaf} | {element}+ {_ANY_CLOSING})")
        return element


def _has_plain_keys(schema: Mapping[str, Any]) -> bool:
    """Whether no property's opening tag would read as a closing one."""
    return not any(key.startswith("/") for key in schema["properties"])
