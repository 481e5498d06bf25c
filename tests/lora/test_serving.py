"""Adapters over HTTP: choosing one, listing them, and loading and unloading them while the server runs."""

from functools import cache

import pytest
import torch

from core.testing.models import random_prompt
from tests.support.server import Server, error_of

PROMPT, ADMIN = random_prompt(20), {"authorization": "Bearer root"}


@pytest.fixture(scope="module", params=["", pytest.param("--tp 2 --dp 2", marks=pytest.mark.slow)])
def server(tuned, request):
    flags = f"--served-model-name tiny --admin-api-key root --max-total-tokens 1024 {request.param}"
    with Server(tuned.folder, *flags.split(), "--lora-paths", f"all={tuned.paths['all']}") as running:
        yield running.ready()


@cache
@torch.no_grad()
def expected(oracle, count=6):
    tokens = list(PROMPT)
    for _ in range(count):
        tokens.append(int(oracle(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(PROMPT) :]


def completed(server, **fields):
    reply = server.post(
        "/v1/completions", prompt=PROMPT, max_tokens=6, temperature=0, ignore_eos=True, return_token_ids=True, **fields
    )
    assert reply["model"] == fields.get("model", "tiny")
    return reply["choices"][0]["token_ids"]


def change(server, route, **body):
    return server.http.post(f"/{route}_lora_adapter", json=body, headers=ADMIN)


def test_each_way_to_choose_an_adapter(server, tuned):
    base, adapted = expected(tuned.oracles[None]), expected(tuned.oracles["all"])
    assert base != adapted and completed(server) == base
    for fields in ({"model": "tiny:all"}, {"model": "all"}, {"lora_path": "all"}):
        assert completed(server, **fields) == adapted
    sampling = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
    replies = server.post("/generate", input_ids=[PROMPT] * 2, lora_path=["all", None], sampling_params=sampling)
    assert [each["output_ids"] for each in replies] == [adapted, base]


def test_every_chat_protocol_applies_the_adapter(server):
    def texts(model):
        ask = {"model": model, "temperature": 0}
        chat = ask | {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16}
        return {
            server.post("/v1/chat/completions", **chat)["choices"][0]["message"]["content"],
            server.post("/v1/messages", **chat)["content"][0]["text"],
            server.post("/v1/responses", **ask, input="Hi", max_output_tokens=16)["output"][0]["content"][0]["text"],
        }

    (base,), (adapted,) = texts("tiny"), texts("tiny:all")
    assert base != adapted


def test_an_unknown_adapter_is_named(server):
    for fields, status in (({"model": "tiny:none"}, 404), ({"lora_path": "none"}, 400)):
        response = server.http.post("/v1/completions", json={"prompt": PROMPT} | fields)
        assert "'none' is not loaded" in error_of(response, status)["message"]


def test_an_adapter_is_loaded_listed_and_unloaded_under_a_running_request(server, tuned):
    path = str(tuned.paths["qv"])
    assert server.http.post("/load_lora_adapter", json={"lora_name": "qv", "lora_path": path}).status_code == 401
    assert change(server, "load", lora_name="qv", lora_path=path).json()["loaded_adapters"]["qv"] == path
    cards = server.openai().models.list().data
    assert [(each.id, getattr(each, "parent", None)) for each in cards] == [
        ("tiny", None),
        ("all", "tiny"),
        ("qv", "tiny"),
    ]
    assert server.openai().models.retrieve("tiny:qv").root == path

    sampling = {"temperature": 0, "max_new_tokens": 60, "ignore_eos": True}
    with server.streaming("/generate", input_ids=PROMPT, lora_path="qv", sampling_params=sampling) as events:
        assert list(change(server, "unload", lora_name="qv").json()["loaded_adapters"]) == ["all"]
        assert change(server, "load", lora_name="qv", lora_path=str(tuned.paths["all"])).json()["success"]
        assert completed(server, model="qv") == expected(tuned.oracles["all"])
        assert list(events)[-1]["output_ids"] == expected(tuned.oracles["qv"], 60)
    assert change(server, "unload", lora_name="qv").json()["success"]
    assert f"Loaded the LoRA adapter 'qv' from '{path}'" in server.log


def test_a_refused_change_is_a_400_and_changes_nothing(server, tuned, tmp_path):
    for route, body, cause in [
        ("load", {"lora_name": "big", "lora_path": str(tuned.paths["uneven"])}, "its rank is 20"),
        ("load", {"lora_name": "all", "lora_path": str(tuned.paths["qv"])}, "another adapter has this name"),
        ("load", {"lora_name": "tiny", "lora_path": str(tuned.paths["qv"])}, "the base model's name"),
        ("load", {"lora_name": "x", "lora_path": str(tmp_path)}, "has no adapter_config.json"),
        ("load", {"lora_name": "x", "lora_path": "/a\0b"}, "there is no folder"),
        ("load", {"lora_name": "x", "lora_path": "/" + "a" * 300}, "File name too long"),
        ("load", {"lora_name": "x"}, "lora_path"),
        ("unload", {"lora_name": "x"}, "is not loaded"),
    ]:
        response = change(server, route, **body)
        assert response.status_code == 400 and not (reply := response.json())["success"]
        assert cause in reply["error_message"] and list(reply["loaded_adapters"]) == ["all"]
    assert completed(server, model="all") == expected(tuned.oracles["all"])
