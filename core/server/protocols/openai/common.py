"""What the completions and chat routes share: request fields, and the response object around their choices."""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Literal

from msgspec import Struct, field

from core.errors import RequestError
from core.messages.sampling_params import SamplingParams
from core.server.client.job import Job
from core.server.client.limits import Label
from core.server.client.service import Service
from core.server.client.submission import Submission
from core.server.protocols.http import JobResponse
from core.server.protocols.parsing import Unimplemented, client_param_names
from core.server.protocols.sampling_fields import SamplingFields
from core.text.generation import Output

UNIMPLEMENTED: Unimplemented = {
    "min_tokens": (0,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "priority": (0,),
    "return_hidden_states": (False,),
    "return_routed_experts": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (True,),
    "bad_words": ([],),
    "extra_key": ("",),
    **dict.fromkeys(["stop_regex", "structural_tag", "structured_outputs"], ()),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
    **dict.fromkeys(["lora_path", "session_params", "custom_logit_processor"], ()),
    **dict.fromkeys(["prompt_logprobs", "allowed_token_ids", "truncate_prompt_tokens"], ()),
    **dict.fromkeys(["custom_params", "logits_processors"], ()),
}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: dict[str, Any]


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
    seed: int | None = None
    include_stop_str_in_output: bool = False
    response_format: ResponseFormat = field(default_factory=lambda: ResponseFormat("text"))
    stream: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    rid: Label | None = None
    cache_salt: Label = ""

    @property
    def grammar_names(self) -> dict[str, str]:
        """The mapping for `client_param_names` that reports schema errors under `response_format`, if it gave one."""
        return {} if self.response_format.schema is None else {"json_schema": "response_format"}

    def sampling(self, **route_specific: Any) -> SamplingParams:
        """Build the request's `SamplingParams`. The `route_specific` keywords override the common fields."""
        same: dict[str, Any] = self.keywords() | {"max_tokens": self.max_tokens, "seed": self.seed}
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
) -> JobResponse:
    """Build the response of a completions or chat request, streaming or not.

    `prefix` starts the response's id, and `kind` is its `object`. A stream sends the choices in `openings` together
    with its first output, not earlier, because clients measure the time to first token at the first chunk.
    """
    name = body.rid or f"{prefix}-{uuid.uuid4().hex}"
    envelope = {"id": name, "object": kind, "created": int(time.time()), "model": service.model_name}
    options, generations = body.stream_options, submission.generations

    def full_choice(index: int, output: Output) -> dict[str, Any]:
        return {"index": index, "finish_reason": output.finish_reason, **choice(index, output)}

    def usage(outputs: Sequence[Output]) -> dict[str, Any]:
        prompt = sum(output.prompt_tokens for output in outputs[:: body.n])
        completion = sum(output.completion_tokens for output in outputs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in outputs[:: body.n])},
        }

    def whole(outputs: list[Output]) -> dict[str, Any]:
        return envelope | {"choices": [full_choice(*each) for each in enumerate(outputs)], "usage": usage(outputs)}

    async def events(job: Job) -> AsyncIterator[list[Any]]:
        latest = [Output(prompt_tokens=len(each.request.prompt)) for each in generations]
        choices = list(openings)
        async for update in job.updates():
            for index, output in update:
                latest[index] = output
                choices.append(full_choice(index, output))
            shared = envelope | {"usage": usage(latest)} if options.continuous_usage_stats else envelope
            yield [shared | {"choices": [each]} for each in choices]
            choices = []
        if options.include_usage:
            yield [envelope | {"choices": [], "usage": usage(latest)}]

    return JobResponse(service.dispatcher, submission.job([name] * len(generations), body.stream), whole, events)
