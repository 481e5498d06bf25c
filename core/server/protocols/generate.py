"""SGLang's `/generate` route. By default its stream is cumulative: each event holds all the output so far."""

import time
import uuid
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct, field

from core.errors import RequestError
from core.grammar.compiler import Constraint
from core.messages import Logprob
from core.messages.sampling_params import MAX_TOP_LOGPROBS, SamplingParams
from core.server.client.job import Job
from core.server.client.limits import Label
from core.server.client.service import Service, service_of, split_prompts
from core.server.client.submission import Submission
from core.server.protocols.http import JobResponse
from core.server.protocols.parsing import Unimplemented, client_param_names, parse, read_bootstrap, read_object
from core.server.protocols.sampling_fields import Priority, SamplingFields
from core.server.protocols.writer import LazyArray
from core.text.frontend import Prompt
from core.text.generation import Output
from core.text.tokenizer import Tokenizer

router = APIRouter()

_DEFAULT_MAX_TOKENS = 128
FIELD_NAMES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
    "prompt_logprobs_from": "logprob_start_len",
}
"""The `SamplingParams` fields that `/generate` names differently, each with its name on this route."""
_UNIMPLEMENTED: Unimplemented = {
    "return_hidden_states": (False,),
    "return_routed_experts": (False,),
    "extra_key": ("",),
    **dict.fromkeys(["token_ids_logprob", "image_data", "audio_data", "video_data"], ([],)),
    **dict.fromkeys(["input_embeds", "session_params", "custom_logit_processor"], ()),
}
_UNIMPLEMENTED_SAMPLING: Unimplemented = {
    "stream_interval": (1,),
    **dict.fromkeys(["structural_tag", "stop_regex", "custom_params"], ()),
}


class Sampling(SamplingFields, kw_only=True, forbid_unknown_fields=True):
    """The `sampling_params` object of a `/generate` request."""

    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    sampling_seed: int | None = None


class GenerateBody(Struct):
    """The body of a `/generate` request."""

    text: str | Annotated[list[str], Meta(min_length=1)] | None = None
    input_ids: list[Any] | None = None
    sampling_params: dict[str, Any] | list[dict[str, Any]] = field(default_factory=dict)
    rid: Label | list[Label] | None = None
    cache_salt: Label | list[Label] = ""
    lora_path: Label | list[Label | None] | None = None
    priority: Priority | None = None
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: int = -1
    top_logprobs_num: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    return_text_in_logprobs: bool = False

    def params(self, sampling: Sampling, original_logprobs: bool) -> SamplingParams:
        """Build one prompt's `SamplingParams` from its `sampling_params` and the body's logprob fields."""
        scores_prompt = self.return_logprob and self.logprob_start_len >= 0
        return SamplingParams(
            **sampling.keywords(),
            max_tokens=sampling.max_new_tokens,
            min_tokens=sampling.min_new_tokens,
            seed=sampling.sampling_seed,
            keep_stop=sampling.no_stop_trim,
            logprobs=self.top_logprobs_num if self.return_logprob else None,
            logprobs_follow_temperature=self.return_logprob and not original_logprobs,
            prompt_logprobs_from=self.logprob_start_len if scores_prompt else None,
        )


class _Reply:
    """Accumulates one sequence's output, and formats it as a `/generate` response."""

    def __init__(self, name: str, body: GenerateBody, service: Service) -> None:
        self._drafts_per_step = service.drafts_per_step
        self._incremental = service.planning.settings.incremental_streaming_output
        self._name = name
        self._weights = service.dispatcher.weights
        tokenizer = service.frontend.tokenizer if body.return_text_in_logprobs else None
        self._started = time.monotonic()
        self._text = ""
        self._token_ids: list[int] = []
        self._input_logprobs: list[Logprob] = []
        self._output_logprobs: list[Logprob] = []
        sides = {"input": self._input_logprobs, "output": self._output_logprobs} if body.return_logprob else {}
        kinds: dict[str, Callable[[Logprob], Any]] = {"token": partial(_chosen, tokenizer)}
        if body.top_logprobs_num:
            kinds["top"] = partial(_top, tokenizer)
        self._logprobs = {
            f"{side}_{kind}_logprobs": LazyArray(entries, render, cached=body.stream and not self._incremental)
            for side, entries in sides.items()
            for kind, render in kinds.items()
        }

    def render(self, output: Output) -> dict[str, Any]:
        """Add new output, and return the response object: cumulative, or only the new part if output is incremental."""
        if self._incremental:
            self._text, self._token_ids = "", []
            self._input_logprobs.clear()
            self._output_logprobs.clear()
        self._text += output.text
        self._token_ids += output.token_ids
        self._input_logprobs += output.prompt_logprobs
        self._output_logprobs += output.logprobs
        meta_info: dict[str, Any] = {
            "id": self._name,
            "finish_reason": _finish_reason(output),
            "prompt_tokens": output.prompt_tokens,
            "completion_tokens": output.completion_tokens,
            "cached_tokens": output.cached_tokens,
            "num_retractions": output.preemptions,
            "weight_version": output.weight_version or self._weights.version,
            **self._logprobs,
        }
        if self._drafts_per_step and output.decode_steps:
            meta_info |= _acceptance(output)
        if output.finish_reason:
            meta_info["e2e_latency"] = time.monotonic() - self._started
        return {"text": self._text, "output_ids": self._token_ids, "meta_info": meta_info}


def _chosen(tokenizer: Tokenizer | None, entry: Logprob) -> tuple[float | None, int, str | None]:
    return entry.value, entry.token, tokenizer.token_text(entry.token) if tokenizer else None


def _top(tokenizer: Tokenizer | None, entry: Logprob) -> list[tuple[float, int, str | None]] | None:
    return [(value, token, tokenizer.token_text(token) if tokenizer else None) for token, value in entry.top] or None


@router.post("/generate")
@router.put("/generate")
async def generate(request: Request) -> Response:
    """Generate from text or token ids, in SGLang's native format."""
    submission = Submission(service := service_of(request))
    body = parse(fields := await read_object(request), GenerateBody, _UNIMPLEMENTED)
    submission.bootstrap = read_bootstrap(fields, service)
    if (body.text is None) == (body.input_ids is None):
        raise RequestError("give either text or input_ids", "text")
    param, given = ("input_ids", body.input_ids) if body.text is None else ("text", body.text)
    prompts = split_prompts(given, param, takes_text=param == "text")
    given_sampling = body.sampling_params
    if isinstance(given_sampling, list):
        each_sampling = _for_each(given_sampling, len(prompts), "sampling_params")
        samplings = [parse(each, Sampling, _UNIMPLEMENTED_SAMPLING) for each in each_sampling]
    else:
        samplings = [parse(given_sampling, Sampling, _UNIMPLEMENTED_SAMPLING)] * len(prompts)
    submission.check_capacity(sum(sampling.n for sampling in samplings))
    rids, salts = _for_each(body.rid, len(prompts), "rid"), _for_each(body.cache_salt, len(prompts), "cache_salt")
    adapters = [service.check_model(None, each) for each in _for_each(body.lora_path, len(prompts), "lora_path")]

    names: list[str] = []
    for prompt, sampling, rid, salt, adapter in zip(prompts, samplings, rids, salts, adapters, strict=True):
        with client_param_names(prompt=param, **FIELD_NAMES):
            if not names or isinstance(given_sampling, list):
                params = body.params(sampling, service.planning.settings.return_original_logprob)
                grammar = await service.compile(Constraint.of(params))
            tokens = await service.tokenize(prompt)
            own = submission.with_default_max_tokens(params, tokens, _DEFAULT_MAX_TOKENS)
            tokenized = Prompt(tokens, cache_salt=salt, priority=body.priority, adapter=adapter)
            await submission.add(tokenized, own, sampling.n, grammar)
        names += [rid or uuid.uuid4().hex for _ in range(sampling.n)]
    replies = [_Reply(name, body, service) for name in names]
    is_batch = prompts is given or len(names) > 1

    def whole(outputs: list[Output]) -> Any:
        answers = list(map(_Reply.render, replies, outputs))
        return answers if is_batch else answers[0]

    async def events(job: Job) -> AsyncIterator[list[Any]]:
        async for update in job.updates():
            yield [replies[i].render(output) | ({"index": i} if is_batch else {}) for i, output in update]

    return JobResponse(service.dispatcher, submission.job(names, body.stream), whole, events)


def _for_each(value: Any, prompts: int, param: str) -> list[Any]:
    """Expand a field that is either one value or a list into a list with one value for each prompt."""
    if isinstance(value, list) and len(value) != prompts:
        raise RequestError(f"{param} has {len(value)} entries for {prompts} prompts", param)
    return value if isinstance(value, list) else [value] * prompts


def _acceptance(output: Output) -> dict[str, float]:
    """Return the speculative decoding statistics for `meta_info`, under SGLang's names."""
    steps, accepted, proposed = output.decode_steps, output.accepted_draft_tokens, output.proposed_draft_tokens
    return {
        "spec_verify_ct": steps,
        "spec_num_proposed_drafts": proposed,
        "spec_num_correct_drafts": accepted,
        "spec_accept_rate": accepted / proposed if proposed else 0.0,
        "spec_accept_length": 1 + accepted / steps,
    }


def _finish_reason(output: Output) -> dict[str, Any] | None:
    match output.finish_reason:
        case "stop":
            return {"type": "stop", "matched": output.matched_stop}
        case "length":
            return {"type": "length", "length": output.completion_tokens}
        case "abort":
            return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
    return None
