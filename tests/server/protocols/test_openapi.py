"""schemathesis writes requests from the OpenAPI document."""

import json
import re

import jsonschema
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings

ROUTES = ["/v1/completions", "/v1/chat/completions", "/generate", "/tokenize", "/detokenize", "/abort_request"]
ROUTES += ["/v1/responses", "/v1/messages", "/v1/messages/count_tokens"]
SHORT = {"/v1/responses": {"max_output_tokens": 2}, "/v1/messages": {"max_tokens": 2}, "/v1/messages/count_tokens": {}}


@pytest.fixture(scope="module")
def document(shared_server):
    return shared_server.http.get("/openapi.json").json()


@pytest.mark.parametrize(
    ("route", "good", "bad"),
    [
        ("/v1/completions", {"prompt": [[1], "Hi"], "top_p": 1}, {"top_p": 2}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}, {"messages": []}),
        ("/v1/responses", {"input": [{"role": "user", "content": "Hi"}], "max_output_tokens": 1}, {"input": [{}]}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}, {"max_tokens": -1}),
        ("/generate", {"text": "Hi"}, {"sampling_params": {"max_new_tokens": -1}}),
        ("/detokenize", {"tokens": [1]}, {"tokens": ["a"]}),
    ],
)
def test_the_document_and_the_server_agree_on_a_body(server, document, route, good, bad):
    schema = document["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    for body, status in [(good, 200), (good | bad, 400)]:
        assert validator.is_valid(body) == (status == 200) and server.http.post(route, json=body).status_code == status


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
@pytest.mark.parametrize("route", ROUTES)
def test_no_generated_request_gets_a_5xx(server, document, route, mode):
    operation = schemathesis.openapi.from_dict(document)[route]["POST"]

    @settings(max_examples=8, derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
    @given(operation.as_strategy(generation_mode=mode))
    def check(case):
        if isinstance(case.body, dict):
            # Another model's name would get most of them a 404, and the default length of a chat takes long.
            case.body |= {"model": None, "n": 1} | SHORT.get(route, {"max_tokens": 2, "max_completion_tokens": 2})
        response = server.http.post(route, content=case.body if isinstance(case.body, bytes) else json.dumps(case.body))
        assert response.status_code < 500 and not re.search('"(server|api)_error"', response.text)

    check()
