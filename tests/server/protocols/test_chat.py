import pytest

from tests.support.server import CONTEXT, error_of

ROUTE = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture
def answer_to(tokenizer, continuation):
    def text(rendered):
        tokens = continuation(tokenizer.encode(rendered, add_special_tokens=False), 12)
        return tokenizer.decode(tokens, skip_special_tokens=True)

    return text


def test_the_openai_client_gets_transformers_text(client, answer_to):
    rendered = "<user>Hello<assistant>"
    reply = client.chat.completions.create(model="org/tiny", messages=HELLO, extra_body=GREEDY)
    (choice,) = reply.choices
    assert (reply.object, choice.message.role, choice.finish_reason) == ("chat.completion", "assistant", "length")
    assert choice.message.content == answer_to(rendered)
    assert reply.usage.prompt_tokens == len(rendered)


def test_each_streamed_choice_names_its_role_once(client, answer_to):
    options = {"n": 2, "stream": True, "stream_options": {"include_usage": True}, "extra_body": GREEDY}
    *chunks, last = client.chat.completions.create(model="org/tiny", messages=HELLO, **options)
    for index in range(2):
        deltas = [chunk.choices[0].delta for chunk in chunks if chunk.choices[0].index == index]
        assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
        assert "".join(delta.content for delta in deltas) == answer_to("<user>Hello<assistant>")
    assert (last.object, last.choices, last.usage.completion_tokens) == ("chat.completion.chunk", [], 24)


def test_the_openai_client_puts_several_streamed_choices_together(client):
    options = {"model": "org/tiny", "messages": HELLO, "n": 3, "logprobs": True, "extra_body": GREEDY}
    with client.chat.completions.stream(**options) as stream:
        chunks = [event.chunk.choices[0] for event in stream if event.type == "chunk"]
        choices = stream.current_completion_snapshot.choices
    assert [len(each.logprobs.content) for each in choices] == [12] * 3
    # In order, whichever sample the engine answers first.
    assert [(each.index, each.logprobs) for each in chunks[:3]] == [(0, None), (1, None), (2, None)]


def test_roles_parts_and_variables_reach_the_template(server, answer_to):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "Be"}, {"role": "assistant"}, {"role": "user", "content": parts}]
    reply = server.post(ROUTE, messages=messages, chat_template_kwargs={"lead": "So"}, **GREEDY)
    rendered = "<system>Be<assistant><user>a\nb<assistant>So"
    assert reply["usage"]["prompt_tokens"] == len(rendered)
    assert reply["choices"][0]["message"]["content"] == answer_to(rendered)


def test_the_models_sampling_defaults_fill_in_for_chat_only(server, answer_to):
    options = {"n": 2, "seed": 0, "max_tokens": 12, "ignore_eos": True}

    def texts(**more):
        return {each["message"]["content"] for each in server.post(ROUTE, messages=HELLO, **options, **more)["choices"]}

    assert texts() == texts(top_k=None) == {answer_to("<user>Hello<assistant>")}
    assert len(texts(top_k=-1)) == 2
    assert len({each["text"] for each in server.post("/v1/completions", prompt="Hi", **options)["choices"]}) == 2


def test_a_prompt_that_brings_its_own_bos_gets_no_second(server):
    once, twice = (server.post("/tokenize", prompt=lead + "Hi")["tokens"] for lead in ("", "<|endoftext|>"))
    assert once == twice and len(once) == 3


def test_max_completion_tokens_wins_over_max_tokens(server):
    assert server.post(ROUTE, messages=HELLO, max_completion_tokens=2, **GREEDY)["usage"]["completion_tokens"] == 2


def test_logprobs_carry_the_bytes_of_the_text(client):
    options = {"logprobs": True, "top_logprobs": 3, "logit_bias": dict.fromkeys(range(256, 260), -100)}
    (choice,) = client.chat.completions.create(model="org/tiny", messages=HELLO, **options, extra_body=GREEDY).choices
    entries = choice.logprobs.content
    assert [len(entry.top_logprobs) for entry in entries] == [3] * 12
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == choice.message.content


@pytest.mark.parametrize(
    "variables",
    [
        {"chat_template": "mine"},
        {"tools": [{"name": "f"}]},
        {"documents": [{"text": "d"}]},
        {"tokenize": True},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
        {"return_assistant_tokens_mask": True},
        {"conversation": []},
        {"messages": []},
        {"self": 1},
    ],
    ids=min,
)
def test_template_variables_cannot_be_arguments_of_transformers(server, variables):
    response = server.http.post(ROUTE, json={"messages": HELLO, "chat_template_kwargs": variables, **GREEDY})
    assert error_of(response)["param"] == "chat_template_kwargs"


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user"},
        {"role": "tool", "content": "4"},
        {"role": "assistant", "tool_calls": [{"id": "1"}]},
        {"role": "user", "content": "Hi", "tool_calls": [{"function": {"name": "f"}}]},
        {"role": "assistant", "function_call": {"name": "f"}},
        {"role": "system", "content": "Hi", "tools": [{"type": "function", "function": {"name": "f"}}]},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
        {"role": "user", "content": [{"type": "text"}]},
    ],
)
def test_a_message_that_would_lose_something_is_refused(server, message):
    assert error_of(server.http.post(ROUTE, json={"messages": [message], **GREEDY}))["param"].startswith("messages")


def test_token_ids_are_those_of_tokenize_and_of_transformers_whole_or_streamed(server, tokenizer, continuation):
    body = {"messages": HELLO, "return_token_ids": True, "verbosity": "low", **GREEDY}
    prompt = tokenizer.encode("<user>Hello<assistant>", add_special_tokens=False)
    assert server.post("/tokenize", messages=HELLO)["tokens"] == prompt
    for first, *rest in ([server.post(ROUTE, **body)], server.stream(ROUTE, **body)):
        assert first["prompt_token_ids"] == first["choices"][0]["prompt_token_ids"] == prompt
        assert not any(each["choices"][0]["prompt_token_ids"] for each in rest)
        assert [t for each in (first, *rest) for t in each["choices"][0]["token_ids"]] == continuation(prompt, 12)


@pytest.mark.parametrize(("lead", "count"), [("<think>", 24), ("</think>", 0)])
def test_usage_counts_the_reasoning_of_all_choices(server, lead, count):
    body = {"messages": HELLO, "n": 2, "chat_template_kwargs": {"lead": lead}, **GREEDY}
    for reply in (server.post(ROUTE, **body), server.stream(ROUTE, stream_options={"include_usage": True}, **body)[-1]):
        assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": count}


@pytest.mark.parametrize(("length", "max_tokens"), [(CONTEXT, None), (5, CONTEXT), (200_000, 1)])
def test_every_overflow_is_reported_in_openais_words(server, length, max_tokens):
    body = {"messages": [{"role": "user", "content": "a" * length}], "max_tokens": max_tokens}
    assert (
        f"This model's maximum context length is {CONTEXT} tokens"
        in error_of(server.http.post(ROUTE, json=body))["message"]
    )


def test_a_response_format_is_closed_if_strict_and_lenient_if_not(server):
    def answer(schema, **fields):
        shape = {"type": "json_schema", "json_schema": {"schema": schema, **fields}}
        closing = {"chat_template_kwargs": {"lead": "</think>"}, "logit_bias": {quote: 100}, "max_tokens": 8}
        return server.http.post(ROUTE, json={"messages": HELLO, "response_format": shape, **closing})

    quote = server.post("/tokenize", prompt='"')["tokens"][-1]
    empty, look_ahead = {"type": "object", "properties": {}}, {"type": "string", "pattern": "(?!a)"}
    assert ['"' in answer(empty, strict=each).json()["choices"][0]["message"]["content"] for each in (None, True)] == [
        True,
        False,
    ]
    assert [answer(look_ahead, strict=each).status_code for each in (None, True, False)] == [400, 400, 200]
