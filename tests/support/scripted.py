"""A checkpoint whose replies are scripts, so that real clients can hold a conversation with it, unchanged.

Each piece of a script is one token, and the model maps each token to the next. The chat template ends the prompt with
a cue, made of the first user message and the number of tool results, and the cue leads to its script's first piece.
"""

import json
import re
from itertools import pairwise

import torch
from tokenizers import Tokenizer

from core.testing.models import write_checkpoint
from core.testing.models.checkpoints import read_tensors, write_tensors
from core.testing.models.families import EOS

KEY = "sk-open-sesame"
CONTEXT = 2048
SCRIPTS = {
    "Weather?0": [
        *("<think>\nOne city", " at a time.", "\n</think>\n\n", "I will", " look."),
        *('\n<tool_call>\n{"name": "weather", "arguments": {"city": "K', 'iel"', "}}\n</tool_call>"),
    ],
    "Weather?1": [
        *("<think>\nTwo more.", "</think>", '<tool_call>\n{"name": "weather", "arguments": {"city": "Ro'),
        *('me"}}\n</tool_call>\n<tool_call>\n{"name": "weather", ', '"arguments": {"city": "Oslo"}}\n</tool_call>'),
    ],
    "Weather?3": ["Rain", " in all", " three."],
    "Patch!0": [
        '<tool_call>\n{"name": "files.patch", "arguments": {"input": "-a',
        '\\n+\\"b\\""}}\n</tool_call>',
    ],
    "Patch!1": ["Patched."],
    "Stumble!0": ['<tool_call>\n{"name": "weather", "arguments": {"city": "Bonn"', " oops"],
}
TEMPLATE = """
{%- if tools %}<tools>{{ tools | tojson }}{% endif %}
{%- for m in messages %}<{{ m.role }}>
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}{% endfor %}<assistant>
{%- if enable_thinking is defined %}<thinking:{{ enable_thinking }}:{{ reasoning_effort }}>{% endif -%}
<cue:{{ messages | selectattr('role', 'eq', 'user') | map(attribute='content') | first }}
{{- messages | selectattr('role', 'eq', 'tool') | list | length }}>"""
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def write_scripted(folder, scripts=SCRIPTS, template=TEMPLATE, special=()):
    write_checkpoint(folder, "llama3.1", vocab_size=320, max_position_embeddings=CONTEXT, tie_word_embeddings=False)
    chains = [[f"<cue:{cue}>", *pieces] for cue, pieces in scripts.items()]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([piece for chain in chains for piece in chain if piece not in special])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)

    # With the layers at zero, a token's embedding picks one column of the head. Column 0 leads to EOS.
    tensors = {name: torch.full_like(each, "norm" in name) for name, each in read_tensors(folder).items()}
    embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    embedding[:, 0], head[EOS, 0] = 1, 10
    steps = [step for chain in chains for step in pairwise(map(tokenizer.token_to_id, chain))]
    for column, (token, following) in enumerate(steps, 1):
        embedding[token, 0], embedding[token, column], head[following, column] = 0, 1, 10
    write_tensors(folder, tensors)


def last_prompt(server):
    """Return the prompt of the latest request, from the log of `--log-requests`."""
    return json.loads(re.findall(r"Received (\{.*)", server.log)[-1])["prompt"]


def typed_events(response):
    """Return the events of a stream that names each after its type."""
    assert response.status_code == 200, response.text
    frames = [
        re.fullmatch(r"event: (.*)\ndata: (.*)", each) for each in response.text.removesuffix("\n\n").split("\n\n")
    ]
    events = [json.loads(each[2]) for each in frames]
    assert [each[1] for each in frames] == [each["type"] for each in events]
    return events


def weather_prompt(server, system):
    """Return the prompt of the last turn of the `Weather?` script, when it is sent as a chat completion."""

    def round_of(reasoning, content, *cities):
        calls = [{"id": each, "function": {"name": "weather", "arguments": {"city": each}}} for each in cities]
        results = [{"role": "tool", "tool_call_id": each, "content": f"rain in {each}"} for each in cities]
        return [
            {"role": "assistant", "reasoning_content": reasoning, "content": content, "tool_calls": calls},
            *results,
        ]

    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Weather?"}]
    messages += round_of("One city at a time.", "I will look.", "Kiel") + round_of("Two more.", "", "Rome", "Oslo")
    server.post(
        "/v1/chat/completions", messages=messages, tools=[{"function": {"name": "weather", "parameters": CITY}}]
    )
    return last_prompt(server)
