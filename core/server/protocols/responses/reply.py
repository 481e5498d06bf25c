"""Renders a reply as a response object and the typed events of its stream, and stores the finished response."""

import itertools
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec

from core.errors import RequestError
from core.server.client.job import Job
from core.server.protocols.blocks import Block, Blocks, Change
from core.server.protocols.chat_request import ChatRequest
from core.server.protocols.http import TypedFraming
from core.server.protocols.responses.request import Translated
from core.server.protocols.responses.store import ResponseStore, Stored, item_id, new_response_id
from core.server.protocols.responses.tools import custom_input, declared_tools
from core.server.protocols.translation import Json, pack_reasoning
from core.text.chat_reply import ChatReply
from core.text.generation import Output

_ECHOED = (
    *("instructions", "previous_response_id", "store", "tools", "tool_choice", "parallel_tool_calls"),
    *("text", "reasoning", "max_output_tokens", "metadata"),
)
_ITEM_TYPES = {
    "message": ("msg", "response.output_text", "text"),
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}
"""For each type of output item: the prefix of its id, the stem of its events, and the field that has its whole text."""

_encode = msgspec.json.Encoder().encode


class ResponseReply(TypedFraming):
    """The reply to one Responses request."""

    def __init__(self, request: Translated, chat: ChatRequest, reply: ChatReply, store: ResponseStore) -> None:
        self.id = new_response_id()
        self._body = body = request.body
        self._input = request.input
        self._reply = reply
        self._store = store
        self._tools = {each.function_name: each for each in declared_tools(body)}
        # A custom tool's input is known only once the JSON around it has been decoded.
        self._blocks = Blocks(streams_call=lambda name: body.stream and not self._tools[name].is_custom)
        self._output: list[Json] = []
        self._numbers = itertools.count()
        self._has_begun = False
        self._fixed = {name: getattr(body, name) for name in _ECHOED} | {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": chat.body.model or chat.service.model_name,
            "temperature": chat.body.temperature,
            "top_p": chat.body.top_p,
            "truncation": "disabled",
        }

    def whole(self, outputs: list[Output]) -> Json:
        (output,) = outputs
        self._output = [self._item(each.block, done=True) for each in self._changes(output) if each.step == "close"]
        return self._finish(output)

    async def events(self, job: Job) -> AsyncIterator[list[Any]]:
        async for ((_, output),) in job.updates():
            events = self._opening() + [event for change in self._changes(output) for event in self._events(change)]
            if output.finish_reason:
                response = self._finish(output)
                events.append(self._event(f"response.{response['status']}", response=response))
            if events:
                yield events

    def failure(self, error: RequestError) -> list[Any]:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        # Some clients act only on the one event, and some only on the other.
        return [
            *self._opening(),
            self._event("error", **cause, param=error.param),
            self._event("response.failed", response=self._response("failed") | {"error": cause}),
        ]

    def _changes(self, output: Output) -> Iterator[Change]:
        return self._blocks.feed(self._reply.feed(output), output.finish_reason)

    def _opening(self) -> list[Json]:
        """Return the stream's first events, once. They wait for the first token, which clients time by them."""
        kinds, self._has_begun = () if self._has_begun else ("response.created", "response.in_progress"), True
        return [self._event(kind, response=self._response("in_progress")) for kind in kinds]

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _events(self, change: Change) -> Iterator[Json]:
        block, kind = change.block, self._item_type(change.block)
        prefix, stem, text_field = _ITEM_TYPES[kind]
        has_part = block.kind != "call"
        place: Json = {"item_id": item_id(prefix, self.id, block.index), "output_index": block.index}
        place |= {"content_index": 0} if has_part else {}
        in_text = place | {"logprobs": []} if kind == "message" else place
        if change.step == "open":
            yield self._event(
                "response.output_item.added", output_index=block.index, item=self._item(block, done=False)
            )
            if has_part:
                yield self._event("response.content_part.added", **place, part=_part(block, ""))
        elif change.step == "grow":
            piece = custom_input(change.piece) if kind == "custom_tool_call" else change.piece
            yield self._event(f"{stem}.delta", **in_text, delta=piece)
        else:
            self._output.append(item := self._item(block, done=True))
            whole = {text_field: block.text} if has_part else {text_field: item[text_field], "name": item["name"]}
            yield self._event(f"{stem}.done", **in_text, **whole)
            if has_part:
                yield self._event("response.content_part.done", **place, part=item["content"][0])
            yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _item_type(self, block: Block) -> str:
        if block.kind == "call":
            return "custom_tool_call" if self._tools[block.name].is_custom else "function_call"
        return "message" if block.kind == "text" else "reasoning"

    def _item(self, block: Block, done: bool) -> Json:
        """Return a block's output item: empty, as it opens, or with all its content once it is `done`."""
        kind, text = self._item_type(block), block.text if done else ""
        prefix, _, text_field = _ITEM_TYPES[kind]
        status = "in_progress" if not done else "completed" if block.is_complete else "incomplete"
        item: Json = {"type": kind, "id": item_id(prefix, self.id, block.index), "status": status}
        if block.kind == "call":
            tool, namespace = declared = self._tools[block.name]
            item |= {"call_id": item_id("call", self.id[-16:], block.index), "name": tool.name}
            item[text_field] = custom_input(text) if done and declared.is_custom else text
            return item | ({"namespace": namespace.name} if namespace else {})
        item["content"] = [_part(block, text)] if done else []
        if block.kind == "text":
            return item | {"role": "assistant"}
        if done and "reasoning.encrypted_content" in self._body.include:
            item["encrypted_content"] = pack_reasoning(text)
        return item | {"summary": []}

    def _response(self, status: str) -> Json:
        unknown = dict.fromkeys(["error", "incomplete_details", "usage", "completed_at"])
        return self._fixed | unknown | {"status": status, "output": list(self._output)}

    def _finish(self, output: Output) -> Json:
        """Return the finished response. It is stored first, because a client may continue it at once."""
        response = self._response("completed" if output.finish_reason == "stop" else "incomplete")
        if output.finish_reason == "stop":
            response["completed_at"] = int(time.time())
        elif output.finish_reason == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response["usage"] = {
            "input_tokens": output.prompt_tokens,
            "input_tokens_details": {"cached_tokens": output.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": output.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reply.reasoning_tokens},
            "total_tokens": output.prompt_tokens + output.completion_tokens,
        }
        if self._body.store:
            stored = Stored(_encode(response), self._input, tuple(map(_encode, self._output)))
            response["store"] = self._store.add(self.id, stored)
        return response


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
