"""The chat prompt, and the parsers that core detects from it."""

# ruff: noqa: RUF001

import json
import shutil

import pytest

from core.backends.chat import core_chat_formats
from core.chat.dialect import find_dialect
from core.planning.inputs.plugins.registry import discover
from core.testing.models import plan_for
from core.text.frontend import Frontend, TextSettings
from core_deepseek_v4.prompt import render

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
TOOL = {"type": "function", "function": {"name": "weather", "description": "Météo", "parameters": {"type": "object"}}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello.", "reasoning_content": "A greeting."},
    {"role": "user", "content": "1+1?"},
]


@pytest.mark.parametrize(
    ("variables", "earlier", "cue"),
    [
        ({}, "</think>", "</think>"),
        ({"thinking": True}, "</think>", "<think>"),
        ({"enable_thinking": True, "drop_thinking": False}, "<think>A greeting.</think>", "<think>"),
    ],
)
def test_earlier_reasoning_is_dropped_unless_it_is_asked_for(variables, earlier, cue):
    expected = f"{BOS}Be brief.<｜User｜>Hi<｜Assistant｜>{earlier}Hello.{EOS}<｜User｜>1+1?"
    assert render(CHAT, None, variables) == f"{expected}<｜Assistant｜>{cue}"
    assert render(CHAT, None, variables, False) == expected


def test_with_tools_reasoning_is_kept_and_results_join_the_users_turn():
    calls = [{"function": {"name": "weather", "arguments": each}} for each in ({"city": "Oslo", "days": [1]}, {})]
    results = [{"role": "tool", "content": each} for each in ("dry", "wet")]
    called = {"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": calls}
    head, turns = render([CHAT[1], called, *results, CHAT[3]], [TOOL], {"thinking": True}).split("<｜User｜>", 1)
    assert (
        head.startswith(f"{BOS}\n\n## Tools\n")
        and f"\n\n{json.dumps(TOOL['function'], ensure_ascii=False)}\n\n" in head
    )
    assert turns.split("\n") == [
        "Hi<｜Assistant｜><think>Look.</think>",
        "",
        "<｜DSML｜tool_calls>",
        '<｜DSML｜invoke name="weather">',
        '<｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>',
        '<｜DSML｜parameter name="days" string="false">[1]</｜DSML｜parameter>',
        "</｜DSML｜invoke>",
        '<｜DSML｜invoke name="weather">',
        "",
        "</｜DSML｜invoke>",
        f"</｜DSML｜tool_calls>{EOS}<｜User｜><tool_result>dry</tool_result>",
        "",
        "<tool_result>wet</tool_result>",
        "",
        "1+1?<｜Assistant｜><think>",
    ]


def test_only_the_maximum_effort_adds_an_instruction_and_only_to_thinking():
    def opening(**variables):
        return render(CHAT, None, variables).removeprefix(BOS)[:9]

    assert opening(thinking=True, reasoning_effort="max") == "Reasoning"
    assert opening(thinking=True, reasoning_effort="high") == opening(reasoning_effort="max") == "Be brief."


@pytest.mark.parametrize("parsers", [("auto", "auto"), ("deepseekv4", "deepseek-v4")])
def test_the_parsers_are_found_with_or_without_their_names(parsers):
    dialect = find_dialect(render, core_chat_formats(), *parsers)
    assert (dialect.tool_call_parser, dialect.reasoning_parser) == ("deepseekv4", "deepseek-v3")
    assert dialect.prints_tools and dialect.arguments_as is dict and not dialect.one_round_only


def test_the_frontend_uses_the_prompt_if_the_tokenizer_has_no_template(saved, tmp_path):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("chat_template.*"))
    frontend = Frontend(plan_for(tmp_path), TextSettings(), discover().chat_formats)
    assert frontend.dialect.tool_call_parser == "deepseekv4"
