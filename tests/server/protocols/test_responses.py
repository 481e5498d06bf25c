"""`/v1/responses`, through OpenAI's client and against its types."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.scripted import CITY, KEY, SCRIPTS, last_prompt, typed_events, weather_prompt
from tests.support.server import error_of

WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: HUNK+"}
FILES = {
    "type": "namespace",
    "name": "files",
    "description": "Edits files.",
    "tools": [{"type": "custom", "name": "patch", "format": GRAMMAR}],
}
EVENT = TypeAdapter(ResponseStreamEvent)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def responses(scripted):
    with scripted.openai() as client:
        yield client.with_options(api_key=KEY, max_retries=0).responses


def create(responses, stream, **fields):
    """Return a validated response. A stream's events are validated too, and must add up to it."""
    if not stream:
        return Response.model_validate_json(
            responses.with_raw_response.create(model="tiny", **fields).text, strict=True
        )
    events = [EVENT.validate_python(each.to_dict()) for each in responses.create(model="tiny", stream=True, **fields)]
    response = events[-1].response
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert [each.type for each in events[:2]] == ["response.created", "response.in_progress"]
    assert events[-1].type == f"response.{response.status}"
    assert [each.output_index for each in events[2:-1]] == sorted(each.output_index for each in events[2:-1])
    for index, item in enumerate(response.output):
        added, *middle, done = (each for each in events[2:-1] if each.output_index == index)
        assert (added.type, added.item.id, done.item) == ("response.output_item.added", item.id, item)
        assert {each.item_id for each in middle} == {item.id}
        assert "".join(each.delta for each in middle if each.type.endswith(".delta")) == text_of(item)
    return response


def text_of(item):
    return item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None) or item.input


def results_for(response):
    calls = [each for each in response.output if each.type == "function_call"]
    cities = [json.loads(each.arguments)["city"] for each in calls]
    results = [{"call_id": call.call_id, "output": f"rain in {city}"} for call, city in zip(calls, cities, strict=True)]
    return [{"type": "function_call_output", **each} for each in reversed(results)]


@both_ways
@pytest.mark.parametrize("history", ["previous_response_id", "items", "encrypted", "references"])
def test_a_tool_loop_ends_with_the_prompt_that_chat_makes(scripted, responses, stream, history):
    fields = {"instructions": "Be brief.", "tools": [WEATHER], "input": [{"role": "user", "content": "Weather?"}]}
    fields |= {"store": history in ("previous_response_id", "references"), "include": ["reasoning.encrypted_content"]}
    turns = []
    for _ in range(3):
        turns.append(response := create(responses, stream, **fields))
        items = [each.to_dict() for each in response.output]
        if history == "previous_response_id":
            fields |= {"previous_response_id": response.id, "input": results_for(response)}
            continue
        if history == "encrypted":
            items = [each | {"content": None} if each["type"] == "reasoning" else each for each in items]
        elif history == "references":
            items = [{"id": each["id"]} for each in items]
        fields["input"] += items + results_for(response)
    assert [[(item.type, text_of(item)) for item in each.output] for each in turns] == [
        [("reasoning", "One city at a time."), ("message", "I will look."), ("function_call", '{"city": "Kiel"}')],
        [("reasoning", "Two more."), ("function_call", '{"city": "Rome"}'), ("function_call", '{"city": "Oslo"}')],
        [("message", "Rain in all three.")],
    ]
    assert [each.usage.output_tokens_details.reasoning_tokens for each in turns] == [3, 2, 0]
    assert turns[-1].usage.input_tokens_details.cached_tokens > 0
    assert last_prompt(scripted) == weather_prompt(scripted, "Be brief.")


def test_the_clients_stream_helper_follows_the_events(responses):
    with responses.stream(model="tiny", input="Weather?", tools=[WEATHER]) as stream:
        snapshots = {each.type: each.snapshot for each in stream if hasattr(each, "snapshot")}
        assert stream.get_final_response().output_text == snapshots["response.output_text.delta"] == "I will look."
    assert snapshots["response.function_call_arguments.delta"] == '{"city": "Kiel"}'


@both_ways
def test_a_coding_agent_runs_a_free_form_tool_in_a_namespace(scripted, responses, stream):
    said = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Patch!"}]}]
    fields = {"tools": [WEATHER | {"strict": False}, FILES], "store": False, "prompt_cache_key": "thread"}
    fields |= {"reasoning": {"effort": "high", "summary": "auto"}, "text": {"verbosity": "low"}, "metadata": {"a": "b"}}
    fields |= {"extra_body": {"client_metadata": {}}, "extra_headers": {"OpenAI-Beta": "responses=experimental"}}
    (call,) = create(responses, stream, input=said, **fields).output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", '-a\n+"b"')
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "done"}
    response = create(responses, stream, input=[*said, call.to_dict(), result], **fields)
    assert (response.output_text, response.metadata) == ("Patched.", {"a": "b"})
    for shown in ("Edits files.", "start: HUNK+", "".join(SCRIPTS["Patch!0"]) + "<tool>done", "<thinking:True:high>"):
        assert shown in last_prompt(scripted)


def test_a_call_that_breaks_off_is_never_completed(responses):
    whole, streamed = (create(responses, stream, input="Stumble!", tools=[WEATHER]) for stream in (False, True))
    assert whole.output_text == streamed.output_text == "".join(SCRIPTS["Stumble!0"])
    assert [each.type for each in whole.output] == ["message"]
    assert [each.status for each in streamed.output if each.type == "function_call"] in ([], ["incomplete"])


@both_ways
def test_a_reply_that_runs_out_of_tokens_is_incomplete(responses, stream):
    response = create(responses, stream, input="Weather?", max_output_tokens=4, reasoning={"effort": "none"})
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [each.status for each in response.output] == ["completed", "incomplete"]


def test_developer_messages_and_a_broken_call_may_be_in_the_history(scripted, responses):
    items = [
        {"role": "developer", "content": "Ask first."},
        {"role": "user", "content": "Hi"},
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"city": "Bo'},
        {"type": "function_call_output", "call_id": "a", "output": "not JSON"},
        {"role": "developer", "content": "Try again."},
    ]
    create(responses, False, instructions="Be brief.", input=items, tools=[WEATHER])
    assert all(text in last_prompt(scripted) for text in ("Be brief.", "Ask first.", "not JSON", "Try again."))


def test_allowed_tools_are_the_only_ones_in_the_prompt(scripted, responses):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "weather"}]}
    create(responses, False, input="Hi", tools=[WEATHER, FILES], tool_choice=choice)
    assert "weather" in last_prompt(scripted) and "patch" not in last_prompt(scripted)


def test_a_format_and_a_custom_tools_regex_are_enforced(server):
    closed = {"input": "Hi", "chat_template_kwargs": {"lead": "</think>"}}
    answer = server.post("/v1/responses", **closed, text={"format": {"type": "json_schema", "schema": {"const": [1]}}})
    assert json.loads(Response.model_validate(answer).output_text) == [1]
    tool = {"type": "custom", "name": "pick", "format": {"type": "grammar", "syntax": "regex", "definition": "ab|cd"}}
    answer = server.post("/v1/responses", **closed, tools=[tool], tool_choice={"type": "custom", "name": "pick"})
    assert Response.model_validate(answer).output[0].input in ("ab", "cd")


def test_a_response_can_be_read_and_continued_until_it_is_deleted(scripted, responses):
    first = responses.create(model="tiny", input="Weather?", instructions="Be brief.")
    assert responses.retrieve(first.id) == first
    second = responses.create(model="tiny", input="And?", previous_response_id=first.id)
    responses.delete(first.id)
    responses.create(model="tiny", input="So?", previous_response_id=second.id)
    assert last_prompt(scripted).startswith("<user>Weather?<assistant>")
    unstored = responses.create(model="tiny", input="Hi", store=False)
    for gone in (first, unstored):
        with pytest.raises(openai.NotFoundError, match=gone.id):
            responses.create(model="tiny", input="Hi", previous_response_id=gone.id)


def test_the_store_keeps_what_was_used_last_within_its_bytes(scripted):
    def stored(size):
        return scripted.post("/v1/responses", input="Hi", metadata={"padding": "x" * size})

    def is_kept(response):
        return scripted.http.get(f"/v1/responses/{response['id']}").status_code == 200

    made = [stored(100_000)]
    for _ in range(11):
        assert is_kept(made[0])
        made.append(stored(100_000))
    too_large = stored(200_000)
    assert not too_large["store"] and not is_kept(too_large)
    assert list(map(is_kept, made)) == [True, False, False] + [True] * 9


@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        ({"tools": [WEATHER, {"type": "web_search"}]}, 400, "tools[1]: the hosted or built-in tool 'web_search'"),
        ({"tool_choice": {"type": "file_search"}}, 400, "'file_search' is not supported"),
        ({"input": [{"type": "computer_call"}]}, 400, "'computer_call' is not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, 400, "'input_file' is not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}, 400, "file_id"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, 404, "msg_1"),
        ({"input": []}, 400, "input is empty"),
        ({"include": ["message.output_text.logprobs"]}, 400, "logprobs"),
        ({"background": True}, 400, "background"),
        ({"truncation": "auto"}, 400, "truncation"),
        ({"conversation": "c"}, 400, "conversation"),
        ({"n": 2}, 400, "n is not supported"),
        ({"max_output_tokens": -1}, 400, "max_output_tokens must be"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, 400, "text.format cannot be"),
        ({"model": "other"}, 404, "'other'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(scripted, fields, status, named):
    response = scripted.http.post("/v1/responses", json={"input": "Hi", "stream": True} | fields)
    assert named in error_of(response, status)["message"]


def test_a_stream_that_fails_ends_with_a_failed_response(server, failing_grammar):
    events = typed_events(server.http.post("/v1/responses", json={"input": "Hi", "stream": True} | failing_grammar))
    first, *_, error, failed = map(EVENT.validate_python, events)
    assert (first.type, error.type, failed.type) == ("response.created", "error", "response.failed")
    assert "too complex" in error.message and failed.response.error.message == error.message
