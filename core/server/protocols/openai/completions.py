"""OpenAI's `/v1/completions` route."""

from collections.abc import Container, Iterable
from functools import partial
from itertools import accumulate
from typing import Any

from fastapi import APIRouter, Request, Response

from core.errors import RequestError
from core.grammar.compiler import Constraint
from core.messages import Logprob
from core.server.client.service import off_loop, service_of, split_prompts
from core.server.client.submission import Submission
from core.server.protocols.openai.common import UNIMPLEMENTED, Body, respond
from core.server.protocols.parsing import client_param_names, parse, read_bootstrap, read_object
from core.server.protocols.writer import LazyArray
from core.text.frontend import Prompt
from core.text.generation import Output
from core.text.tokenizer import Tokenizer

router = APIRouter()

_DEFAULT_MAX_TOKENS = 16
_UNIMPLEMENTED = {**UNIMPLEMENTED, "suffix": ("",), "prompt_embeds": ()}


class CompletionBody(Body, kw_only=True):
    """The body of a completions request."""

    prompt: Any
    echo: bool = False
    logprobs: int | None = None
    best_of: int | None = None
    add_special_tokens: bool = True


@router.post("/v1/completions")
async def completions(request: Request) -> Response:
    submission = Submission(service := service_of(request))
    body = parse(fields := await read_object(request), CompletionBody, _UNIMPLEMENTED)
    submission.bootstrap = read_bootstrap(fields, service)
    adapter = service.check_model(body.model, body.lora_path)
    if body.best_of not in (None, 1, body.n):
        raise RequestError("best_of is not supported; leave it out", "best_of")
    tokenizer = service.frontend.tokenizer
    prompts = split_prompts(body.prompt, "prompt")
    submission.check_capacity(len(prompts) * body.n)

    scores_prompt = body.echo and body.logprobs is not None
    params = body.sampling(logprobs=body.logprobs, prompt_logprobs_from=0 if scores_prompt else None)
    with client_param_names(**body.grammar_names):
        grammar = await service.compile(Constraint.of(params))

    echoes: list[str] = []
    for position, prompt in enumerate(prompts):
        tokens = await service.tokenize(prompt, body.add_special_tokens)
        own = submission.with_default_max_tokens(params, tokens, _DEFAULT_MAX_TOKENS)
        tokenized = Prompt(tokens, cache_salt=body.cache_salt, priority=body.priority, adapter=adapter)
        await submission.add(tokenized, own, body.n, grammar)
        if len(kept := submission.generations[-1].request.prompt) < len(tokens):
            prompts[position] = prompt = tokens = kept  # It was truncated, so the echo is decoded from what is left.
        if body.echo and not isinstance(prompt, str):
            (prompt,) = await off_loop(len(tokens), partial(tokenizer.decode_batch, [tokens], body.skip_special_tokens))
        echoes += [prompt if body.echo and isinstance(prompt, str) else ""] * body.n
    ends = [0] * len(echoes)

    def choice(index: int, output: Output) -> dict[str, Any]:
        echo, echoes[index] = echoes[index], ""
        text = echo + output.text
        if body.logprobs is None:
            return {"text": text, "logprobs": None}
        offsets: list[int] = []
        if output.prompt_logprobs:
            is_decoded = not isinstance(prompts[index // body.n], str)
            skipped = tokenizer.special if is_decoded and body.skip_special_tokens else ()
            widths = _widths(output.prompt_logprobs, skipped, tokenizer)
            # Count offsets back from the end of the echo: a BOS token or a leading space may be missing from its text.
            *offsets, ends[index] = (max(each, 0) for each in accumulate(widths, initial=len(echo) - sum(widths)))
        widths = _widths(output.logprobs, submission.generations[index].skipped, tokenizer)
        *offsets, ends[index] = *offsets, *accumulate(widths, initial=ends[index])
        return {"text": text, "logprobs": _logprobs(output.prompt_logprobs + output.logprobs, offsets, tokenizer)}

    return respond(service, body, submission, choice, prefix="cmpl", kind="text_completion")


def _logprobs(entries: list[Logprob], offsets: list[int], tokenizer: Tokenizer) -> dict[str, Any]:
    def top(entry: Logprob) -> dict[str, float] | None:
        return None if entry.value is None else _by_text(entry.top, tokenizer)

    return {
        "tokens": LazyArray(entries, lambda entry: tokenizer.token_text(entry.token)),
        "token_logprobs": LazyArray(entries, lambda entry: entry.value),
        "top_logprobs": LazyArray(entries, top),
        "text_offset": LazyArray(offsets),
    }


def _by_text(top: Iterable[tuple[int, float]], tokenizer: Tokenizer) -> dict[str, float]:
    """Key top logprobs by their tokens' text. Of tokens that are spelt alike, all but the likeliest go by their ids."""
    values: dict[str, float] = {}
    for token, value in top:
        text = tokenizer.token_text(token)
        values[f"token_id:{token}" if text in values else text] = value
    return values


def _widths(entries: list[Logprob], skipped: Container[int], tokenizer: Tokenizer) -> list[int]:
    """Return each token's length in characters. A split character counts toward the token with its first byte."""
    pieces = (b"" if each.token in skipped else tokenizer.token_bytes(each.token) for each in entries)
    return [sum(byte & 0xC0 != 0x80 for byte in piece) for piece in pieces]
