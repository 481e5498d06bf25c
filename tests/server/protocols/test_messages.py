"""`/v1/messages`, through Anthropic's client and against its types."""

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.support.scripted import CITY, CONTEXT, KEY, SCRIPTS, last_prompt, typed_events, weather_prompt

WEATHER = {"name": "weather", "input_schema": CITY}
CACHED = {"cache_control": {"type": "ephemeral"}}
EVENT = TypeAdapter(RawMessageStreamEvent)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def claude(scripted):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(
        base_url=str(scripted.http.base_url), api_key=KEY, http_client=http, max_retries=0
    ) as client:
        yield client


def user(content):
    return {"role": "user", "content": content}


def create(claude, stream, **fields):
    """Return a validated message. A stream's events are validated too, and the client adds them up."""
    fields = {"model": "tiny", "max_tokens": 100} | fields
    if not stream:
        return Message.model_validate(claude.messages.create(**fields).to_dict(), strict=True)
    for event in claude.messages.create(**fields, stream=True):
        EVENT.validate_python(event.to_dict(), strict=True)
    with claude.messages.stream(**fields) as events:
        return events.get_final_message()


def results_for(message):
    calls = [each for each in reversed(message.content) if each.type == "tool_use"]
    return [
        {"type": "tool_result", "tool_use_id": each.id, "content": f"rain in {each.input['city']}"} for each in calls
    ]


@both_ways
@pytest.mark.parametrize(("display", "eager"), [("summarized", False), ("omitted", True)])
def test_a_tool_loop_ends_with_the_prompt_that_chat_makes(scripted, claude, stream, display, eager):
    fields = {"system": "Be brief.", "tools": [WEATHER | {"eager_input_streaming": eager}]}
    fields |= {"thinking": {"type": "enabled", "budget_tokens": 1024, "display": display}}
    messages, turns = [user("Weather?")], []
    while not turns or turns[-1].stop_reason == "tool_use":
        counted = claude.messages.count_tokens(model="tiny", messages=messages, **fields)
        turns.append(message := create(claude, stream, messages=messages, **fields))
        assert counted.input_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens
        messages += [{"role": "assistant", "content": message.content}, user(results_for(message))]
    kinds = [[block.type for block in each.content] for each in turns]
    assert kinds == [["thinking", "text", "tool_use"], ["thinking", "tool_use", "tool_use"], ["text"]]
    assert turns[0].content[0].thinking == ("" if display == "omitted" else "One city at a time.")
    assert (message.content[0].text, message.stop_reason) == ("Rain in all three.", "end_turn")
    assert [each.usage.output_tokens_details.thinking_tokens for each in turns] == [3, 2, 0]
    assert message.usage.cache_read_input_tokens > 0
    assert last_prompt(scripted).replace("<thinking:True:>", "") == weather_prompt(scripted, "Be brief.")


def test_a_coding_agents_request_is_served(scripted, claude):
    system = ["x-anthropic-billing-header: cc_version=2.1; cch=a1b2c;", "You write code.", "Be brief."]
    stream = claude.beta.messages.stream(
        model="tiny",
        max_tokens=32_000,
        betas=["interleaved-thinking-2025-05-14", "context-management-2025-06-27"],
        system=[{"type": "text", "text": each} | CACHED for each in system],
        messages=[user([{"type": "text", "text": "Weather?"} | CACHED])],
        tools=[WEATHER | CACHED],
        metadata={"user_id": "someone"},
        thinking={"type": "adaptive"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    with stream as events:
        assert events.get_final_message().content[-1].input == {"city": "Kiel"}
    assert "<system>You write code.\nBe brief.<user>Weather?<assistant><thinking:True:high>" in last_prompt(scripted)


def test_every_kind_of_text_reaches_the_prompt(scripted, claude):
    document = {
        "type": "document",
        "title": "Notes",
        "source": {"type": "text", "media_type": "text/plain", "data": "Wet"},
    }
    earlier = [
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "thinking", "thinking": "Hm.", "signature": "another server's"},
        {"type": "tool_use", "id": "a", "name": "weather", "input": {}},
    ]
    failed = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [document]}
    messages = [user("One"), user("Two"), {"role": "assistant", "content": earlier}]
    messages += [user([{"type": "text", "text": "Go on."}, failed])]
    create(claude, False, messages=messages, thinking={"type": "disabled"}, output_config={"effort": "low"})
    prompt = last_prompt(scripted)
    assert prompt.startswith("<user>One\nTwo<assistant><think>Hm.</think><tool_call>")
    assert "<tool>The tool failed.\nNotes\nWet<user>Go on.<assistant><thinking:False:" in prompt


@both_ways
def test_the_stop_reason_says_why_the_reply_ended(claude, stream):
    def ending(**fields):
        message = create(claude, stream, messages=[user("Weather?")], **fields)
        return message.stop_reason, message.stop_sequence, message.content[-1].text

    assert ending(stop_sequences=["ok."]) == ("stop_sequence", "ok.", "I will lo")
    assert ending(max_tokens=4) == ("max_tokens", None, "I will")
    used = claude.messages.count_tokens(model="tiny", system="x", messages=[user("Weather?")]).input_tokens
    assert ending(system="x" * (CONTEXT - used - 3)) == ("model_context_window_exceeded", None, "I will")


@both_ways
def test_a_call_that_breaks_off_is_only_text(claude, stream):
    message = create(claude, stream, messages=[user("Stumble!")], tools=[WEATHER])
    assert ([each.text for each in message.content], message.stop_reason) == (
        ["".join(SCRIPTS["Stumble!0"])],
        "end_turn",
    )


def test_a_last_assistant_turn_is_continued(scripted, claude):
    message = create(claude, False, messages=[user("Hi"), {"role": "assistant", "content": "Rain"}])
    assert (last_prompt(scripted), message.content[0].text) == ("<user>Hi<assistant>Rain", " in all three.")


def test_a_format_and_a_forced_call_are_enforced(server):
    fields = {"messages": [user("Hi")], "max_tokens": 500, "chat_template_kwargs": {"lead": "</think>"}}
    answer = server.post(
        "/v1/messages", **fields, output_config={"format": {"type": "json_schema", "schema": {"const": 1}}}
    )
    assert answer["content"] == [{"type": "text", "text": "1"}]
    for choice in ({"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "wait"}):
        answer = server.post("/v1/messages", **fields, tools=[{"name": "wait", "input_schema": {}}], tool_choice=choice)
        assert [(each["name"], each["input"]) for each in answer["content"]] == [("wait", {})]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tool 'web_search_20250305'"),
        ({"messages": [user([{"type": "document", "source": {"type": "base64"}}])]}, "source.type: 'base64' is not"),
        ({"messages": [user([{"type": "container_upload"}])]}, "'container_upload' is not supported"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        ({"max_tokens": None}, "max_tokens"),
        ({"stop_sequences": ["x" * 2000]}, "stop_sequences takes at most"),
        ({"system": "x" * CONTEXT}, "prompt is too long: "),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(scripted, fields, named):
    response = scripted.http.post("/v1/messages", json={"messages": [user("Hi")], "max_tokens": 1} | fields)
    error = ErrorResponse.model_validate(response.json()).error
    assert (response.status_code, error.type) == (400, "invalid_request_error") and named in error.message


def test_errors_have_anthropics_types(claude):
    ask = {"messages": [user("Hi")], "max_tokens": 1}
    with pytest.raises(anthropic.AuthenticationError) as wrong_key:
        claude.with_options(api_key=KEY[:-1]).messages.create(model="tiny", **ask)
    with pytest.raises(anthropic.NotFoundError) as wrong_model:
        claude.messages.create(model="other", **ask)
    kinds = [ErrorResponse.model_validate(each.value.body).error.type for each in (wrong_key, wrong_model)]
    assert kinds == ["authentication_error", "not_found_error"]


def test_a_stream_that_fails_ends_with_an_error_event(server, failing_grammar):
    body = {"messages": [user("Hi")], "max_tokens": 20, "stream": True} | failing_grammar
    last = typed_events(server.http.post("/v1/messages", json=body))[-1]
    assert "too complex" in ErrorResponse.model_validate(last).error.message


def test_a_stream_with_nothing_to_show_sends_pings(server):
    hidden = {"thinking": {"type": "adaptive", "display": "omitted"}, "chat_template_kwargs": {"lead": "<think>"}}
    body = {"messages": [user("Hi")], "max_tokens": 200, "ignore_eos": True, "stream": True} | hidden
    events = typed_events(server.http.post("/v1/messages", json=body))
    assert {"type": "ping"} in events and "thinking_delta" not in str(events)
