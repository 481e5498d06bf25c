"""The flags that change how requests are read, on one server that has them all."""

import pytest

from core.testing.models import random_prompt
from tests.support.server import CONTEXT, Server

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(checkpoint):
    flags = ["--allow-auto-truncate", "--enable-priority-scheduling", "--max-running-requests", 1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SGLANG_RETURN_ORIGINAL_LOGPROB", "1")
        started = Server(checkpoint[0], *flags, "--default-chat-template-kwargs", '{"lead": "So"}')
    with started:
        yield started.ready()


def test_default_template_variables_yield_to_a_requests_own(server, tokenizer):
    def prompt(**variables):
        body = {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": variables}
        return tokenizer.decode(server.post("/tokenize", **body)["tokens"]).removeprefix("<user>Hi<assistant>")

    assert [prompt(), prompt(other=1), prompt(lead="Well")] == ["So", "So", "Well"]


@pytest.mark.parametrize(("length", "kept"), [(CONTEXT - 3, CONTEXT - 3), (CONTEXT + 9, CONTEXT - 1)])
def test_truncation_shortens_the_reply_and_then_the_prompts_end(server, length, kept):
    prompt = random_prompt(length)
    (choice,) = server.post("/v1/completions", prompt=prompt, max_tokens=20, return_token_ids=True, **GREEDY)["choices"]
    assert (choice["prompt_token_ids"], len(choice["token_ids"])) == (prompt[:kept], CONTEXT - kept)


def test_a_text_far_past_the_context_is_truncated_and_echoed_as_it_was_kept(server):
    reply = server.post("/v1/completions", prompt="a" * 200_000, max_tokens=0, echo=True)
    assert (reply["usage"]["prompt_tokens"], reply["choices"][0]["text"]) == (CONTEXT, "a" * (CONTEXT - 1))


@pytest.mark.parametrize("route", ["/tokenize", "/v1/messages/count_tokens"])
def test_a_chat_far_past_the_context_is_refused_rather_than_counted_short(server, route):
    reply = server.http.post(route, json={"messages": [{"role": "user", "content": "a" * 200_000}]})
    assert reply.status_code == 400 and "far more than fit" in reply.text


def test_sglangs_variable_keeps_logprobs_raw(server, logprobs_of):
    prompt, sampling = random_prompt(5), {"temperature": 0.5, "max_new_tokens": 1}
    reply = server.post("/generate", input_ids=prompt, sampling_params=sampling, return_logprob=True)
    ((value, token, _),) = reply["meta_info"]["output_token_logprobs"]
    assert value == pytest.approx(logprobs_of(prompt)[-1, token].item(), abs=1e-3)


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions", "/generate"])
def test_an_urgent_request_overtakes_a_running_one(server, route):
    urgent = {"prompt": "Hi", "text": "Hi", "messages": [{"role": "user", "content": "Hi"}], "priority": 20}
    long = GREEDY | {"max_new_tokens": CONTEXT - 1, "n": 8}
    with server.streaming("/generate", input_ids=[1], sampling_params=long, rid="long") as events:
        next(events)
        server.post(route, max_tokens=1, sampling_params={"max_new_tokens": 1}, **urgent)
        server.http.post("/abort_request", json={"rid": "long"})
        assert "abort" in {(each["meta_info"]["finish_reason"] or {}).get("type") for each in events}
