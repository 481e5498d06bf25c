"""The messages and tools that each kind of chat template receives, and DeepSeek V3.2's prompt."""

# ruff: noqa: RUF001

import json
from functools import partial

import msgspec
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from core.api.chat import Call
from core.chat import deepseek_v32
from core.chat.conversation import Conversation
from core.chat.dialect import find_dialect
from core.chat.reasoning import Thinking
from core.chat.reply import Parsed
from core.chat.turn import next_turn
from core.errors import RequestError
from core.testing.models.checkpoints import TEMPLATE, write_tokenizer
from core.text.tokenizer import Tokenizer
from tests.support.chat import DECLARED, TOOL_FORMATS, WEATHER, WRITERS


def template(call, before="", after=""):
    calls = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
    return before + "{% for m in messages %}<{{ m.role }}>{{ m.content }}" + calls + "{% endfor %}<assistant>" + after


def elements(each):
    written = each.replace("K", "{{ key }}").replace("V", "{{ value }}")
    return "{% for key, value in f.arguments.items() %}" + written + "{% endfor %}"


PRINTED = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
BEGIN, END = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>", "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
QWEN3_CODER = "<tool_call>\n<function={{ f.name }}>\n" + elements("<parameter=K>\nV\n</parameter>\n")
QWEN3_CODER += "</function>\n</tool_call>"
TEMPLATES = {
    "r1": template(
        BEGIN + "function<｜tool▁sep｜>{{ f.name + '\n```json\n' + f.arguments }}\n```" + END, "", "<think>"
    ),
    "v3.1": template(
        BEGIN + "{{ f.name + '<｜tool▁sep｜>' + f.arguments }}" + END, "", "{{ '<think>' if thinking else '</think>' }}"
    ),
    "qwen3": template(
        '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>',
        PRINTED,
        "{{ '<think></think>\n' if enable_thinking is false }}",
    ),
    "llama": template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', PRINTED),
    "one call a turn": template(
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}{{ raise_exception("") if not loop.first }}'
    ),
    "one block": template(
        "{{ '' if seen.any else '<｜tool▁calls▁begin｜>' }}{% set seen.any = true %}"
        "<｜tool▁call▁begin｜>{{ f.name + '<｜tool▁sep｜>' + f.arguments }}" + END,
        "{% set seen = namespace(any=false) %}",
    ),
    "qwen3.5": template(QWEN3_CODER, PRINTED, "<think>\n{{ '\n</think>\n\n' if enable_thinking is false }}"),
    "nemotron 3": template(QWEN3_CODER, PRINTED, "<think>{{ '</think>' if enable_thinking is false else '\n' }}"),
    "glm-4.5": template(
        "<tool_call>{{ f.name }}\n" + elements("<arg_key>K</arg_key>\n<arg_value>V</arg_value>\n") + "</tool_call>",
        PRINTED + "{{ '<think></think>' if messages[-1].reasoning_content }}",
    ),
    "glm-4.7": template(
        "<tool_call>{{ f.name }}" + elements("<arg_key>K</arg_key><arg_value>V</arg_value>") + "</tool_call>",
        PRINTED,
        "<think>",
    ),
    "m2": template(
        '<minimax:tool_call>\n<invoke name="{{ f.name }}">\n'
        + elements('<parameter name="K">V</parameter>\n')
        + "</invoke>\n</minimax:tool_call>",
        PRINTED,
        "<think>\n",
    ),
    "kimi": template(
        "<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments }}"
        "<|tool_call_end|><|tool_calls_section_end|>",
        PRINTED + "{{ messages | map(attribute='tool_call_id') | select | join(' ') }}",
        "<think>",
    ),
    "llama 4": template("[{{ f.name }}(" + elements('K="V"') + ")]", PRINTED),
    "foreign": template("[CALL]{{ f | tojson }}", PRINTED),
    "plain": TEMPLATE,
}
ASK = {"role": "user", "content": "Rain?"}


def calling(*cities, **more):
    functions = [
        {"name": "get_weather", "arguments": json.dumps({"city": city}, ensure_ascii=False)} for city in cities
    ]
    calls = [{"id": city, "type": "function", "function": each} for city, each in zip(cities, functions, strict=True)]
    return {"role": "assistant", "content": None, "tool_calls": calls, **more}


def result(city):
    return {"role": "tool", "tool_call_id": city, "content": f"dry in {city}"}


@pytest.fixture(scope="module")
def renderer(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    render = Tokenizer(str(folder)).render_chat
    return lambda name: deepseek_v32.render if name == "v3.2" else partial(render, template=TEMPLATES.get(name, name))


@pytest.fixture
def turn(renderer):
    def make(name, *messages, parsers=("auto", "auto"), **fields):
        conversation = msgspec.convert({"messages": messages, **fields}, Conversation)
        return next_turn(conversation, renderer(name), find_dialect(renderer(name), DECLARED, *parsers))

    return make


@pytest.mark.parametrize(
    ("name", "tool_parser", "reasoning_parser"),
    [
        ("r1", "deepseekv3", "deepseek-r1"),
        ("v3.1", "deepseekv31", "deepseek-v3"),
        ("v3.2", "deepseekv32", "deepseek-v3"),
        ("qwen3", "qwen", "qwen3"),
        ("llama", "llama3", "none"),
        ("qwen3.5", "qwen3_coder", "qwen3"),
        ("nemotron 3", "qwen3_coder", "nemotron_3"),
        ("glm-4.5", "glm", "glm45"),
        ("glm-4.7", "glm47", "glm45"),
        ("m2", "minimax-m2", "minimax"),
        ("kimi", "kimi_k2", "kimi_k2"),
        ("llama 4", "pythonic", "none"),
        ("plain", "qwen", "none"),
    ],
)
def test_auto_finds_the_formats_and_tools_calls_and_results_are_each_shown_once(
    name, tool_parser, reasoning_parser, renderer, turn
):
    dialect = find_dialect(renderer(name), DECLARED, "auto", "auto")
    assert (dialect.tool_call_parser, dialect.reasoning_parser) == (tool_parser, reasoning_parser)
    prompt = turn(name, ASK, calling("Köln"), result("Köln"), tools=[WEATHER]).prompt
    schema, call = json.dumps(WEATHER["function"]["parameters"]), [("get_weather", {"city": "Köln"})]
    assert [prompt.count(each) for each in (schema, WRITERS[tool_parser](call), "dry in Köln")] == [1, 1, 1]
    assert "The weather in a city" not in turn(name, ASK, tools=[WEATHER], tool_choice="none").prompt


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_several_calls_are_written_as_the_model_writes_them(name):
    calls = [("f", {"x": "é", "y": [1]}), ("g", {})]
    written = TOOL_FORMATS[name].write([Call(each, json.dumps(given, ensure_ascii=False)) for each, given in calls])
    assert written == WRITERS[name](calls).replace("functions.g:1", "functions.g:0")


@pytest.mark.parametrize(
    ("call", "written"),
    [
        (
            '[TOOL_CALLS] [{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}]',
            '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "call00000"}]',
        ),
        (
            '[TOOL_CALLS][{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}]',
            '[TOOL_CALLS][{"name": "f", "arguments": {}, "id": "call00000"}]',
        ),
        ("[TOOL_CALLS] [{{ f | tojson }}]", '[TOOL_CALLS] [{"name": "f", "arguments": {}}]'),
        ("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments }}", "[TOOL_CALLS]f[ARGS]{}"),
        (
            "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments }}",
            "[TOOL_CALLS]f[CALL_ID]call00000[ARGS]{}",
        ),
    ],
)
def test_each_of_mistrals_syntaxes_is_detected_and_gets_ids_of_nine_characters(call, written, turn):
    source = template(call + "{{ raise_exception('') if c.id | length != 9 }}", PRINTED)
    made = turn(source, ASK, calling("Köln"), result("Köln"), tools=[WEATHER])
    assert (made.dialect.tool_call_parser, made.dialect.tool_format.write([Call("f", "{}")])) == ("mistral", written)
    assert '{"city": "Köln"}' in made.prompt and "<tool>dry in Köln" in made.prompt


def test_kimis_calls_and_results_are_numbered_through_the_conversation(turn):
    prompt = turn("kimi", ASK, calling("A"), result("A"), calling("B", "C"), result("C"), tools=[WEATHER]).prompt
    assert "functions.get_weather:0 functions.get_weather:2<user>" in prompt
    assert 'functions.get_weather:2<|tool_call_argument_begin|>{"city": "C"}' in prompt


def test_a_template_that_spells_a_known_format_differently_is_still_detected(turn):
    source = template('<tool_call>{"arguments": {{ f.arguments | tojson }}, "name": "{{ f.name }}"}</tool_call>')
    assert '{"arguments": {"city": "A"}, "name"' in turn(source, ASK, calling("A"), tools=[WEATHER]).prompt


def test_a_template_whose_reasoning_is_off_by_default_is_still_qwen3s(turn):
    source = template("", after="<think>{{ '</think>' if enable_thinking is not true }}")
    assert turn(source, ASK).dialect.reasoning_parser == "qwen3"


def test_a_template_that_refuses_a_system_message_gets_the_tools_in_the_users(turn):
    source = template("", "{{ raise_exception('') if messages[0].role == 'system' }}")
    prompt = turn(source, ASK, tools=[WEATHER]).prompt
    assert prompt.startswith("<user>## Tools") and prompt.endswith("as usual.\n\nRain?<assistant>")


def test_the_tokens_around_pythonic_calls_are_not_content(turn):
    source = template("<|tool_call_start|>[{{ f.name }}(" + elements("K='V'") + ")]<|tool_call_end|>")
    events = (
        turn(source, ASK, tools=[WEATHER]).parser().feed("<|tool_call_start|>[get_weather()]<|tool_call_end|>", True)
    )
    assert Parsed.of(events) == Parsed(calls=[Call("get_weather", "{}")])


def test_a_template_with_an_unknown_format_takes_tools_only_under_a_named_parser(turn):
    with pytest.raises(RequestError, match=r"no installed parser reads.*--tool-call-parser") as refusal:
        turn("foreign", ASK, tools=[WEATHER])
    assert refusal.value.param == "tools"
    assert "[CALL]" in turn("foreign", ASK, calling("A"), result("A"), tools=[WEATHER], tool_choice="none").prompt
    named = turn("foreign", ASK, calling("A"), tools=[WEATHER], parsers=("hermes", "auto")).prompt
    assert WRITERS["qwen"]([("get_weather", {"city": "A"})]) in named and "[CALL]" not in named


@pytest.mark.parametrize(
    ("name", "parser", "reply", "expected"),
    [
        ("m2", "minimax", "Hm.</think>So.", Parsed("Hm.", "So.")),
        ("m2", "minimax-append-think", "Hm.</think>So.", Parsed("", "<think>Hm.</think>So.")),
        ("plain", "minimax-append-think", "So.", Parsed("", "So.")),
        ("plain", "mistral", "[THINK]Hm.[/THINK]So.", Parsed("Hm.", "So.")),
    ],
)
def test_a_named_reasoning_parser_brings_its_own_tags_and_place(name, parser, reply, expected, turn):
    assert Parsed.of(turn(name, ASK, parsers=("auto", parser)).parser().feed(reply, final=True)) == expected


def test_a_named_parser_that_the_template_does_not_know_still_gets_its_own_format(turn):
    prompt = turn("qwen3", ASK, calling("Rome"), tools=[WEATHER], parsers=("deepseekv31", "auto")).prompt
    assert WRITERS["deepseekv31"]([("get_weather", {"city": "Rome"})]) in prompt and "<tool_call>" not in prompt


def test_results_follow_the_order_of_their_calls_and_join_the_users_turn(turn):
    prompt = turn("plain", ASK, calling("A", "B"), result("B"), result("A"), ASK).prompt
    responses = "".join(f"<tool_response>\ndry in {city}\n</tool_response>\n" for city in "AB")
    assert prompt.endswith(f"</tool_call><user>{responses}Rain?<assistant>")


def test_a_template_that_takes_one_call_a_turn_gets_each_with_its_result(turn):
    prompt = turn("one call a turn", ASK, calling("A", "B", content="So."), result("B"), result("A"), ASK).prompt
    first, second = (WRITERS["llama3"]([("get_weather", {"city": city})]) + f"<tool>dry in {city}" for city in "AB")
    assert prompt == f"<user>Rain?<assistant>So.{first}<assistant>{second}<user>Rain?<assistant>"


def test_a_template_that_opens_only_its_first_block_of_calls_is_not_given_a_second(turn):
    first, second = ([calling(city), result(city)] for city in "AB")
    assert "<tool>dry in A" in turn("one block", ASK, *first).prompt
    assert "<tool>dry in B" in turn("v3.1", ASK, *first, *second).prompt
    prompt = turn("one block", ASK, *first, *second).prompt
    for city in "AB":
        block = WRITERS["deepseekv31"]([("get_weather", {"city": city})])
        assert f"<assistant>{block}<user><tool_response>\ndry in {city}" in prompt


@pytest.mark.parametrize(
    ("name", "variables", "expected"),
    [
        ("r1", {}, Thinking.BEGUN),
        ("v3.1", {}, Thinking.OFF),
        ("v3.1", {"thinking": True}, Thinking.BEGUN),
        ("v3.2", {"thinking": True}, Thinking.BEGUN),
        ("qwen3", {}, Thinking.OPTIONAL),
        ("qwen3", {"enable_thinking": False}, Thinking.OFF),
        ("plain", {"lead": "<think>"}, Thinking.OFF),
    ],
)
def test_the_prompts_end_says_whether_the_reply_begins_with_reasoning(name, variables, expected, turn):
    assert turn(name, ASK, chat_template_kwargs=variables).thinking is expected


def test_v32_keeps_reasoning_only_after_the_last_user_message(turn):
    earlier = {"role": "assistant", "content": "No.", "reasoning_content": "dropped"}
    messages = ASK, earlier, ASK, calling("A", "B", reasoning_content="kept"), result("A"), result("B")
    system = {"role": "system", "content": "Be brief."}
    calls = WRITERS["deepseekv32"]([("get_weather", {"city": city}) for city in "AB"])
    assert turn("v3.2", system, *messages, chat_template_kwargs={"thinking": True}).prompt == (
        "<｜begin▁of▁sentence｜>Be brief.<｜User｜>Rain?<｜Assistant｜></think>No.<｜end▁of▁sentence｜>"
        f"<｜User｜>Rain?<｜Assistant｜><think>kept</think>\n\n{calls}<｜end▁of▁sentence｜>"
        "\n\n<function_results>\n<result>dry in A</result>\n<result>dry in B</result>\n</function_results>\n\n<think>"
    )
    assert "kept" not in turn("v3.2", *messages).prompt


@pytest.mark.parametrize("source", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}"])
def test_a_template_cannot_leave_its_sandbox(source, turn):
    with pytest.raises(RequestError, match="unsafe"):
        turn(source, ASK)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [WEATHER, WEATHER]}, "tools"),
        ({"tools": [WEATHER], "parsers": ("none", "auto")}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
    ],
)
def test_tools_that_cannot_be_offered_are_refused(fields, param, turn):
    with pytest.raises(RequestError) as refusal:
        turn("plain", ASK, **fields)
    assert refusal.value.param == param


def said(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("guard", "expected"),
    [
        ("false", "<system>A<system>B<user>Rain?<assistant>No.<system>C<user>Rain?"),
        ("not loop.first", "<system>A\n\nB\n\nC<user>Rain?<assistant>No.<user>Rain?"),
        ("true", "<user>A\n\nB\n\nC\n\nRain?<assistant>No.<user>Rain?"),
    ],
)
@pytest.mark.parametrize("reaction", ["{{ raise_exception('') }}", ""], ids=["refuses", "drops"])
def test_every_system_message_reaches_the_model_whichever_the_template_takes(guard, expected, reaction, turn):
    each = (
        "{% if m.role == 'system' and "
        + guard
        + " %}"
        + reaction
        + "{% else %}<{{ m.role }}>{{ m.content }}{% endif %}"
    )
    messages = said("system", "A"), said("developer", "B"), ASK, said("assistant", "No."), said("developer", "C"), ASK
    assert turn("{% for m in messages %}" + each + "{% endfor %}", *messages).prompt == expected


@pytest.mark.parametrize("name", ["r1", "v3.2", "qwen3", "qwen3.5", "llama 4", "plain"])
@pytest.mark.parametrize("arguments", ['{"city": "Cut of', '["Cut of"]'])
def test_an_earlier_call_whose_arguments_are_no_json_object_is_still_shown(name, arguments, turn):
    call = calling("A")
    call["tool_calls"][0]["function"]["arguments"] = arguments
    prompt = turn(name, ASK, call, result("A"), tools=[WEATHER]).prompt
    assert "Cut of" in prompt and (name != "r1" or f"```json\n{arguments}\n```" in prompt)


@pytest.mark.parametrize(
    "thought",
    [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "reasoning", "text": "Hm."},
    ],
)
def test_an_assistants_parts_may_hold_reasoning_and_a_refusal(thought, turn):
    source = "{% for m in messages %}{{ m.reasoning_content }}|{{ m.content }};{% endfor %}"
    parts = [
        thought,
        {"type": "redacted_thinking"},
        {"type": "text", "text": "So."},
        {"type": "refusal", "refusal": "No."},
    ]
    assert turn(source, ASK, said("assistant", parts), ASK).prompt == "|Rain?;Hm.|So.\nNo.;|Rain?;"
    with pytest.raises(RequestError, match="not supported"):
        turn(source, said("user", [thought]))


def test_a_bare_tool_is_completed_only_for_a_template_that_needs_it(turn):
    bare = [{"function": {"name": "f"}}]
    needy = TEMPLATES["qwen3"].replace("tool |", "[tool.function.description, tool.function.parameters] |")
    assert turn(needy, ASK, tools=bare).prompt.startswith('["", {"type": "object", "properties": {}}]')
    assert turn("qwen3", ASK, tools=bare).prompt.startswith('{"type": "function", "function": {"name": "f"}}')


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
@pytest.mark.parametrize("text", ["It is", "It is ", ""])
def test_a_continued_message_and_an_unopened_turn_give_transformers_prompts(content, text, turn):
    source = "{% for m in messages %}<{{ m.role }}>{{ X }}<end>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    source, messages = source.replace("X", content), [ASK, said("assistant", text)]
    for fields in ({"continue_final_message": True}, {"add_generation_prompt": False}):
        (expected,), _ = render_jinja_template([messages], chat_template=source, **fields)
        assert turn(source, *messages, **fields).prompt == expected


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen3", "<think>Let", Thinking.BEGUN),
        ("qwen3", "<think>a</think>So", Thinking.OFF),
        ("r1", "So", Thinking.OFF),
    ],
)
def test_a_continued_message_is_reasoning_only_while_its_tag_is_open(name, text, expected, turn):
    made = turn(name, ASK, said("assistant", text), continue_final_message=True)
    assert made.thinking is expected and made.prompt.endswith(f"<assistant>{text}")


def test_v32_continues_a_message_and_can_leave_a_turn_unopened(turn):
    assert turn("v3.2", ASK, said("assistant", "It"), continue_final_message=True).prompt.endswith("｜></think>It")
    assert turn("v3.2", ASK, add_generation_prompt=False).prompt.endswith("<｜User｜>Rain?")


@pytest.mark.parametrize(("last", "opens"), [(ASK, None), (calling("A"), None), (said("assistant", "It"), True)])
def test_only_an_assistants_text_can_be_continued(last, opens, turn):
    with pytest.raises(RequestError, match="continue_final_message"):
        turn("plain", ASK, last, continue_final_message=True, add_generation_prompt=opens)


def only_with_null_content(call):
    calls = "{% if m.content is none %}{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
    return "{% for m in messages %}<{{ m.role }}>" + calls + "{% else %}{{ m.content }}{% endif %}{% endfor %}"


@pytest.mark.parametrize("closes", ["loop.last", "not loop.first"], ids=["rightly", "as DeepSeek-V3's first"])
@pytest.mark.parametrize("text", [None, "", "Let me see."])
def test_a_template_that_writes_calls_only_beside_null_content_is_detected(closes, text, turn):
    call = "{{ '<｜tool▁calls▁begin｜>' if loop.first else '\n' }}<｜tool▁call▁begin｜>function<｜tool▁sep｜>"
    call += "{{ f.name + '\n```json\n' + f.arguments }}\n```<｜tool▁call▁end｜>"
    call += "{{ '<｜tool▁calls▁end｜>' if " + closes + " }}"
    made = turn(only_with_null_content(call), ASK, calling("A", content=text), result("A"), tools=[WEATHER])
    assert made.dialect.tool_call_parser == "deepseekv3"
    assert all(each in made.prompt for each in (WRITERS["deepseekv3"]([("get_weather", {"city": "A"})]), text or ""))
    assert ("<tool>dry in A" in made.prompt) == (closes == "loop.last" and not text)


def test_an_unknown_format_that_needs_null_content_is_refused(turn):
    with pytest.raises(RequestError, match="no installed parser reads"):
        turn(only_with_null_content("[CALL]{{ f | tojson }}"), ASK, tools=[WEATHER])
