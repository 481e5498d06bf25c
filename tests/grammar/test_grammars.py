"""What the grammars allow, checked with Python's `re`, jsonschema and the parsers. Each token is one byte."""

import json
import re

import jsonschema
import pytest

from core.errors import RequestError
from core.grammar import compiler as compiler_module
from core.grammar.compiler import Compiler, Constraint
from core.grammar.masks import Masks
from core.messages import Vocabulary
from tests.support.chat import TOOL_FORMATS
from tests.support.grammars import RESERVED, WRITERS, Language

POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"], "additionalProperties": False}
SCHEMAS = {
    "get": {
        "properties": {
            "text": {"type": "string"},
            "unit": {"type": "string", "enum": ["C", "Celsius"]},
            "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
            "at": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
        },
        "required": ["text", "at"],
        "$defs": {"point": POINT},
    },
    "get_all": None,
    "pick": {"anyOf": [POINT, {"type": "object", "properties": {}, "additionalProperties": False}]},
}
TOOLS = [{"function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
USUAL = [("get", {"text": "a <b>\n", "unit": "Celsius", "at": [{"x": 1}, {"x": -2}]}), ("get_all", {})]
every_format = pytest.mark.parametrize("name", TOOL_FORMATS)
every_format_that_text_may_precede = pytest.mark.parametrize("name", RESERVED)


def assert_valid(calls):
    for call in calls:
        jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name] or {"const": {}})


@pytest.mark.parametrize(
    ("kind", "source", "pattern"),
    [
        ("regex", r"^\d{2}/(é|b+)$", r"[0-9]{2}/(é|b+)"),
        ("ebnf", 'root ::= item ("," item)?\nitem ::= [a-c] | "(" item ")"', r"\(*[a-c]\)*(,\(*[a-c]\)*)?"),
        ("ebnf", 'start: WORD "!"\nWORD: /[xy]{1,3}/', r"[xy]{1,3}!"),
    ],
)
def test_a_regex_or_a_grammar_gives_only_its_own_texts(kind, source, pattern, compiler):
    texts = set(Language(compiler.compile(Constraint((kind, source)))).samples())
    assert len(texts) > 5 and all(re.fullmatch(pattern, text) for text in texts)


def test_a_padding_id_of_the_vocabulary_is_never_allowed(compiler):
    masks = Masks(Vocabulary([b"a", b"", b"<end>", b""], [2], [2]))
    masks.start(0, masks.compile(compiler.compile(Constraint(("regex", ".*")))).result())
    assert masks.bitmasks([0], [[]])[0, 0, 0] == 0b0101


def test_json_may_be_compact_spaced_or_indented_but_not_blank_without_end(compiler):
    language = Language(compiler.compile(Constraint(("json_schema", json.dumps(SCHEMAS["get"])))))
    for style in ({"separators": (",", ":")}, {}, {"indent": 4}, {"indent": "\t"}):
        assert json.dumps(USUAL[0][1], **style) in language
    assert json.dumps(USUAL[0][1]).replace(":", ":" + "\n" * 40, 1) not in language


@every_format
def test_a_required_call_always_parses_and_fits_its_schema(name, replies):
    language, read = replies(name, tools=TOOLS, tool_choice="required")
    parsed = list(map(read, language.samples(8)))
    assert all(each.calls and not each.content for each in parsed)
    assert_valid([call for each in parsed for call in each.calls])
    assert all(WRITERS[name]([call]) in language for call in USUAL)
    assert (WRITERS[name](USUAL) in language) == (name != "llama3")


@every_format
def test_a_named_call_comes_once_after_the_reasoning(name, replies):
    language, read = replies(name, "<think>", tools=TOOLS, tool_choice={"function": {"name": "get"}})
    for parsed in map(read, language.samples(2)):
        assert [call.name for call in parsed.calls] == ["get"]
        assert_valid(parsed.calls)
    assert "Why?\n</think>\n\n" + WRITERS[name](USUAL[:1]) in language
    assert "Why?" not in language


@every_format_that_text_may_precede
def test_without_parallel_calls_a_reply_is_text_or_ends_with_one_valid_call(name, replies):
    language, _ = replies(name, tools=TOOLS, parallel_tool_calls=False)
    one, lead = WRITERS[name](USUAL[:1]), "" if name == "llama3" else "Let me see.\n\n"
    assert all(each in language for each in ("Just <b> text.", one, lead + one, f"<think>a</think>\n\n{lead}{one}"))
    assert not any(each in language for each in (WRITERS[name](USUAL), WRITERS[name]([("get", {})])))


@every_format_that_text_may_precede
@pytest.mark.parametrize("prompt", ["", "<think>"])
def test_reasoning_may_mention_the_marker_of_a_call_without_making_one(name, prompt, replies):
    language, _ = replies(name, prompt, tools=TOOLS, parallel_tool_calls=False)
    thought, one = f"<think>I could use {TOOL_FORMATS[name].opening} here.", WRITERS[name](USUAL[:1])
    assert all(f"{thought}</think>\n\n{answer}" in language for answer in (one, "No need."))
    assert thought not in language


@every_format
def test_with_a_schema_and_tools_a_reply_is_one_or_the_other(name, replies):
    language, _ = replies(name, answer=("json_schema", json.dumps(POINT)), tools=TOOLS)
    call = "<|python_tag|>" * (name == "llama3") + WRITERS[name](USUAL[:1])
    assert all(each in language for each in ('{"x": 1}', call, '<think>\n{"y"</think>\n\n{"x": 1}'))
    assert not any(each in language for each in ("Text", '{"x": 1}' + call, "<think>a</think>"))


@pytest.mark.parametrize("name", ["deepseekv32", "qwen3_coder", "glm47"])
def test_a_raw_string_keeps_to_its_length(name, replies):
    schema = {"properties": {"x": {"type": "string", "minLength": 2, "maxLength": 3}}}
    language, _ = replies(name, tools=[{"function": {"name": "f", "parameters": schema}}], tool_choice="required")
    assert [WRITERS[name]([("f", {"x": "é<\n4"[:count]})]) in language for count in range(5)] == [0, 0, 1, 1, 0]


@pytest.mark.parametrize("fields", [{"tool_choice": "required"}, {"parallel_tool_calls": False}])
def test_a_format_without_a_grammar_refuses_to_enforce_calls(fields, replies, monkeypatch):
    monkeypatch.setattr(TOOL_FORMATS["qwen"], "call_rule", lambda *_: None)
    with pytest.raises(RequestError, match="qwen has no grammar"):
        replies("qwen", tools=TOOLS, **fields)


def test_pythonic_calls_are_not_enforced_within_text(replies):
    with pytest.raises(RequestError, match="cannot tell text from calls"):
        replies("pythonic", tools=TOOLS, parallel_tool_calls=False)


@pytest.mark.parametrize("name", ["qwen3_coder", "pythonic"])
def test_python_constants_are_allowed_only_where_the_schema_allows_their_values(name, replies):
    properties = {"a": {"type": "boolean"}, "b": {"type": "boolean", "const": True}, "c": {"type": ["integer", "null"]}}
    tools = [{"function": {"name": "f", "parameters": {"properties": properties}}}]
    language, read = replies(name, tools=tools, tool_choice="required")
    allowed = [{}, {"a": False}, {"c": None}, {"a": True, "c": None}]
    for given in [*allowed, {"b": False}, {"a": None}, {"c": True}]:
        text = WRITERS[name]([("f", given)]).replace("true", "True").replace("false", "False").replace("null", "None")
        assert (text in language) == (given in allowed)
        assert json.loads(read(text).calls[0].arguments) == given


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(replies):
    function = {"name": "f", "parameters": {"properties": {"x": {"type": "array", "uniqueItems": True}}}}
    replies("qwen", tools=[{"function": function}], tool_choice="required")
    with pytest.raises(RequestError, match="uniqueItems"):
        replies("qwen", tools=[{"function": function | {"strict": True}}])


@every_format
def test_enforced_arguments_are_an_object_whatever_else_the_schema_allows(name, replies):
    tools = [{"function": {"name": "f", "parameters": POINT | {"type": ["null", "object"]}}}]
    language, read = replies(name, tools=tools, tool_choice="required")
    call = WRITERS[name]([("f", {"x": 1})])
    assert call in language and all(read(text).calls for text in language.samples(4))
    assert '{"x": 1}' not in call or call.replace('{"x": 1}', "null") not in language


@pytest.mark.parametrize("answer", [None, ("regex", "a")])
@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"type": "string"}, "must have the type object, not 'string'"),
        ({"properties": {"x": {"type": "str"}}}, "cannot be enforced: Invalid type: str"),
    ],
)
def test_a_tool_that_cannot_be_enforced_is_named(replies, answer, parameters, cause):
    lenient = {"function": {"name": "lenient", "parameters": {"properties": {"x": {"uniqueItems": True}}}}}
    tools = [lenient, {"function": {"name": "bad", "parameters": parameters}}]
    with pytest.raises(RequestError) as refusal:
        replies("qwen", answer=answer, tools=tools, parallel_tool_calls=False)
    assert (str(refusal.value), refusal.value.param) == (f"the parameters of bad {cause}", "tools")


def chained(count):
    links = {str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(count)}
    return json.dumps({"$ref": "#/$defs/0", "$defs": links | {str(count): {}}})


@pytest.mark.parametrize(
    ("kind", "source", "cause"),
    [
        ("json_schema", "{", "Expecting"),
        ("json_schema", "[]", "JSON object"),
        ("json_schema", '{"type": "sandwich"}', "sandwich"),
        ("json_schema", '{"$ref": "#/nowhere"}', "nowhere"),
        ("json_schema", '{"type": "integer", "minimum": 2, "maximum": 1}', "minimum"),
        ("json_schema", chained(8000), "nested too deeply"),
        ("regex", "(a", "unclosed"),
        ("regex", "a(?=b)", "look-around"),
        ("regex", r"[^\s\S]", "allows no next token"),
        ("regex", "\ud83d", "surrogate"),
        ("ebnf", "root ::= missing", "missing"),
        ("ebnf", 'other ::= "a"', "root"),
        ("ebnf", "root ::= " + "(" * 5000, "nested too deeply"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_grammar_is_a_bad_request_and_the_next_still_compiles(kind, source, cause, compiler):
    with pytest.raises(RequestError, match=cause) as refusal:
        compiler.compile(Constraint((kind, source)))
    assert (refusal.value.param, refusal.value.status) == (kind, 400)
    assert compiler.compile(Constraint(("regex", f"a{{{len(source)}}}")))


def test_a_grammar_that_takes_too_long_is_refused(monkeypatch):
    monkeypatch.setattr(compiler_module, "_TIMEOUT_S", 1e-4)
    schema = {"properties": {f"k{n}": {"type": "string", "maxLength": n} for n in range(3000)}}
    with pytest.raises(RequestError, match="to compile"):
        Compiler().compile(Constraint(("json_schema", json.dumps(schema))))
