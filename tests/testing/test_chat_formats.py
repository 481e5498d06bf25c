"""A chat format from `core new-plugin` is verified, planned and used, and `core verify` finds faults planted in it."""

import re
import subprocess
from pathlib import Path

import msgspec
import pytest

from core import Engine
from core.api import ChatFormat
from core.chat.conversation import Conversation
from core.chat.dialect import find_dialect
from core.errors import CoreError
from core.planning.inputs.plugins.registry import CORE_DISTRIBUTION, collect, discover
from core.testing import assert_verified
from core.testing.conformance.chat_formats import verify_chat_formats
from tests.planning.support import plugin
from tests.support.chat import DECLARED, WEATHER

GUIDE = Path(__file__).parents[2] / "docs/plugin-authors/adding-a-chat-format.md"


def test_a_new_format_is_verified_planned_and_detected(scaffold, core, plan, tiny, tmp_path):
    name, folder = scaffold("chat"), tiny("qwen3-moe")[0]
    status, output, _ = core("verify", f"core-{name}")
    assert status == 0 and f"chat:{name}: 14 cases passed" in output
    assert plan(folder, "--device cpu --tool-call-parser", name).json["ok"]
    assert not plan(folder, "--device cpu --reasoning-parser", name).json["ok"]

    (declared,) = [each for each in discover().chat_formats if each.name == name]
    (template := tmp_path / "template.jinja").write_text(declared.template)
    frontend = Engine(folder, device="cpu", max_total_tokens=1024, chat_template=str(template))._frontend
    _, turn = frontend.chat(
        msgspec.convert({"messages": [{"role": "user", "content": "?"}], "tools": [WEATHER]}, Conversation)
    )
    assert turn.dialect.tool_call_parser == name and turn.prompt.startswith('<tool>{"name": "get_weather"')


@pytest.mark.parametrize(
    ("old", "new", "failing"),
    [
        (
            'yield from reader.expect("(")',
            "yield from reader.expect('(' if reader.text[reader.position + 1 :] else '!')",
            "in the chunks",
        ),
        ("reader.json(CallDelta)", "reader.json(lambda piece: CallDelta(piece.replace('12', '21')))", "every type"),
        ("rules.json(schema, lenient)", "rules.json({}, lenient)", "the grammar allows '"),
        ("'</calls>' if loop.last else '; '", "'</calls>' if loop.last else ' & '", "several calls"),
        ("parser:Format", "parser:Missing", "did not load: AttributeError"),
    ],
)
def test_a_planted_fault_is_found(scaffold, old, new, failing):
    with pytest.raises(AssertionError) as failure:
        assert_verified(f"chat:{scaffold('chat', old, new)}")
    assert re.search(rf"\n\n    .*{re.escape(failing)}.*\n      core verify chat:", str(failure.value))


@pytest.mark.parametrize("edits", [1, 2])
def test_the_guides_edits_first_break_the_format_and_then_mend_it(scaffold, core, tmp_path, edits):
    name = scaffold("chat")
    for command in re.findall(r"^sed .*?\.py$", GUIDE.read_text(), re.M | re.S)[:edits]:
        own = command.replace("acme/core_acme", f"{name}/core_{name.replace('-', '_')}")
        subprocess.run(["bash", "-ec", own], cwd=tmp_path, check=True)
    assert core("verify", f"chat:{name}")[0] == 2 - edits


def test_a_built_in_format_is_checked_against_a_given_template(core, tmp_path):
    answer = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    cue = "{{ '<assistant>' if add_generation_prompt }}{{ '<think></think>' if enable_thinking is false }}"
    (file := tmp_path / "t.jinja").write_text("{% for m in messages %}<{{ m.role }}>" + answer + "{% endfor %}" + cue)
    assert "chat:qwen3: 3 cases passed" in core("verify chat:qwen3 --chat-template", file)[1]
    status, output, _ = core("verify chat:deepseek-r1 --chat-template", file)
    assert status == 1 and "takes this template for qwen3" in output
    for arguments, cause in [("chat:qwne", "did you mean chat:qwen?"), (f"torch --chat-template {file}", "chat:NAME")]:
        status, _, errors = core("verify", arguments)
        assert status == 2 and cause in errors


@pytest.mark.slow
def test_every_built_in_format_passes_alone():
    reports = list(verify_chat_formats(DECLARED, DECLARED, None, None, None))
    assert len(reports) == len({each.name for each in DECLARED})
    assert [str(each) for each in reports if each.failed or not each.ran] == []


def test_a_name_of_both_kinds_is_not_faulted_for_a_template_without_reasoning(core, tmp_path):
    calls = "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments }}{% endfor %}"
    (file := tmp_path / "t.jinja").write_text("{% for m in messages %}<s>{{ m.content }}" + calls + "{% endfor %}")
    status, output, _ = core("verify chat:mistral --chat-template", file)
    assert status == 0 and "the template has no reasoning" in output


@pytest.mark.parametrize(("name", "cause"), [("hermes", "taken by core-serve"), ("none", "cannot be called none")])
def test_a_new_format_cannot_take_a_name_that_the_flag_already_has(core, name, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, errors = core("new-plugin chat", name)
    assert status == 2 and cause in errors


def test_built_in_names_and_aliases_yield_to_a_plugin():
    theirs = ChatFormat(name="glm47", kind="tool_call", factory="acme:Format", aliases=["hermes"])
    registry = collect([(CORE_DISTRIBUTION, plugin(*DECLARED)), ("acme", plugin(theirs))])
    tool_calls = {each.name: each for each in registry.chat_formats if each.kind == "tool_call"}
    assert tool_calls["glm47"] is theirs and tool_calls["qwen"].aliases == ["qwen25"]
    assert len(registry.yielded) == 2 and not registry.failures


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"name": "none"}, "called none"), ({"kind": "tools"}, "kind of"), ({"factory": int}, "string")],
)
def test_a_malformed_declaration_skips_its_plugin(fields, cause):
    declared = ChatFormat(**{"name": "acme", "kind": "tool_call", "factory": "acme:Format"} | fields)
    assert cause in collect([("acme", plugin(declared))]).failures[0]


def test_a_format_that_does_not_load_stops_only_a_server_that_names_it(caplog):
    declared = [*DECLARED, ChatFormat(name="acme", kind="tool_call", factory="builtins:dict")]
    assert find_dialect(lambda *_: "", declared, "auto", "auto").tool_call_parser == "qwen"
    assert "acme did not load" in caplog.text
    with pytest.raises(CoreError, match="returned dict, not a ToolCallFormat"):
        find_dialect(lambda *_: "", declared, "acme", "auto")
