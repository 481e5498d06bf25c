"""A model that writes harmony, through the real clients of all three chat protocols."""

import json

import anthropic
import pytest

from tests.support import harmony
from tests.support.scripted import CITY, last_prompt, write_scripted
from tests.support.server import Server

# Each marker is a special token, and a token can occur only once in a script.
SCRIPTS = {
    "Weather?0": [
        *("<|channel|>", "analysis", "<|message|>", "Ask.", "<|end|>", "<|start|>", "assistant to=functions.weather "),
        *("<|constrain|>", 'json<|message|>{"city": "K', 'iel"}', "<|call|>", "This is past the end."),
    ],
    "Weather?1": [f"{harmony.THOUGHT}{harmony.FINAL}Ra", "in.", "<|return|>", "So is this."],
}
CUE = "<cue:Weather?{{ messages | selectattr('role', 'eq', 'tool') | list | length }}>"
ASK = {"role": "user", "content": "Weather?"}
HISTORY = (
    'analysis<|message|>Ask.<|end|><|start|>assistant to=functions.weather<|channel|>commentary json<|message|>{"c'
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    write_scripted(folder := tmp_path_factory.mktemp("harmony"), SCRIPTS, harmony.TEMPLATE + CUE, harmony.MARKERS)
    with Server(folder, "--served-model-name", "tiny", "--log-requests") as server:
        yield server.ready()


def test_chat_completions(served):
    chat = served.openai().chat.completions
    asked = {"model": "tiny", "temperature": 0, "tools": [{"function": {"name": "weather", "parameters": CITY}}]}
    first = chat.create(messages=[ASK], **asked)
    said, (call,) = first.choices[0].message, first.choices[0].message.tool_calls
    assert (said.reasoning_content, said.content, call.function.arguments) == ("Ask.", None, '{"city": "Kiel"}')
    assert (first.choices[0].finish_reason, first.usage.completion_tokens_details.reasoning_tokens) == ("tool_calls", 5)
    result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
    chunks = chat.create(messages=[ASK, said, result], stream=True, **asked)
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == "Rain."
    assert HISTORY in last_prompt(served)


def test_responses(served):
    responses = served.openai().responses
    asked = {"model": "tiny", "temperature": 0, "tools": [{"type": "function", "name": "weather", "parameters": CITY}]}
    first = responses.create(input=[ASK], **asked)
    thought, call = first.output
    assert (thought.content[0].text, call.name, json.loads(call.arguments)) == ("Ask.", "weather", {"city": "Kiel"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    assert responses.create(input=[result], previous_response_id=first.id, **asked).output_text == "Rain."
    assert HISTORY in last_prompt(served)


def test_messages(served):
    messages = anthropic.Anthropic(base_url=str(served.http.base_url), api_key="none").messages
    asked = {"model": "tiny", "max_tokens": 64, "tools": [{"name": "weather", "input_schema": CITY}]}
    with messages.stream(messages=[ASK], **asked) as stream:
        thought, call = stream.get_final_message().content
    assert (thought.thinking, call.name, call.input) == ("Ask.", "weather", {"city": "Kiel"})
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "rain"}]}
    second = messages.create(messages=[ASK, {"role": "assistant", "content": [thought, call]}, result], **asked)
    assert (second.content[-1].text, second.stop_reason) == ("Rain.", "end_turn")
    assert HISTORY in last_prompt(served)
