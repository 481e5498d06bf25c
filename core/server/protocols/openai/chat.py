"""OpenAI's `/v1/chat/completions` route."""

import secrets
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from core.api.chat import CallDelta, CallStart, Event, Reasoning, Text
from core.chat.reply import Parsed
from core.server.client.service import service_of
from core.server.client.submission import Submission
from core.server.protocols.chat_request import ChatRequest, logprob_entry
from core.server.protocols.openai.common import respond
from core.server.protocols.parsing import decode_object, read_body, read_bootstrap
from core.server.protocols.writer import LazyArray
from core.text.chat_reply import ChatReply
from core.text.generation import Output

router = APIRouter()


class _Reply:
    """Formats one choice's output as a chat message, or as deltas when streaming."""

    def __init__(self, reply: ChatReply, streaming: bool) -> None:
        self._reply = reply
        self._streaming = streaming
        self._begun = False
        self._started_calls = 0

    def opening(self, index: int) -> dict[str, Any]:
        """Return the choice's first stream chunk, which holds only the role."""
        self._begun = True
        return {"index": index, "finish_reason": None, "delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def render(self, output: Output) -> dict[str, Any]:
        """Parse new output into content, reasoning and tool calls, and return the choice's message or delta."""
        events = self._reply.feed(output)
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
        reason = "tool_calls" if self._reply.has_called and output.finish_reason == "stop" else output.finish_reason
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
    content = await read_body(request)
    chat = ChatRequest.parse(service, fields := decode_object(content), len(content))
    submission.bootstrap = read_bootstrap(fields, service)
    parsers = await chat.submit(submission)
    replies = [_Reply(each, chat.body.stream) for each in parsers]
    body, entry = chat.body, partial(logprob_entry, tokenizer=service.frontend.tokenizer)

    def choice(index: int, output: Output) -> dict[str, Any]:
        logprobs = {"content": LazyArray(output.logprobs, entry)} if body.logprobs else None
        return replies[index].render(output) | {"logprobs": logprobs}

    def reasoning_tokens() -> int:
        return sum(each.reasoning_tokens for each in parsers)

    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    # OpenAI's client needs the choices to first appear in order, and counts the logprobs in a later choice's first
    # chunk twice. So each choice opens with an empty chunk.
    openings = [each.opening(index) for index, each in enumerate(replies)] if body.stream and body.n > 1 else []
    return respond(
        service,
        body,
        submission,
        choice,
        prefix="chatcmpl",
        kind=kind,
        openings=openings,
        reasoning_tokens=reasoning_tokens,
    )
