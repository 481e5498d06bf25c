import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from core.messages import ControlReply, Flushed
from core.server.client.dispatcher import Dispatcher
from core.testing.models import random_prompt
from core.testing.models.families import EOS
from tests.support.server import CONTEXT, endless, error_of

LONG_ENOUGH_S = 30


@pytest.mark.parametrize("route", ["/health", "/ready"])
def test_a_health_check_may_use_head(server, route):
    assert server.http.head(route).status_code == 200


def test_the_model_is_listed_under_its_served_name(server, client, checkpoint):
    (card,) = client.models.list().data
    assert (card.id, card.root, card.max_model_len) == ("org/tiny", str(checkpoint[0]), CONTEXT)
    assert client.models.retrieve("org/tiny") == card
    error_of(server.http.get("/v1/models/other"), 404)


@pytest.mark.parametrize("prefix", ["/", "/get_"])
def test_info_routes_give_the_resolved_settings_and_the_plan(server, checkpoint, prefix):
    model = server.http.get(f"{prefix}model_info").json()
    assert model["model_path"] == model["tokenizer_path"] == str(checkpoint[0])
    assert (model["model_type"], model["architectures"]) == ("llama", ["LlamaForCausalLM"])
    info = server.http.get(f"{prefix}server_info").json()
    assert (info["dtype"], info["context_length"], info["max_running_requests"]) == ("float32", CONTEXT, 4)
    assert info["max_total_num_tokens"] >= CONTEXT
    assert {(each["kind"], each["backend"]) for each in info["plan"]["bindings"]} >= {("attention", "torch")}


def test_tokenize_and_detokenize_agree_with_transformers(server, tokenizer):
    texts = ["né 🙂", "x" * 5000]
    ids = [tokenizer.encode(text) for text in texts]
    assert server.post("/tokenize", prompt=texts[0]) == {"tokens": ids[0], "count": 9, "max_model_len": CONTEXT}
    assert server.post("/tokenize", prompt=texts, add_special_tokens=False)["tokens"] == [each[1:] for each in ids]
    assert server.post("/detokenize", tokens=ids[0]) == {"text": texts[0], "prompt": texts[0]}
    assert server.post("/detokenize", tokens=ids)["text"] == texts
    assert server.post("/detokenize", tokens=[EOS], skip_special_tokens=False)["text"] == "<|endoftext|>"


def test_a_flush_evicts_cached_prefixes(server):
    def cached():
        reply = server.post("/v1/completions", prompt=random_prompt(40), max_tokens=1)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    cached()
    assert cached() == 32
    assert server.flush().text.startswith("Cache flushed.")
    assert cached() == 0


def test_a_flush_is_refused_while_busy_and_can_wait(server):
    with ThreadPoolExecutor() as pool, server.streaming("/generate", **endless()) as events:
        patient = pool.submit(server.flush, LONG_ENOUGH_S)
        next(events)
        assert "running or waiting" in error_of(server.flush(0.1))["message"]
        assert not patient.done()
    assert patient.result().status_code == 200


def test_a_flush_outlasts_the_step_of_a_request_that_has_ended():
    class OverlappingEngine:
        def __init__(self):
            self.answers = [Flushed(True, 96), Flushed(False, 16), Flushed(True, 96), Flushed(True, 80)]
            self.events = asyncio.Queue()

        def send(self, replica, commands):
            self.events.put_nowait(ControlReply(commands[0].id, self.answers.pop(0)))

        async def receive(self):
            return [await self.events.get()]

    async def flush():
        dispatcher = Dispatcher(OverlappingEngine(), SimpleNamespace(replicas=2, attention_dp=1), 4, None)
        dispatching = asyncio.create_task(dispatcher.run())
        flushed = await dispatcher.flush_cache()
        dispatching.cancel()
        return flushed

    assert asyncio.run(flush()).free_tokens == 80


def test_abort_ends_only_the_named_request(server):
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        stack.callback(server.http.post, "/abort_request", json={"abort_all": True})
        named = pool.submit(server.post, "/generate", **endless(rid="named"))
        server.wait_until_busy()
        other = stack.enter_context(server.streaming("/generate", **endless(rid="other")))
        for rid in ("", "unknown", "named"):
            assert not named.done()
            assert server.http.post("/abort_request", json={"rid": rid}).status_code == 200
        assert [each["meta_info"]["finish_reason"]["type"] for each in named.result()] == ["abort"] * 128
        assert next(other)["meta_info"]["finish_reason"] is None

        server.http.post("/abort_request", json={"abort_all": True})
        reasons = [reason["type"] for event in other if (reason := event["meta_info"]["finish_reason"])]
        assert reasons == ["abort"] * 128
    assert server.flush(LONG_ENOUGH_S).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_a_running_request(server, stream):
    with server.unanswered("/generate", **endless(stream=stream)):
        server.wait_until_busy()
    assert server.flush(LONG_ENOUGH_S).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_a_queued_request(server, stream):
    with server.streaming("/generate", **endless()) as ahead:
        next(ahead)
        with server.unanswered("/generate", **endless(stream=stream)):
            assert server.http.get("/health").status_code == 200  # By now the request before it has been read.
        assert server.http.get("/health").status_code == 200
    assert server.flush(LONG_ENOUGH_S).status_code == 200


def test_a_stop_string_ends_the_request_in_the_engine_too(server, tokenizer):
    body = endless()
    body["sampling_params"] |= {"stop": "aa", "logit_bias": {tokenizer.convert_tokens_to_ids("a"): 100}}
    assert {each["text"] for each in server.post("/generate", **body)} == {""}
    assert server.flush(LONG_ENOUGH_S).status_code == 200


def test_only_the_engine_loads_torch(server):
    server.post("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=1)
    with_torch = {pid for pid in server.processes if "libtorch" in Path(f"/proc/{pid}/maps").read_text()}
    assert len(with_torch) == 1 and server.process.pid not in with_torch
    assert "PyTorch" not in server.log
