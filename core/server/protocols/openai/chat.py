"""OpenAI's `/v1/chat/completions` route."""

import secrets
import sys
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from msgspec import Meta
from msgspec.structs import replace

from core.api.chat import CallDelta, CallEnd, CallStart, Event, Reasoning, Text
from core.chat.conversation import Conversation
from core.chat.reply import Parsed, ReplyParser
from core.errors import RequestError
from core.messages import Logprob
from core.messages.sampling_params import MAX_TOP_LOGPROBS
from core.server.client.limits import MAX_MESSAGES
from core.server.client.service import off_loop, service_of
from core.server.client.submission import Submission
from core.server.protocols.openai.common import UNIMPLEMENTED, Body, respond
from core.server.protocols.parsing import client_param_names, decode_object, parse, read_body
from core.text.generation import Output
from core.text.tokenizer import Tokenizer

router = APIRouter()

_UNIMPLEMENTED = {
    **UNIMPLEMENTED,
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "echo": (False,),
    "best_of": (1,),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "add_special_tokens": (False,),
    "documents": ([],),
    "stream_reasoning": (True,),
    "return_prompt_token_ids": (False,),
    "return_meta_info": (False,),
    **dict.fromkeys(["audio", "prediction", "reasoning_effort", "verbosity", "web_search_options"], ()),
    **dict.fromkeys(["chat_template", "input_ids", "reasoning"], ()),
}


class ChatBody(Body, kw_only=True):
    """The generation fields of a chat request. Its messages and tools are parsed separately, as a `Conversation`."""

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0


class _Reply:
    """Formats one choice's output as a chat message, or as deltas when streaming."""

    def __init__(self, parser: ReplyParser, streaming: bool) -> None:
        self._parser = parser
        self._streaming = streaming
        self._begun = False
        self._started_calls = 0
        self._has_called = False

    def opening(self, index: int) -> dict[str, Any]:
        """Return the choice's first stream chunk, which holds only the role."""
        self._begun = True
        return {"index": index, "finish_reason": None, "delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def render(self, output: Output) -> dict[str, Any]:
        """Parse new output into content, reasoning and tool calls, and return the choice's message or delta."""
        events = self._parser.feed(output.text, final=output.finish_reason is not None)
        self._has_called |= CallEnd() in events
        if self._streaming:
            calls = self._call_deltas(events)
        else:
            calls = [_tool_call(each.name, each.arguments) for each in Parsed.of(events).calls]
        reasoning = "".join(each.text for each in events if isinstance(each, Reasoning))
        content = "".join(each.text for each in events if isinstance(each, Text))
        message: dict[str, Any] = {} if self._begun else {"role": "assistant"}
        self._begun = True
        message["content"] = content or (None if calls or (reasoning and self._streaming) else "")
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        reason = "tool_calls" if self._has_called and output.finish_reason == "stop" else output.finish_reason
        return {"delta" if self._streaming else "message": message, "finish_reason": reason}

    def _call_deltas(self, events: list[Event]) -> list[dict[str, Any]]:
        """Return one entry for each call that the events start or continue. Only a call's first has its id and name."""
        deltas: list[dict[str, Any]] = []
        for event in events:
            if isinstance(event, CallStart):
                deltas.append({"index": self._started_calls} | _tool_call(event.name, ""))
                self._started_calls += 1
            elif isinstance(event, CallDelta):
                deltas = deltas or [{"index": self._started_calls - 1, "function": {"arguments": ""}}]
                deltas[-1]["function"]["arguments"] += event.arguments
        return deltas


def _tool_call(name: str, arguments: str) -> dict[str, Any]:
    return {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


@router.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    submission = Submission(service := service_of(request))
    fields = decode_object(content := await read_body(request))
    if isinstance(messages := fields.get("messages"), list) and len(messages) > MAX_MESSAGES:
        raise RequestError(f"there are {len(messages):,} messages; the limit is {MAX_MESSAGES:,}", "messages")
    unset = {name: value for name, value in service.frontend.chat_defaults.items() if fields.get(name) is None}
    body, conversation = parse(fields | unset, ChatBody, _UNIMPLEMENTED), parse(fields, Conversation, {})
    service.check_model(body.model)
    submission.check_capacity(body.n)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    # Always use a thread if there are attachments: even a tiny file can be slow to decode.
    size = sys.maxsize if any(each.attachments for each in conversation.messages) else len(content)
    with client_param_names(prompt="messages", max_tokens=limit, **body.grammar_names):
        prompt, turn = await off_loop(size, lambda: service.frontend.chat(conversation))
        params = body.sampling(max_tokens=getattr(body, limit), logprobs=body.top_logprobs if body.logprobs else None)
        grammar = await service.compile(turn.constraint(params.grammar))
        await submission.add(replace(prompt, cache_salt=body.cache_salt), params, body.n, grammar)
    tokenizer, replies = service.frontend.tokenizer, [_Reply(turn.parser(), body.stream) for _ in range(body.n)]

    def choice(index: int, output: Output) -> dict[str, Any]:
        logprobs = {"content": [_entry(each, tokenizer) for each in output.logprobs]} if body.logprobs else None
        return replies[index].render(output) | {"logprobs": logprobs}

    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    # OpenAI's client needs the choices to first appear in order, and counts the logprobs in a later choice's first
    # chunk twice. So each choice opens with an empty chunk.
    openings = [each.opening(index) for index, each in enumerate(replies)] if body.stream and body.n > 1 else []
    return respond(service, body, submission, choice, prefix="chatcmpl", kind=kind, openings=openings)


def _entry(entry: Logprob, tokenizer: Tokenizer) -> dict[str, Any]:
    """Format one token's logprob and top logprobs for a chat response."""

    def described(token: int, value: float | None) -> dict[str, Any]:
        return {"token": tokenizer.token_text(token), "logprob": value, "bytes": list(tokenizer.token_bytes(token))}

    return described(entry.token, entry.value) | {"top_logprobs": [described(*each) for each in entry.top]}
