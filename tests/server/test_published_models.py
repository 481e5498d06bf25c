"""Small published models, through OpenAI's client."""

import json

import jsonschema
import pytest
import torch
import transformers

from core.testing.models import assert_matches
from tests.support.chat import WEATHER
from tests.support.published import GPT2, GRANITE, OLMO2, SMOLLM2
from tests.support.server import Server, as_output

pytestmark = pytest.mark.hub

SCHEMA = {
    "type": "object",
    "properties": {
        "pet": {"enum": ["cat", "dog"]},
        "age": {"type": "integer", "minimum": 0, "maximum": 30},
        "name": {"type": "string", "minLength": 1, "maxLength": 8},
    },
    "required": ["pet", "age", "name"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def smollm2():
    with Server(
        SMOLLM2, "--max-total-tokens", 4096, "--max-running-requests", 50, "--chunked-prefill-size", 64
    ) as each:
        yield each.ready()


def assert_chats_as_transformers_does(server, name):
    messages = [{"role": "user", "content": "Name three rivers."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    chat = server.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=20)
    sampling = {"temperature": 0, "max_new_tokens": 20}
    scoring = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    output = as_output(server.post("/generate", input_ids=prompt, sampling_params=sampling, **scoring))
    assert_matches(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), prompt, output)
    assert chat["usage"]["prompt_tokens"] == len(prompt)
    assert chat["choices"][0]["message"]["content"] == tokenizer.decode(output.token_ids, skip_special_tokens=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", [GRANITE, OLMO2])
def test_a_model_of_a_billion_parameters_chats_as_transformers_does(name):
    with Server(name, "--max-total-tokens", 256, "--chunked-prefill-size", 64) as server:
        assert_chats_as_transformers_does(server.ready(), name)


@pytest.mark.slow
def test_gpt2_completes_as_transformers_does():
    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(GPT2), "The longest river in Europe is"
    given = tokenizer(prompt, return_tensors="pt")
    expected = transformers.AutoModelForCausalLM.from_pretrained(GPT2).generate(**given, max_new_tokens=20)
    with Server(GPT2, "--max-total-tokens", 256, "--chunked-prefill-size", 64) as server:
        reply = server.ready().post("/v1/completions", prompt=prompt, temperature=0, max_tokens=20)
    assert prompt + reply["choices"][0]["text"] == tokenizer.decode(expected[0])


def test_smollm2_chats_as_transformers_does(smollm2):
    assert_chats_as_transformers_does(smollm2, SMOLLM2)


def test_fifty_sampled_replies_fit_a_schema(smollm2):
    reply = smollm2.openai().chat.completions.create(
        model=SMOLLM2,
        messages=[{"role": "user", "content": "Describe a pet in JSON."}],
        response_format={"type": "json_schema", "json_schema": {"name": "pet", "schema": SCHEMA}},
        n=50,
        temperature=1,
        seed=0,
    )
    assert [choice.finish_reason for choice in reply.choices] == ["stop"] * 50
    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert len({choice.message.content for choice in reply.choices}) > 25


def test_a_named_tool_call_makes_a_round_trip(smollm2):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    options = {"model": SMOLLM2, "messages": messages, "tools": [WEATHER], "temperature": 0}
    create = smollm2.openai().chat.completions.create
    (choice,) = create(**options, tool_choice={"type": "function", "function": {"name": "get_weather"}}).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    jsonschema.validate(arguments := json.loads(call.function.arguments), WEATHER["function"]["parameters"])
    assert arguments["city"] == "Paris"

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees in Paris."}]
    (choice,) = create(**options, tool_choice="none", max_tokens=24).choices
    assert "23" in choice.message.content
