"""Harmony, gpt-oss's format: its prompts, replies and grammars."""

import json
from contextlib import closing
from functools import partial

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
from tests.support.chat import DECLARED, WEATHER
from tests.support.grammars import Language
from tests.support.harmony import FINAL, TEMPLATE, THOUGHT

ASK = {"role": "user", "content": "Rain?"}
KIEL = Call("get_weather", '{"city": "Kiel"}')
CHANNEL_FIRST = f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{KIEL.arguments}"
RECIPIENT_FIRST = f" to=functions.get_weather<|channel|>commentary json<|message|>{KIEL.arguments}"
UNKNOWN = CHANNEL_FIRST.replace("get_weather", "other")


@pytest.fixture(scope="module")
def turn(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    render = partial(Tokenizer(str(folder)).render_chat, template=TEMPLATE)
    dialect = find_dialect(render, DECLARED, "auto", "auto")
    return lambda *messages, **fields: next_turn(
        msgspec.convert({"messages": [ASK, *messages], **fields}, Conversation), render, dialect
    )


def parsed(turn, pieces):
    parser = turn.parser()
    return Parsed.of([each for piece in pieces for each in parser.feed(piece, False)] + parser.feed("", True))


def test_it_passes_core_verify(tmp_path):
    (template := tmp_path / "template.jinja").write_text(TEMPLATE)
    chosen = [each for each in DECLARED if each.name == "gpt-oss"]
    (report,) = verify_chat_formats(chosen, DECLARED, str(template), None, None)
    assert [(each.failures, each.passed > 0) for each in report.offers] == [([], True)] * 4


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"{THOUGHT}{FINAL}Yes.", Parsed("Hmm.", "Yes.")),
        (f"{THOUGHT * 2}<|channel|>final <|constrain|>json<|message|>{{}}<|return|>", Parsed("Hmm.\nHmm.", "{}")),
        (f"{FINAL}Write to=functions.f.", Parsed(content="Write to=functions.f.")),
        (THOUGHT + CHANNEL_FIRST, Parsed("Hmm.", calls=[KIEL])),
        (f"{RECIPIENT_FIRST}<|call|>", Parsed(calls=[KIEL])),
        (CHANNEL_FIRST.replace("commentary", "analysis"), Parsed(calls=[KIEL])),
        (f"{CHANNEL_FIRST}<|end|><|start|>assistant{RECIPIENT_FIRST}", Parsed(calls=[KIEL, KIEL])),
        (f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{CHANNEL_FIRST}", Parsed("", "Wait.", [KIEL])),
        (f"<|channel|>analysis<|message|>{RECIPIENT_FIRST}", Parsed(RECIPIENT_FIRST)),
        (THOUGHT + UNKNOWN, Parsed("Hmm.", UNKNOWN)),
        (CHANNEL_FIRST[:-3], Parsed(content=CHANNEL_FIRST[:-3])),
        (f"{THOUGHT}<|channel|>fin", Parsed("Hmm.")),
        (THOUGHT.removesuffix("assistant"), Parsed("Hmm.")),
        ("No header.", Parsed(content="No header.")),
    ],
)
def test_a_reply_is_parsed_alike_however_it_is_chunked(turn, reply, expected):
    asked = turn(tools=[WEATHER])
    for pieces in (list(reply), *([reply[:place], reply[place:]] for place in range(len(reply)))):
        assert parsed(asked, pieces) == expected


def test_earlier_calls_keep_their_reasoning_and_get_a_message_each(turn):
    calls = [{"id": each, "function": {"name": KIEL.name, "arguments": KIEL.arguments}} for each in "ab"]
    results = [{"role": "tool", "tool_call_id": each, "content": "dry"} for each in "ab"]
    said = {"role": "assistant", "reasoning_content": "Hmm.", "content": "Wait.", "tool_calls": calls}
    prompt = turn(said, *results, tools=[WEATHER], reasoning_effort="high").prompt
    one_round = f"<|start|>assistant{RECIPIENT_FIRST}<|call|><|start|>tool<|message|>dry<|end|>"
    assert prompt.endswith(f"analysis<|message|>Hmm.\nWait.<|end|>{one_round * 2}<|start|>assistant")
    assert "Reasoning: high" in prompt


@pytest.mark.parametrize("begun", ["", "It is"])
def test_a_continued_answer_has_no_header(turn, begun):
    continued = turn({"role": "assistant", "content": begun}, continue_final_message=True)
    assert continued.prompt.endswith(FINAL + begun)
    assert parsed(continued, [" to=day"]) == Parsed(content=" to=day")


@pytest.mark.parametrize(
    ("fields", "answer", "allowed"),
    [
        ({}, ("regex", "[0-9]+"), ["number"]),
        ({"tools": [WEATHER]}, ("regex", "[0-9]+"), ["number", "call"]),
        ({"tools": [WEATHER], "tool_choice": "required"}, None, ["call"]),
        ({"tools": [WEATHER], "parallel_tool_calls": False}, None, ["number", "words", "call"]),
    ],
)
def test_a_grammar_applies_to_the_message_after_the_reasoning(turn, fields, answer, allowed):
    with closing(Compiler()) as compiler:
        language = Language(compiler.compile(turn(**fields).constraint(answer)))
    replies = {
        "number": [f"{FINAL}12"],
        "words": [f"{FINAL}Twelve."],
        "call": [CHANNEL_FIRST, RECIPIENT_FIRST],
        "never": ["12", UNKNOWN, CHANNEL_FIRST.replace(KIEL.arguments, json.dumps({"city": 1}))],
    }
    for kind, texts in replies.items():
        assert {lead + each in language for each in texts for lead in ("", THOUGHT)} == {kind in allowed}, kind
