"""The embedding and rerank routes of a real server, with a tiny BERT."""

import numpy as np
import openai
import pytest
import torch
from transformers import AutoTokenizer

from core.testing.models.encoders import hidden_states, write_encoder, write_pooling
from core.testing.models.families import ENCODERS
from tests.support.server import Server, error_of

TEXTS = ["a", "Packed, not padded.", "long " * 30, "another text"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    oracle = write_encoder(folder := tmp_path_factory.mktemp("bert"), ENCODERS["BertModel"])
    write_pooling(folder, {"pooling_mode": "mean"})
    tokens = AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    vectors = torch.nn.functional.normalize(torch.stack([hidden_states(oracle, each).mean(0) for each in tokens]))
    flags = [
        "--served-model-name",
        "bert",
        "--api-key",
        "none",
        "--max-running-requests",
        2,
        "--max-queued-requests",
        9,
    ]
    with Server("--model", folder, *flags) as server:
        server.ready().http.headers["authorization"] = "Bearer none"
        yield server, tokens, vectors.numpy()


@pytest.mark.parametrize("encoding", [openai.omit, "float"])  # By default the client asks for base64, and decodes it.
def test_the_openai_client_gets_embeddings_of_texts_and_of_token_ids(served, encoding):
    server, tokens, vectors = served
    for given in (TEXTS, tokens):
        reply = server.openai().embeddings.create(model="bert", input=given, encoding_format=encoding)
        assert [each.index for each in reply.data] == [0, 1, 2, 3]
        np.testing.assert_allclose([each.embedding for each in reply.data], vectors, atol=1e-4)
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, tokens))


def test_dimensions_and_truncation(served):
    server, _, vectors = served
    reply = server.post("/v1/embeddings", input="abc" * 200, truncate_prompt_tokens=3, dimensions=5)
    kept = vectors[0, :5]
    np.testing.assert_allclose(reply["data"][0]["embedding"], kept / np.linalg.norm(kept), atol=1e-4)


def test_reranking_in_both_dialects(served):
    server, _, vectors = served
    scores = vectors @ vectors[1]
    best = np.argsort(-scores)[:3].tolist()
    ranked = server.post("/v1/rerank", query=TEXTS[1], documents=TEXTS, top_n=3)
    assert [(each["index"], each["document"]) for each in ranked] == [(n, TEXTS[n]) for n in best]
    assert [each["score"] for each in ranked] == pytest.approx(scores[best], abs=1e-4)
    results = server.post("/v2/rerank", query=TEXTS[1], documents=TEXTS, top_n=1, return_documents=False)["results"]
    assert results == [{"index": 1, "relevance_score": pytest.approx(1, abs=1e-4)}]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/v1/completions", {"prompt": "a"}, "use /v1/embeddings"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "use /v1/embeddings"),
        ("/v1/responses", {"input": "a"}, "use /v1/embeddings"),
        ("/generate", {"text": "a"}, "use /v1/embeddings"),
        ("/v1/embeddings", {"input": []}, "is empty"),
        ("/v1/embeddings", {"input": [{"text": "a"}]}, "text or a list of token ids"),
        ("/v1/embeddings", {"input": ["a", "b" * 300]}, "maximum context length is 256 tokens, but input[1] has 302"),
        ("/v1/embeddings", {"input": [-1]}, "token id outside"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "from 1 to 64"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 1}, "special tokens"),
        ("/v1/embeddings", {"input": "a", "priority": 1}, "--enable-priority-scheduling"),
        ("/v1/embeddings", {"input": ["a"] * 12}, "--max-queued-requests"),
        ("/v1/embeddings", {"input": ["a"] * 4097}, "input has 4097 elements"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "instruct": "c"}, "instruct is not supported"),
    ],
)
def test_bad_requests_get_a_400_that_names_the_cause(served, route, body, cause):
    assert cause in error_of(served[0].http.post(route, json=body))["message"]


def test_the_key_the_metrics_and_the_other_routes_apply(served):
    server = served[0]

    def prompt_tokens():
        lines = server.http.get("/metrics").text.splitlines()
        return sum(float(each.split()[-1]) for each in lines if each.startswith("sglang:prompt_tokens_total"))

    before = prompt_tokens()
    assert len(server.post("/v1/embeddings", input=["abc"] * 11)["data"]) == 11
    assert prompt_tokens() == before + 55
    assert server.http.post("/v1/embeddings", json={"input": "a"}, headers={"authorization": ""}).status_code == 401
    error_of(server.http.post("/v1/embeddings", json={"input": "a", "model": "other"}), 404)
    assert server.http.get("/model_info").json()["is_generation"] is False
    assert server.http.get("/health").status_code == server.flush().status_code == 200
    assert "/v1/rerank" in server.http.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize("route", ["/v1/embeddings", "/v1/rerank"])
def test_a_model_that_generates_gives_no_embeddings(server, route):
    assert "--is-embedding" in error_of(server.http.post(route, json={"input": "a"}))["message"]
