import json
import socket

import pytest

from core.chat.conversation import Conversation
from core.server.protocols.chat_request import ChatBody
from core.server.protocols.control import AbortBody, DetokenizeBody, TokenizeBody
from core.server.protocols.generate import GenerateBody, Sampling
from core.server.protocols.openai.completions import CompletionBody
from core.testing.models.families import VOCAB
from tests.support.server import CONTEXT, error_of

COMPLETIONS, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/generate"
GOOD = {
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "max_completion_tokens": 1},
    GENERATE: {"input_ids": [1], "sampling_params": {"max_new_tokens": 1}, "return_logprob": True},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
    "/abort_request": {"rid": "nobody"},
}
BODIES = dict(zip(GOOD, [CompletionBody, ChatBody, GenerateBody, TokenizeBody, DetokenizeBody, AbortBody], strict=True))
BAD_SCHEMA = {"name": "bad", "schema": {"type": "sandwich"}}
HUGE = "9" * 400
# As JSON text, because Python's encoder cannot write some of them.
ODD = [
    *f"null false -1 0 1.5 1e-320 1e308 1e999 {2**31} {2**63} {2**64} {HUGE} -{HUGE} {'9' * 5000}".split(),
    *map(json.dumps, ["", "\0", "\udc00", [], [[]], [None], [True], [-1], [""], [1, "a"], [[1], 2], [{}]]),
    *map(json.dumps, [{}, {"a": 1}, {"-1": 1}]),
    f"[{HUGE}]",
    f'{{"{HUGE}":1}}',
    f'{{"{"9" * 5000}":1}}',
    f'{{"1":{HUGE}}}',
    "[" * 900 + "]" * 900,
    '{"a":' * 900 + "1" + "}" * 900,
]


def changed(route, **fields):
    if route == "sampling_params":
        return GENERATE, GOOD[GENERATE] | {route: GOOD[GENERATE][route] | fields}
    return route, GOOD[route] | fields


def post(server, route, **fields):
    route, body = changed(route, **fields)
    return server.http.post(route, json=body)


@pytest.mark.parametrize("target", [*GOOD, "sampling_params"])
def test_no_odd_value_in_any_field_gets_a_5xx_or_disturbs_a_running_request(server, target, logprobs_of):
    sampling = {"temperature": 0, "ignore_eos": True, "max_new_tokens": CONTEXT - 8}
    bystander = {"input_ids": [1, 2, 3], "sampling_params": sampling, "rid": "bystander"}
    with server.streaming(GENERATE, **bystander) as events:
        next(events)
        beside = Conversation.__struct_fields__ if target == CHAT else ()
        for name in BODIES.get(target, Sampling).__struct_fields__ + beside:
            route, body = changed(target, **{name: "ODD"})
            for value in ODD:
                response = server.http.post(route, content=json.dumps(body).replace('"ODD"', value))
                assert response.status_code in (200, 400, 404), (name, value[:40], response.text)
                if response.status_code != 200:
                    error_of(response, response.status_code)
        server.post(COMPLETIONS, **GOOD[COMPLETIONS])
        server.http.post("/abort_request", json={"rid": "bystander"})
        *_, last = events
    tokens = last["output_ids"][:1000]
    expected = logprobs_of([1, 2, 3, *tokens])[2:-1]
    assert (expected.amax(-1) - expected[range(len(tokens)), tokens]).max() < 1e-3


@pytest.mark.parametrize("route", GOOD)
def test_a_body_that_is_no_json_object_gets_400(server, route):
    for content in (b"", b"{", b"[]", b"null", b'{"a":NaN}', b'{"prompt":"\xff"}', b'{"a":' + b"[" * 100_000):
        error_of(server.http.post(route, content=content))


@pytest.mark.parametrize(
    ("route", "name", "values"),
    [
        (COMPLETIONS, "prompt", [[], [[]], [True], [1.0], [-1], [VOCAB], [1, "a"], 5, {}, [1] * CONTEXT]),
        (COMPLETIONS, "max_tokens", [-1, 1.5, True, "1", 2**31]),
        (COMPLETIONS, "n", [0, 129, True]),
        (COMPLETIONS, "temperature", [-0.1, 101, "1", True]),
        (COMPLETIONS, "top_p", [-0.1, 1.1]),
        (COMPLETIONS, "top_k", [-2, 0.5]),
        (COMPLETIONS, "repetition_penalty", [0]),
        (COMPLETIONS, "seed", [2**64, -(2**63) - 1]),
        (COMPLETIONS, "logprobs", [-1, 101, True]),
        (COMPLETIONS, "logit_bias", [{VOCAB: 1}, {-1: 1}, {1: 101}, {"a": 1}, {1: True}]),
        (COMPLETIONS, "stop", [[1], ["a"] * 65, "a" * 1025]),
        (COMPLETIONS, "stop_token_ids", [[VOCAB], [True], [1] * 65]),
        (CHAT, "messages", [[], "Hi", [{"role": "king", "content": "Hi"}]]),
        (CHAT, "tools", [[{"type": "function"}], [{"type": "search"}], [{"function": {"name": 'a"b'}}]]),
        (CHAT, "tool_choice", ["required", "any", {"function": {"name": "f"}}]),
        (CHAT, "response_format", [{"type": "json_schema"}, {"type": "json_schema", "json_schema": BAD_SCHEMA}]),
        (CHAT, "response_format", [{"type": "json_object", key: {"schema": {}}} for key in ("schema", "json_schema")]),
        (COMPLETIONS, "regex", ["(", 5, "a" * (2**19 + 1)]),
        ("sampling_params", "ebnf", ["root ::= nothing"]),
        (CHAT, "top_logprobs", [1, 101]),
        (CHAT, "max_completion_tokens", [-1, 2**31]),
        (GENERATE, "input_ids", [["Hi"], [[1], "Hi"], [True], [VOCAB], []]),
        (GENERATE, "text", ["and input_ids"]),
        (GENERATE, "rid", [["one", "too many"]]),
        (GENERATE, "sampling_params", [[], [{}, {}]]),
        (GENERATE, "logprob_start_len", [2**31]),
        ("sampling_params", "max_new_tokens", [-1]),
        ("sampling_params", "sampling_seed", [2**64]),
        ("/detokenize", "tokens", [["a"], [True], [-1], [VOCAB]]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_is_refused_under_the_name_that_the_client_used(server, route, name, values):
    for value in values:
        assert error_of(post(server, route, **{name: value}))["param"].startswith(name), value


def test_a_body_past_the_limit_is_refused_before_it_is_sent(server):
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nHost: here\r\nContent-Length: %d\r\n\r\n" % (2**26 + 1))
        assert connection.makefile().readline().startswith("HTTP/1.1 413")
    chunked = server.http.post(GENERATE, content=(b" " * 2**20 for _ in range(65)))
    assert "64 MiB" in error_of(chunked, 413)["message"]


def test_depth_counts_brackets_outside_strings_only(server):
    def nested(levels):
        return server.http.post("/tokenize", content=f'{{"prompt": "\\\\", "a": {"[" * levels}"\\"[["{"]" * levels}}}')

    assert nested(127).status_code == 200
    assert "128 levels" in error_of(nested(128))["message"]


def test_input_past_a_limit_is_refused_with_the_limit(server):
    for route, fields, limit in [
        (COMPLETIONS, {"logit_bias": dict.fromkeys(range(2**15 + 1), 1)}, "32,768"),
        (COMPLETIONS, {"prompt": [[1] * 8000] * 21, "echo": True, "logprobs": 100}, "16,777,216"),
        (COMPLETIONS, {"prompt": ["a" * 4097] * 4096}, "characters; the limit is 16,777,216"),
        (COMPLETIONS, {"prompt": ["a"] * 32, "n": 128, "stop": ["a" * 1024] * 8}, "16,777,216"),
        (COMPLETIONS, {"regex": "a" * (2**19 + 1)}, "524,288"),
        (COMPLETIONS, {"prompt": "Hi there. " * 2**20}, "far more than fit"),
        (COMPLETIONS, {"cache_salt": "a" * 1025}, "1024"),
        (CHAT, {"messages": [{"role": "user", "content": "Hi there. " * 2**20}]}, "far more than fit"),
        (CHAT, {"messages": [{}] * (2**15 + 1)}, "32,768"),
        ("/tokenize", {"prompt": "a" * (2**23 + 1)}, "8,388,608"),
        ("/detokenize", {"tokens": [[]] * 4097}, "4096"),
    ]:
        assert limit in error_of(post(server, route, **fields))["message"]
    many = server.http.post("/detokenize", content=b'{"tokens": [' + b"1," * 2**22 + b"1]}")
    assert "4,194,304" in error_of(many, 413)["message"]
    for wide in (dict.fromkeys(range(2**18), 1), [[]] * 2**18):
        assert "262,144" in error_of(post(server, COMPLETIONS, unknown=wide), 413)["message"]
    assert post(server, COMPLETIONS, unknown=":[" * 2**18).status_code == 200


def test_one_request_cannot_ask_for_too_many_sequences(server):
    assert "4096" in error_of(post(server, COMPLETIONS, prompt=["a"] * 33, n=128))["message"]
    assert "4096" in error_of(post(server, GENERATE, input_ids=[[1]] * 4097))["message"]


@pytest.mark.parametrize(
    ("route", "name", "neutral", "active"),
    [
        (COMPLETIONS, "suffix", "", "end"),
        (COMPLETIONS, "best_of", 1, 2),
        (COMPLETIONS, "priority", 0, 1),
        (COMPLETIONS, "guided_regex", None, "a+"),
        (CHAT, "best_of", 1, 2),
        (CHAT, "functions", [], [{"name": "f"}]),
        (CHAT, "chat_template", None, "mine"),
        (CHAT, "reasoning", None, {"enabled": True}),
        (CHAT, "input_ids", None, [1]),
        (CHAT, "extra_key", "", "tenant"),
        (GENERATE, "extra_key", "", "tenant"),
        (GENERATE, "lora_path", None, "adapter"),
        (GENERATE, "return_routed_experts", False, True),
        ("sampling_params", "structural_tag", None, "{}"),
    ],
)
def test_an_unimplemented_field_is_refused_unless_null_or_neutral(server, route, name, neutral, active):
    assert [post(server, route, **{name: value}).status_code for value in (None, neutral)] == [200, 200]
    assert error_of(post(server, route, **{name: active}))["param"] == name


def test_an_unknown_field_is_ignored_except_among_sampling_params(server):
    assert {post(server, route, novelty=1).status_code for route in GOOD} == {200}
    assert "novelty" in error_of(post(server, "sampling_params", novelty=1))["message"]


def test_wrong_routes_methods_and_queries_get_the_same_error_shape(server):
    error_of(server.http.get("/nowhere"), 404)
    response = server.http.get(COMPLETIONS)
    error_of(response, 405)
    assert response.headers["allow"] == "POST"
    for timeout in ("soon", "-1", "nan", "inf"):
        assert error_of(server.flush(timeout))["param"] == "timeout"


def test_a_body_that_is_cut_off_logs_no_traceback(server):
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nHost: here\r\nContent-Length: 100\r\n\r\n{")
    server.post(COMPLETIONS, **GOOD[COMPLETIONS])
    assert "Traceback" not in server.log
