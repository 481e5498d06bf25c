"""Rewrites JSON schemas, as schema libraries generate them, into forms that llguidance can enforce."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any

Schema = dict[str, Any]

_ONE = ("items", "additionalItems", "additionalProperties")
_COMBINED = ("allOf", "anyOf", "oneOf")
_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", *_DEFINITIONS)
_ANNOTATIONS = {"title", "description", "default", "examples"}
_ALLOWS_UNLISTED = {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"}

# Keywords that llguidance does not implement, each with the values for which it rules nothing out.
_VACUOUS: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "dependencies": ({},),
    "unevaluatedItems": (True, {}),
    "unevaluatedProperties": (True, {}),
}
# JSON Schema defines these formats. Any other, such as OpenAPI's `password`, is only an annotation.
_FORMATS = (
    *("date", "date-time", "duration", "time", "email", "idn-email", "hostname", "idn-hostname", "ipv4", "ipv6"),
    *("iri", "iri-reference", "uri", "uri-reference", "uri-template", "uuid", "regex"),
    *("json-pointer", "relative-json-pointer"),
)
# llguidance reads a bound as a float64 and converts it to an int64. This is the largest that both hold.
_LARGEST_BOUND = 2**63 - 1024
_SMALLEST_BOUND = 1e-18
_UNREACHABLE_LENGTH = 2**31


def adapt(schema: Schema, compiles: Callable[[Schema], bool]) -> None:
    """Rewrite a schema in place, so that llguidance does not reject what it could enforce in another form.

    The result allows nothing that the schema forbids, unless the schema has llguidance's `lenient` option. Then the
    patterns for which `compiles` is false are dropped, since that option covers only whole keywords.
    """
    lenient = schema.get("x-guidance", {}).get("lenient")
    for each in list(_walk(schema)):
        _spell_out_property_names(each, schema)
    for each in _walk(schema):
        _drop_vacuous(each)
        _narrow_bounds(each)
        if lenient and "pattern" in each and not compiles({"type": "string", "pattern": each["pattern"]}):
            del each["pattern"]
        patterns = each.get("patternProperties") if lenient else None
        if isinstance(patterns, dict) and not compiles({"patternProperties": dict.fromkeys(patterns, True)}):
            del each["patternProperties"]
            each.pop("additionalProperties", None)  # It would now apply to the keys that the patterns allowed.


def closed(schema: Schema) -> Schema:
    """Return a copy in which every object that lists its properties allows no others, as OpenAI's `strict` promises.

    An object that is composed of several schemas stays open, since closing one would forbid the others' properties.
    So do the definitions, if such an object refers to any.
    """
    schema = deepcopy(schema)
    parts = [part for each in _walk(schema, stop_at=_is_composed) if _is_composed(each) for part in _walk(each)]
    if any("$ref" in each for each in parts):
        parts += [part for each in _children(schema, _DEFINITIONS) for part in _walk(each)]
    kept_open = set(map(id, parts))
    for each in _walk(schema):
        if id(each) not in kept_open and lists_its_properties(each) and not each.keys() & _ALLOWS_UNLISTED:
            each["additionalProperties"] = False
    return schema


def lists_its_properties(schema: Schema) -> bool:
    """Whether a schema has `properties`, among which are all those that it requires."""
    listed, required = schema.get("properties"), schema.get("required", [])
    return isinstance(listed, dict) and isinstance(required, list) and {*map(str, required)} <= listed.keys()


def _is_composed(schema: Schema) -> bool:
    """Whether several schemas apply to this one's value at once."""
    parts = len(schema["allOf"]) if isinstance(schema.get("allOf"), list) else 0
    parts += len(schema.keys() & {"$ref", "anyOf", "oneOf"}) + bool(schema.keys() & {"properties", "required"})
    return parts > 1


def _walk(schema: Schema, stop_at: Callable[[Schema], bool] = lambda _: False) -> Iterator[Schema]:
    """Yield a schema and its subschemas. Each may be edited before its own subschemas are looked up."""
    pending = [schema]
    while pending:
        yield (each := pending.pop())
        if not stop_at(each):
            pending += _children(each, (*_ONE, "prefixItems", *_COMBINED, *_BY_NAME))


def _children(schema: Schema, keywords: tuple[str, ...]) -> Iterator[Schema]:
    for keyword in schema.keys() & keywords:
        value = schema[keyword]
        several = list(value.values()) if keyword in _BY_NAME and isinstance(value, dict) else value
        yield from (each for each in (several if isinstance(several, list) else [value]) if isinstance(each, dict))


def _drop_vacuous(schema: Schema) -> None:
    for keyword in schema.keys() & _VACUOUS.keys():
        if schema[keyword] in _VACUOUS[keyword]:
            del schema[keyword]
    for keyword in ("maxLength", "maxItems", "maxProperties"):
        if _is_number(schema.get(keyword)) and schema[keyword] >= _UNREACHABLE_LENGTH:
            del schema[keyword]
    if isinstance(schema.get("format"), str) and schema["format"] not in _FORMATS:
        del schema["format"]
    if isinstance(schema.get("anyOf"), list):  # Zod writes an optional value as a choice between it and nothing.
        schema["anyOf"] = [False if each == {"not": {}} else each for each in schema["anyOf"]]


def _narrow_bounds(schema: Schema) -> None:
    """Move numeric bounds that llguidance cannot represent, such as those of an int64 or a float64, inwards."""
    for keyword in ("minimum", "exclusiveMinimum"):
        if _is_number(bound := schema.get(keyword, "")):
            schema[keyword] = max(bound, _SMALLEST_BOUND if bound > 0 else -_LARGEST_BOUND)
    for keyword in ("maximum", "exclusiveMaximum"):
        # llguidance itself narrows the upper bound of an integer.
        if _is_number(bound := schema.get(keyword, "")) and schema.get("type") != "integer":
            schema[keyword] = min(bound, _LARGEST_BOUND)


def _spell_out_property_names(schema: Schema, root: Schema) -> None:
    """Replace a map's `propertyNames`, if it allows any string, some listed strings, or those of one pattern."""
    names = {} if (given := schema.get("propertyNames")) is True else given
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        with suppress(LookupError, TypeError, ValueError):
            _, section, name = str(names["$ref"]).split("/")
            names = root[section][name]
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    rules = {keyword: value for keyword, value in names.items() if keyword not in {"type", *_ANNOTATIONS}}
    values, is_map = schema.get("additionalProperties", True), not schema.keys() & {"properties", "patternProperties"}
    match rules:
        case {"enum": [*keys], **rest} if is_map and not rest and all(isinstance(key, str) for key in keys):
            # The keys share one definition, since copies would multiply with each level of nested maps.
            definitions = root.setdefault("$defs", {})
            definitions[name := f"core-map-values-{len(definitions)}"] = values
            schema |= {"properties": {key: {"$ref": f"#/$defs/{name}"} for key in keys}, "additionalProperties": False}
        case {"pattern": str(pattern), **rest} if is_map and not rest:
            schema |= {"patternProperties": {pattern: values}, "additionalProperties": False}
        case _ if rules:
            return
    del schema["propertyNames"]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
