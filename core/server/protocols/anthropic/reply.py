"""Renders a reply as an Anthropic message, or as the events of its stream."""

import secrets
from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec

from core.errors import RequestError
from core.server.client.job import Job
from core.server.protocols.anthropic.body import MessagesBody
from core.server.protocols.blocks import Block, Blocks, Change
from core.server.protocols.errors import anthropic_error
from core.server.protocols.http import TypedFraming
from core.server.protocols.translation import Json, pack_reasoning
from core.text.chat_reply import ChatReply
from core.text.generation import Output

_PING_AFTER_TOKENS = 32
"""How many tokens may pass without an event, as while a call is held back. Proxies close a silent stream."""


class MessageReply(TypedFraming):
    """The reply to one Messages request."""

    def __init__(self, body: MessagesBody, reply: ChatReply, model: str) -> None:
        self.id = f"msg_{secrets.token_hex(16)}"
        self._body = body
        self._reply = reply
        self._model = model
        self._hides_thinking = body.thinking is not None and body.thinking.display == "omitted"
        # Anthropic's clients complete partial JSON, so they could run a call that broke off. A tool must ask for that.
        eager = {tool.name for tool in body.tools if tool.eager_input_streaming and body.stream}
        self._blocks = Blocks(streams_call=eager.__contains__)

    def whole(self, outputs: list[Output]) -> Json:
        (output,) = outputs
        content = [self._finished(change.block) for change in self._changes(output) if change.step == "close"]
        return self._message(output) | {"content": content} | self._stop(output)

    async def events(self, job: Job) -> AsyncIterator[list[Any]]:
        sent_at = None
        async for ((_, output),) in job.updates():
            # The message starts with the first output, because only then are the cached tokens known.
            events = [{"type": "message_start", "message": self._message(output)}] if sent_at is None else []
            events += [event for change in self._changes(output) for event in self._events(change)]
            if output.finish_reason:
                events.append({"type": "message_delta", "delta": self._stop(output), "usage": self._usage(output)})
                events.append({"type": "message_stop"})
            if events or output.completion_tokens >= (sent_at or 0) + _PING_AFTER_TOKENS:
                sent_at = output.completion_tokens
                yield events or [{"type": "ping"}]

    def failure(self, error: RequestError) -> list[Any]:
        return [msgspec.to_builtins(anthropic_error(error))]

    def _changes(self, output: Output) -> Iterator[Change]:
        return self._blocks.feed(self._reply.feed(output), output.finish_reason)

    def _events(self, change: Change) -> Iterator[Json]:
        block = change.block

        def delta(kind: str, **content: str) -> Json:
            return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **content}}

        match change.step, block.kind:
            case "open", _:
                yield {"type": "content_block_start", "index": block.index, "content_block": _empty(block)}
            case "grow", "text":
                yield delta("text_delta", text=change.piece)
            case "grow", "call":
                yield delta("input_json_delta", partial_json=change.piece)
            case "grow", "reasoning" if not self._hides_thinking:
                yield delta("thinking_delta", thinking=change.piece)
            case "close", kind:
                if kind == "reasoning":
                    yield delta("signature_delta", signature=self._finished(block)["signature"])
                yield {"type": "content_block_stop", "index": block.index}

    def _finished(self, block: Block) -> Json:
        if block.kind == "reasoning":
            # Thinking that the client does not see comes back in the signature, so the next prompt still has it.
            shown, hidden = ("", block.text) if self._hides_thinking else (block.text, "")
            return _empty(block) | {"thinking": shown, "signature": pack_reasoning(hidden)}
        return _empty(block) | ({"text": block.text} if block.kind == "text" else {"input": msgspec.Raw(block.text)})

    def _message(self, output: Output) -> Json:
        message = {"id": self.id, "type": "message", "role": "assistant", "model": self._model, "content": []}
        return message | {"stop_reason": None, "stop_sequence": None, "usage": self._usage(output)}

    def _stop(self, output: Output) -> Json:
        sequence = None
        if output.finish_reason == "abort":
            reason = "pause_turn"
        elif output.finish_reason == "length":
            is_full = output.completion_tokens < self._body.max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif self._reply.has_called:
            reason = "tool_use"
        elif isinstance(output.matched_stop, str):
            reason, sequence = "stop_sequence", output.matched_stop
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self, output: Output) -> Json:
        """Count as Anthropic does: `input_tokens` leaves out those that came from the cache."""
        return {
            "input_tokens": output.prompt_tokens - output.cached_tokens,
            "cache_read_input_tokens": output.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": output.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self._reply.reasoning_tokens},
        }


def _empty(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": block.name, "input": {}}
    return (
        {"type": "text", "text": ""} if block.kind == "text" else {"type": "thinking", "thinking": "", "signature": ""}
    )
