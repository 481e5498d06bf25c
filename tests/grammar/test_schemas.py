"""Schemas as libraries generate them. jsonschema says what each allows, and the grammar must agree."""

import json

import jsonschema
import pytest

from core.chat.conversation import Function
from core.errors import RequestError
from core.grammar.compiler import Constraint
from core.grammar.schemas import closed
from tests.support.grammars import WRITERS, Language

INTEGER, TEXT = {"type": "integer"}, {"type": "string"}
COUNTS = {"type": "object", "additionalProperties": INTEGER}
MAPS = [{}, {"a": 1}, {"a": 1, "b": 2}, {"c": 1}, {"a": "1"}]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def tools(parameters, **fields):
    return {"tools": [{"function": {"name": "f", "parameters": parameters, **fields}}], "tool_choice": "required"}


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [0, -(2**62), 2**63 - 1, 2**63, -(2**63) - 1]),
        (INTEGER | {"exclusiveMinimum": -(10**30), "maximum": 5}, [-7, 5, 6]),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 3.4e38}, [-1.5, 40960, "1"]),
        ({"type": "number", "minimum": 5e-324, "maximum": 1}, [0, 0.001, 1, 2]),
        (TEXT | {"maxLength": 2**63 - 1, "format": "password"}, ["", "abc", 1]),
        ({"type": "array", "uniqueItems": False}, [[1, 1], {}]),
        ({"anyOf": [{"not": {}}, TEXT]}, ["a", 1]),
        (COUNTS | {"propertyNames": TEXT}, MAPS),
        (COUNTS | {"propertyNames": TEXT | {"pattern": "^[ab]$"}}, MAPS),
        (COUNTS | {"propertyNames": {"$ref": "#/$defs/key"}, "$defs": {"key": {"enum": ["a", "b"]}}}, MAPS),
        (
            record(propertyNames=TEXT, minimum={"const": {"format": "x"}}),
            [{"propertyNames": "", "minimum": {"format": "x"}}],
        ),
    ],
)
def test_a_generated_schema_is_enforced(schema, values, compiler):
    language = Language(compiler.compile(Constraint(("json_schema", json.dumps(schema)))))
    validator = jsonschema.Draft202012Validator(schema)
    assert [json.dumps(each) in language for each in values] == list(map(validator.is_valid, values))


@pytest.mark.parametrize("schema", [COUNTS | {"propertyNames": {"maxLength": 2}}, TEXT | {"format": "json-pointer"}])
def test_a_keyword_that_rules_something_out_is_not_dropped(schema, compiler):
    with pytest.raises(RequestError, match=r"propertyNames|json-pointer"):
        compiler.compile(Constraint(("json_schema", json.dumps(schema))))


@pytest.mark.parametrize("name", ["qwen", "pythonic"])
def test_a_lenient_tool_loses_only_the_patterns_that_cannot_be_enforced(name, replies):
    unenforceable = [TEXT | {"pattern": each} for each in (r"^(?!\.)\w+$", r"(a)\1", r"\bword\b")]
    by_key = {"type": "object", "patternProperties": {"^(?!x)": INTEGER}, "additionalProperties": False}
    parameters = record(a={"anyOf": unenforceable}, b=TEXT | {"pattern": "^b+$"}, c=by_key)
    language, _ = replies(name, **tools(parameters))
    given = [{"a": a, "b": b, "c": {"k": 1}} for a, b in [("aa", "bb"), ("aa", "c"), (1, "bb")]]
    assert [WRITERS[name]([("f", each)]) in language for each in given] == [True, False, False]
    with pytest.raises(RequestError, match="the parameters of f cannot be enforced"):
        replies(name, **tools(parameters, strict=True))


@pytest.mark.parametrize("name", ["qwen", "qwen3_coder"])
def test_a_strict_call_has_no_unlisted_property_at_any_depth(name, replies):
    stops = {"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/stop"}, {"type": "null"}]}}
    parameters = record(to=record(x=INTEGER), via=stops, notes={"type": "object"}) | {
        "$defs": {"stop": record(x=INTEGER)}
    }
    language, _ = replies(name, **tools(parameters, strict=True))
    valid, stray = {"to": {"x": 1}, "via": [{"x": 1}], "notes": {"any": 1}}, {"x": 1, "y": 2}
    given = [valid, valid | {"to": stray}, valid | {"via": [stray]}]
    assert [WRITERS[name]([("f", each)]) in language for each in given] == [True, False, False]


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [record(a=INTEGER), record(b=INTEGER)]},
        record(a=INTEGER) | {"anyOf": [record(b=INTEGER)]},
        record(a=INTEGER) | {"$ref": "#/$defs/base", "$defs": {"base": record(b=INTEGER)}},
        record(a=INTEGER) | {"additionalProperties": INTEGER},
        record(a=INTEGER) | {"required": ["a", "b"]},
    ],
)
def test_closing_forbids_no_property_that_some_part_of_the_schema_allows(schema):
    jsonschema.validate({"a": 1, "b": 2}, closed(schema))


def test_the_prompt_shows_a_strict_schema_as_the_client_wrote_it():
    function = Function("f", parameters=record(to=record(x=INTEGER)), strict=True)
    assert "additionalProperties" in function.schema()["properties"]["to"]
    assert function.described()["parameters"] == record(to=record(x=INTEGER))
