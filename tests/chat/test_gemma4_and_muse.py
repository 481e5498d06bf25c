"""The chat formats of Gemma 4 and Muse, on templates that write reasoning and calls as the published ones do."""

import json
from contextlib import closing
from functools import cache, partial

import jsonschema
import msgspec
import pytest

from core.api.chat import Call
from core.chat.conversation import Conversation
from core.chat.dialect import find_dialect
from core.chat.reply import Parsed
from core.chat.turn import next_turn
from core.grammar.compiler import Compiler
from core.testing.conformance.chat_formats import verify_chat_formats
from core.testing.models.checkpoints import write_tokenizer
from core.text.tokenizer import Tokenizer
from tests.support.chat import DECLARED, WEATHER, gemma4
from tests.support.grammars import Language

GEMMA4 = """
{%- macro value(v) -%}
{%- if v is string %}<|"|>{{ v }}<|"|>{% elif v is boolean %}{{ v | lower }}
{%- elif v is mapping %}{{ '{' }}{% for k, each in v | dictsort %}{{ k }}:{{ value(each) }}{{ ',' * (not loop.last) }}
{%- endfor %}}{% elif v is sequence %}[{% for each in v %}{{ value(each) }}{{ ',' * (not loop.last) }}{% endfor %}]
{%- else %}{{ v }}{% endif %}{% endmacro -%}
{{- '<|think|>' if enable_thinking }}{% for tool in tools or [] %}<|tool>{{ value(tool.function) }}<tool|>{% endfor %}
{%- for m in messages %}<|turn>{{ m.role | replace('assistant', 'model') }}{{ '\\n' }}
{%- if m.reasoning_content %}<|channel>thought{{ '\\n' + m.reasoning_content + '\\n' }}<channel|>{% endif %}
{%- for call in m.tool_calls or [] %}<|tool_call>call:{{ call.function.name }}{{ value(call.function.arguments) -}}
<tool_call|>{% endfor %}{{ m.content or '' }}<turn|>{% endfor %}
{%- if add_generation_prompt %}<|turn>model{{ '\\n' }}{% endif %}"""
MUSE = """
{%- if tools %}<|start|>system<|message|>{{ tools | tojson }}<|eot|>{% endif %}
{%- for m in messages %}
{%- if m.reasoning_content %}<|start|>assistant to=self<|message|>{{ m.reasoning_content }}<|eom|>{% endif %}
{%- for call in m.tool_calls or [] %}<|start|>assistant to={{ call.function.name }}<|message|><atem:function_calls>
<atem:invoke name="{{ call.function.name }}">
{% for k, v in call.function.arguments.items() %}<atem:parameter name="{{ k }}">{{ v if v is string else v | tojson -}}
</atem:parameter>
{% endfor %}</atem:invoke>
</atem:function_calls>{{ '<|eot|>' if loop.last else '<|eom|>' }}
{%- else %}<|start|>{{ m.role }}{{ ' to=user' if m.role == 'assistant' }}<|message|>{{ m.content }}<|eot|>{% endfor %}
{%- endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"""
TEMPLATES = {"gemma4": GEMMA4, "muse": MUSE}
KIEL = Call("get_weather", '{"city": "Kiel"}')
NEXT = "<|eom|><|start|>assistant"
THOUGHT = f" to=self<|message|>Hmm.{NEXT}"
TO_KIEL = (
    ' to=get_weather<|message|><atem:function_calls>\n<atem:invoke name="get_weather">\n'
    '<atem:parameter name="city">Kiel</atem:parameter>\n</atem:invoke>\n</atem:function_calls>'
)
CALL_KIEL = gemma4([("get_weather", {"city": "Kiel"})])
UNCLOSED = CALL_KIEL.replace('Kiel<|"|>', "Kiel")


@pytest.fixture(scope="module")
def turn(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))

    @cache
    def found(name):
        render = partial(Tokenizer(str(folder)).render_chat, template=TEMPLATES[name])
        return render, find_dialect(render, DECLARED, "auto", "auto")

    ask = {"messages": [{"role": "user", "content": "Rain?"}], "tools": [WEATHER]}
    return lambda name, **fields: next_turn(msgspec.convert(ask | fields, Conversation), *found(name))


def parsed(turn, pieces):
    parser = turn.parser()
    return Parsed.of([each for piece in pieces for each in parser.feed(piece, False)] + parser.feed("", True))


def language(turn):
    with closing(Compiler()) as compiler:
        return Language(compiler.compile(turn.constraint(None)))


@pytest.mark.parametrize("name", TEMPLATES)
def test_it_passes_core_verify(name, tmp_path):
    (template := tmp_path / "template.jinja").write_text(TEMPLATES[name])
    chosen = [each for each in DECLARED if each.name == name]
    (report,) = verify_chat_formats(chosen, DECLARED, str(template), None, None)
    assert {claim.status for each in report.offers for claim in each.claims} == {"passed"}, str(report)


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("gemma4", "<|channel>thought\nHmm.\n<channel|>Yes.", Parsed("Hmm.", "Yes.")),
        ("gemma4", f"<|channel>thought\n<channel|>Wait.{CALL_KIEL * 2}", Parsed("", "Wait.", [KIEL] * 2)),
        ("gemma4", f"<|channel>thought\nHmm.{CALL_KIEL}", Parsed("Hmm.", calls=[KIEL])),
        ("gemma4", '<|tool_call>call:get_weather{ "city" : "Kiel" }<tool_call|>', Parsed(calls=[KIEL])),
        ("gemma4", '<|tool_call>call:get_weather{<|"|>city<|"|>:<|"|>Kiel<|"|>}<tool_call|>', Parsed(calls=[KIEL])),
        ("gemma4", UNCLOSED, Parsed(content=UNCLOSED)),
        ("muse", f"{THOUGHT} to=user<|message|>Write to=get_weather.", Parsed("Hmm.", "Write to=get_weather.")),
        ("muse", f"{THOUGHT}<|message|>Yes.", Parsed("Hmm.", "Yes.")),
        ("muse", f"{THOUGHT}{TO_KIEL}{NEXT}{TO_KIEL}", Parsed("Hmm.", calls=[KIEL] * 2)),
        ("muse", f" to=user<|message|>Wait.{NEXT}{TO_KIEL}<|eot|>", Parsed("", "Wait.", [KIEL])),
        ("muse", f"{TO_KIEL}{NEXT} to=user<|message|>Wait.", Parsed("", "Wait.", [KIEL])),
        ("muse", TO_KIEL.replace("get_weather", "get_weather.get_weather"), Parsed(calls=[KIEL])),
        ("muse", TO_KIEL.replace("to=get_weather", "to=self"), Parsed(TO_KIEL.partition("<|message|>")[2])),
        ("muse", TO_KIEL[:-40], Parsed(content=TO_KIEL[:-40])),
    ],
)
def test_a_reply_is_parsed_however_it_is_split(turn, name, reply, expected):
    assert parsed(turn(name), [reply]) == parsed(turn(name), reply) == expected


def test_muses_grammar_addresses_each_call_to_its_function(turn):
    required = language(turn("muse", tool_choice="required"))
    assert f"{THOUGHT}{TO_KIEL}{NEXT}{TO_KIEL}" in required and TO_KIEL in required
    assert TO_KIEL.replace("to=get_weather", "to=user") not in required
    names = "search", "use"  # They begin as `self` and `user` do.
    tools = [{"function": WEATHER["function"] | {"name": name}} for name in names]
    optional = language(turn("muse", tools=tools, parallel_tool_calls=False))
    for last in (" to=user<|message|>Yes.", *(TO_KIEL.replace("get_weather", name) for name in names)):
        assert last in optional and THOUGHT + last in optional


PLACE = {"type": "object", "properties": {"x": {"type": "integer", "minimum": 0}, "near": {"$ref": "#/$defs/place"}}}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": ["string", "null"], "minLength": 1, "maxLength": 2}, ["ab", None], ["", "abc", 1]),
        ({"type": "array", "items": {"enum": ["a"]}, "minItems": 2, "maxItems": 3}, [["a"] * 3], [["a"], ["a", "b"]]),
        ({"type": "array", "items": {"type": "boolean"}, "maxItems": 1}, [[], [True]], [[True] * 2, [2]]),
        ({"anyOf": [{"$ref": "#/$defs/place"}, {"const": "a"}]}, [{}, {"x": 1}, "a"], [{"x": -1}, "b"]),
        ({"type": "object", "additionalProperties": {"type": "number"}}, [{"a b": 1.5, "c": 2}], [{"a": "b"}]),
        ({"description": "Any."}, [{"a": ["b", {"c": None}]}, 1], []),
        ({"type": "string", "pattern": "^a+$"}, [], ["b"]),
    ],
)
def test_gemma_4s_grammar_enforces_a_schema_on_its_own_syntax(turn, schema, valid, invalid):
    properties = {"b": schema, "a": {"type": "null"}, "c": {"type": "null"}}
    parameters = {"type": "object", "properties": properties, "required": ["b"], "$defs": {"place": PLACE}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    own = turn("gemma4", tools=tools, tool_choice="required", parallel_tool_calls=False)
    allowed = language(own)
    for value in valid + invalid:
        for others in ({}, {"a": None}, {"a": None, "c": None}):
            assert (gemma4([("f", {"b": value} | others)]) in allowed) == (value in valid), value
    assert gemma4([("f", {"a": None})]) not in allowed
    for reply in allowed.samples(4):
        (call,) = parsed(own, [reply]).calls
        jsonschema.validate(json.loads(call.arguments), parameters)
