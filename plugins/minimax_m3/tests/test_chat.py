"""The chat format, on replies spelt out as the model writes them. `~` stands for the token that precedes each tag."""

import json
from contextlib import closing

import msgspec
import pytest
from jinja2 import Template

from core.chat.conversation import Conversation
from core.chat.dialect import find_dialect
from core.chat.reply import Parsed
from core.chat.turn import next_turn
from core.errors import RequestError
from core.grammar.compiler import Compiler
from core.grammar.masks import Masks
from core.messages import Vocabulary
from core.testing import assert_verified
from core_minimax_m3.chat import REASONING, TOOL_CALLS

TEMPLATE = Template(TOOL_CALLS.template)
STOP = {"type": "object", "properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}, "required": ["zip"]}
STOP["properties"]["next"] = {"anyOf": [{"$ref": "#/$defs/Stop"}, {"type": "null"}]}
PROPERTIES = {
    "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "maxItems": 2},
    "note": {"type": ["string", "null"]},
    "mode": {"enum": ["rail", "road"]},
    "code": {"type": "string", "pattern": "^[A-Z]+$"},
    "extra": {"type": "object"},
}
TOOL = {"name": "plan", "parameters": {"type": "object", "properties": PROPERTIES, "$defs": {"Stop": STOP}}}
VALID = [
    (
        "~<stops>~<item>~<zip>01~</zip>~<days>2~</days>~</item>~<item>~<zip>3~</zip>~</item>~</stops>",
        {"stops": [{"zip": "01", "days": 2}, {"zip": "3"}]},
    ),
    (
        '~<stops>~<item>~<zip>~</zip>~<next>{"zip": "4"}~</next>~</item>~</stops>',
        {"stops": [{"zip": "", "next": {"zip": "4"}}]},
    ),
    ("~<stops>~</stops>~<note>~</note>~<extra>~</extra>", {"stops": [], "note": "", "extra": {}}),
    ("~<note>null~</note>~<mode>rail~</mode>", {"note": None, "mode": "rail"}),
    ('~<note>null </note> & "b"\n~</note>~<code>"AB"~</code>', {"note": 'null </note> & "b"\n', "code": "AB"}),
    ("~<extra>~<item>~<item>1~</item>~<item>x~</item>~</item>~</extra>", {"extra": {"item": [1, "x"]}}),
]


def render(messages, tools, variables, cue=True):
    try:
        return TEMPLATE.render(messages=messages, tools=tools, add_generation_prompt=cue, **variables)
    except ValueError as error:  # Detection also tries a call's arguments as a string.
        raise RequestError(str(error)) from error


DIALECT = find_dialect(render, [TOOL_CALLS, REASONING], "auto", "auto")


def turn(**fields):
    fields = {"messages": [{"role": "user", "content": "?"}], "tools": [{"function": TOOL}], **fields}
    return next_turn(msgspec.convert(fields, Conversation), render, DIALECT)


def call(body):
    return f'~<tool_call>\n~<invoke name="plan">{body}~</invoke>\n~</tool_call>'.replace("~", "]<]minimax[>[")


def parse(reply, **fields):
    parser, whole = turn(**fields).parser(), Parsed.of(turn(**fields).parser().feed(reply, True))
    assert (
        Parsed.of([*(event for each in reply for event in parser.feed(each, False)), *parser.feed("", True)]) == whole
    )
    return whole


def test_core_verify_passes_both_formats():
    assert_verified("chat:minimax-m3")


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        *VALID,
        (
            "\n~<stops>\n ~<item>~<zip>5~</zip>\n~</item>\n~ </stops>\n~<code>AB~</code>",
            {"stops": [{"zip": "5"}], "code": "AB"},
        ),
    ],
)
def test_nested_elements_get_the_types_of_their_schemas(body, arguments):
    (parsed,) = parse(call(body)).calls
    assert (parsed.name, json.loads(parsed.arguments)) == ("plan", arguments)


@pytest.mark.parametrize("body", ["~<note>a~</mode>", "~<note>a", "~<stops>x~<item>~</item>~</stops>", "~<other>1"])
def test_a_malformed_call_is_not_run(body):
    assert not parse(call(body)).calls


def test_the_grammar_enforces_nested_schemas():
    masks = Masks(Vocabulary([*(bytes([byte]) for byte in range(256)), b"<end>"], [256], [256]))
    with closing(Compiler()) as compiler:
        grammar = masks.compile(compiler.compile(turn(tool_choice="required").constraint(None))).result()

    def allows(reply):
        masks.start(0, grammar)
        return all(masks.advance(0, [token]) is None for token in [*reply.encode(), 256])

    assert [body for body, _ in VALID if not allows(call(body))] == []
    assert allows("</mm:think>" + call("")) and allows("<mm:think>Hm.</mm:think>" + call(""))
    item = "~<item>~<zip>1~</zip>~</item>"
    invalid = [f"~<stops>{item * 3}~</stops>", "~<stops>~<item>~</item>~</stops>", "~<mode>air~</mode>"]
    invalid += ["~<stops>~<item>~<zip>1~</zip>~<days>x~</days>~</item>~</stops>", '~<code>"ab"~</code>']
    assert [body for body in invalid if allows(call(body))] == []


@pytest.mark.parametrize(
    ("fields", "cue", "reply", "reasoning"),
    [
        ({}, "ai\n", "<mm:think>Hm.</mm:think>Yes.", "Hm."),
        ({}, "ai\n", "</mm:think>Yes.", ""),
        ({}, "ai\n", "Yes.", ""),
        ({"reasoning_effort": "high"}, "<mm:think>", "Hm.</mm:think>Yes.", "Hm."),
        ({"reasoning_effort": "none"}, "</mm:think>", "Yes.", ""),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"thinking_mode": "adaptive"}}, "ai\n", "Yes.", ""),
    ],
)
def test_every_thinking_mode_separates_the_reasoning(fields, cue, reply, reasoning):
    assert turn(**fields).prompt.endswith(cue)
    assert parse(reply, **fields) == Parsed(reasoning, "Yes.")
