"""What the formats that write each argument apart need from a function's schema.

The XML-like ones write strings without quotes, so only the schema tells the string "3" from the number 3.
"""

import ast
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from core.api.chat.reader import from_json, to_json

ANNOTATIONS = {"type", "title", "description", "default", "examples"}
"""The keywords that constrain nothing but a value's type."""
_REFERENCE_TO_NO_DEFINITION = re.compile(r'"\$ref": "(?!#/\$defs/)')
_TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
ALL_TYPES = frozenset({*_TYPE_NAMES.values(), "null"})
"""What `types_of` returns for a schema that does not say."""
_STRING_OR_NULL = "string", ["string"], ["string", "null"], ["null", "string"]
_MAX_STEPS = 256


def property_schema(schema: Any, key: str, root: Mapping[str, Any] | None = None) -> Any:
    """Return the schema of one property, or None if it is not listed. Give a nested object's function as `root`."""
    alternatives = _alternatives(schema, root or schema)
    for each in alternatives:
        if isinstance(properties := each.get("properties"), dict) and key in properties:
            return properties[key]
    return next((each["additionalProperties"] for each in alternatives if "additionalProperties" in each), None)


def item_schema(schema: Any, index: int, root: Mapping[str, Any]) -> Any:
    """Return the schema of an array's item number `index`, or None if the array's schema does not say."""
    for each in _alternatives(schema, root):
        if isinstance(leading := each.get("prefixItems"), list) and index < len(leading):
            return leading[index]
        if "items" in each:
            return each["items"]
    return None


def types_of(schema: Any, root: Mapping[str, Any]) -> frozenset[str]:
    """Return the JSON types that a schema allows, with integers counted as numbers. All, if it does not say."""
    found: set[str] = set()
    for each in _alternatives(schema, root):
        named, values = each.get("type", []), [each["const"]] if "const" in each else each.get("enum")
        found.update(map(str, named if isinstance(named, list) else [named]))
        found.update(map(_type_of, values if isinstance(values, list) else []))
    return frozenset("number" if each == "integer" else each for each in found) & ALL_TYPES or ALL_TYPES


def is_unquoted(schema: Any) -> bool:
    """Whether a grammar enforces this string schema on raw text. Others, such as patterns, need a JSON string."""
    if not isinstance(schema, dict):
        return False
    if schema.keys() <= {*ANNOTATIONS, "anyOf"} and isinstance(branches := schema.get("anyOf"), list):
        return branches in ([{"type": "string"}, {"type": "null"}], [{"type": "null"}, {"type": "string"}])
    if isinstance(choices := schema.get("enum"), list) and schema.keys() <= {*ANNOTATIONS, "enum"}:
        return bool(choices) and all(isinstance(each, str) for each in choices) and types_of(schema, {}) == {"string"}
    lengths = [schema[key] for key in schema.keys() & {"minLength", "maxLength"}]
    return (
        schema.get("type") in _STRING_OR_NULL
        and schema.keys() <= {*ANNOTATIONS, "minLength", "maxLength"}
        and all(type(each) is int and 0 <= each < 2**31 for each in lengths)
    )


def plain_types(schema: Mapping[str, Any]) -> set[str]:
    """Return the JSON types of which a schema plainly allows every value."""
    branches = schema.get("anyOf") if schema.keys() & {"anyOf", "type"} == {"anyOf"} else None
    plain = branches if isinstance(branches, list) and schema.keys() <= {*ANNOTATIONS, "anyOf"} else [schema]
    named = [each.get("type") for each in plain if isinstance(each, dict) and each.keys() <= ANNOTATIONS]
    return {str(name) for each in named for name in (each if isinstance(each, list) else [each])}


def python_constants(schema: Mapping[str, Any]) -> list[str]:
    """Return those of `True`, `False` and `None` that a schema plainly allows. Some models write these, not JSON's."""
    types = plain_types(schema)
    return ["True", "False"] * ("boolean" in types) + ["None"] * ("null" in types)


def typed(text: str, types: frozenset[str]) -> Any:
    """Convert an argument's raw text to a value of one of `types`, or else keep it as a string."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = _decoded(text.strip())
        if _type_of(value) in types or "string" not in types:
            return value
    return text


def is_a_list_of_properties(schema: Mapping[str, Any]) -> bool:
    """Whether a schema is a plain list of properties, so that each can be enforced in its own element."""
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= {*ANNOTATIONS, "properties", "required", "additionalProperties", "$defs", "$schema"}
        and schema.get("additionalProperties") is False
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and all(not re.search(r'["<>\n]', key) and isinstance(own, dict) for key, own in properties.items())
        and not _REFERENCE_TO_NO_DEFINITION.search(to_json(schema))
    )


def _decoded(text: str) -> Any:
    """Decode JSON, or the Python literals, such as `True` and `None`, that Qwen's templates write in its place."""
    with suppress(ValueError):
        return from_json(text)
    if text not in ("True", "False", "None") and not text.startswith(("[", "{")):
        raise ValueError(text)
    with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes in strings.
        return from_json(to_json(ast.literal_eval(text)))


def _type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def _alternatives(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """List a schema and those that it combines or refers to. The search is bounded, because references may loop."""
    found = [schema] if isinstance(schema, dict) else []
    for each in found:
        if len(found) > _MAX_STEPS:
            break
        for keyword in ("anyOf", "oneOf", "allOf"):
            branches = each.get(keyword)
            found += [branch for branch in branches if isinstance(branch, dict)] if isinstance(branches, list) else []
        if isinstance(reference := each.get("$ref"), str):
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            found += [target] if isinstance(target, dict) else []
    return list(found)
