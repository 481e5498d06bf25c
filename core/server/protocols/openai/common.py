"""What the completions and chat routes share: request fields, and the response object around their choices."""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Literal

from msgspec import Struct, field

from core.api.chat.lark import with_options
from core.errors import RequestError
from core.grammar.schemas import closed
from core.messages.sampling_params import SamplingParams
from core.server.client.job import Job
from core.server.client.limits import Label
from core.server.client.service import Service
from core.server.client.submission import Submission
from core.server.protocols.http import JobResponse
from core.server.protocols.parsing import Unimplemented, client_param_names
from core.server.protocols.sampling_fields import Priority, SamplingFields
from core.text.generation import Output

UNIMPLEMENTED: Unimplemented = {
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "return_hidden_states": (False,),
    "return_routed_experts": (False,),
    "return_tokens_as_token_ids": (False,),
    "bad_words": ([],),
    "extra_key": ("",),
    **dict.fromkeys(["stop_regex", "structural_tag", "structured_outputs"], ()),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
    **dict.fromkeys(["session_params", "custom_logit_processor"], ()),
    **dict.fromkeys(["prompt_logprobs", "allowed_token_ids", "truncate_prompt_tokens"], ()),
    **dict.fromkeys(["custom_params", "logits_processors"], ()),
}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: dict[str, Any]
    strict: bool | None = None
    """True allows no unlisted properties. False ignores the keywords that cannot be enforced."""

    def __post_init__(self) -> None:
        if self.strict is not None:
            self.schema = closed(self.schema) if self.strict else with_options(self.schema, lenient=True)


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    misplaced: dict[str, Any] | None = field(default=None, name="schema")
    """A schema directly in `response_format`, where some other servers take it. It is read only to reject it."""

    def __post_init__(self) -> None:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("this type needs a json_schema, with the schema inside it")
        if self.type != "json_schema" and (self.json_schema or self.misplaced):
            raise ValueError('a schema must be given as {"type": "json_schema", "json_schema": {"schema": ...}}')

    @property
    def schema(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.schema
        return {"type": "object"} if self.type == "json_object" else None


class Body(SamplingFields, kw_only=True):
    """The request fields that completions and chat have in common."""

    model: str | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    seed: int | None = None
    include_stop_str_in_output: bool = False
    response_format: ResponseFormat = field(default_factory=lambda: ResponseFormat("text"))
    stream: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    rid: Label | None = None
    cache_salt: Label = ""
    lora_path: Label | None = None
    priority: Priority | None = None
    return_token_ids: bool = False

    @property
    def grammar_names(self) -> dict[str, str]:
        """The mapping for `client_param_names` that reports schema errors under `response_format`, if it gave one."""
        return {} if self.response_format.schema is None else {"json_schema": "response_format"}

    def sampling(self, **route_specific: Any) -> SamplingParams:
        """Build the request's `SamplingParams`. The `route_specific` keywords override the common fields."""
        same: dict[str, Any] = self.keywords() | {"seed": self.seed}
        same |= {"max_tokens": self.max_tokens, "min_tokens": self.min_tokens}
        keep_stop = self.no_stop_trim or self.include_stop_str_in_output
        if (schema := self.response_format.schema) is not None:
            if self.json_schema:
                raise RequestError("response_format and json_schema cannot be combined; give one", "response_format")
            same["json_schema"] = schema
        with client_param_names(**self.grammar_names):
            return SamplingParams(**same | route_specific, keep_stop=keep_stop)


Choice = Callable[[int, Output], dict[str, Any]]
"""A function from a choice's index and output to its route-specific fields.

It is called once for a non-streaming response, and for each chunk of a stream.
"""


def respond(
    service: Service,
    body: Body,
    submission: Submission,
    choice: Choice,
    *,
    prefix: str,
    kind: str,
    openings: Sequence[dict[str, Any]] = (),
    reasoning_tokens: Callable[[], int] | None = None,
) -> JobResponse:
    """Build the response of a completions or chat request, streaming or not.

    `prefix` starts the response's id, and `kind` is its `object`. A stream sends the choices in `openings` together
    with its first output, not earlier, because clients measure the time to first token at the first chunk.
    `reasoning_tokens` counts those of a chat's choices so far.
    """
    name = body.rid or f"{prefix}-{uuid.uuid4().hex}"
    envelope = {"id": name, "object": kind, "created": int(time.time()), "model": body.model or service.model_name}
    options, generations = body.stream_options, submission.generations
    begun: set[int] = set()
    # A chat's prompt is beside its choices in vLLM, and in each of them in SGLang.
    is_chat = reasoning_tokens is not None
    first_only = {"prompt_token_ids": generations[0].request.prompt} if is_chat and body.return_token_ids else {}

    def full_choice(index: int, output: Output) -> dict[str, Any]:
        fields = {"index": index, "finish_reason": output.finish_reason, **choice(index, output)}
        if body.return_token_ids:
            prompt = None if index in begun else generations[index].request.prompt
            fields |= {"prompt_token_ids": prompt, "token_ids": output.token_ids}
            begun.add(index)
        return fields

    def usage(outputs: Sequence[Output]) -> dict[str, Any]:
        prompt = sum(output.prompt_tokens for output in outputs[:: body.n])
        completion = sum(output.completion_tokens for output in outputs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in outputs[:: body.n])},
        } | ({"completion_tokens_details": {"reasoning_tokens": reasoning_tokens()}} if reasoning_tokens else {})

    def metadata(output: Output) -> dict[str, str]:
        return {"weight_version": output.weight_version or service.dispatcher.weights.version}

    def whole(outputs: list[Output]) -> dict[str, Any]:
        choices = [full_choice(*each) for each in enumerate(outputs)]
        return envelope | first_only | {"choices": choices, "usage": usage(outputs), "metadata": metadata(outputs[0])}

    async def events(job: Job) -> AsyncIterator[list[Any]]:
        latest = [Output(prompt_tokens=len(each.request.prompt)) for each in generations]
        choices = list(openings)
        async for update in job.updates():
            for index, output in update:
                latest[index] = output
                choices.append(full_choice(index, output))
            shared = envelope | {"usage": usage(latest)} if options.continuous_usage_stats else envelope
            chunks = [shared | {"choices": [each]} for each in choices]
            for chunk, each in zip(chunks, choices, strict=True):
                if each["finish_reason"]:
                    chunk["metadata"] = metadata(latest[each["index"]])
            chunks[0] |= first_only
            first_only.clear()
            yield chunks
            choices = []
        if options.include_usage:
            yield [envelope | {"choices": [], "usage": usage(latest)}]

    return JobResponse(service.dispatcher, submission.job([name] * len(generations), body.stream), whole, events)
