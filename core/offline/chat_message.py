"""Parses a chat's reply into the assistant's message, for `Output.message`."""

import secrets
from typing import Any

from core.api.chat import CallDelta, CallStart, Reasoning, Text
from core.chat.turn import Turn
from core.text.generation import Output


class MessageWriter:
    """Reads each `Output` of one reply in turn, and gives the last one the whole message, in OpenAI's format."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._pieces: list[str] = []

    def __call__(self, output: Output) -> None:
        self._pieces.append(output.text)
        if output.finish_reason:
            output.message = self._message()

    def _message(self) -> dict[str, Any]:
        content, reasoning, calls = "", "", list[dict[str, Any]]()
        for event in self._turn.parser().feed("".join(self._pieces), final=True):
            match event:
                case Text():
                    content += event.text
                case Reasoning():
                    reasoning += event.text
                case CallStart():
                    function = {"name": event.name, "arguments": ""}
                    calls.append({"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function})
                case CallDelta():
                    calls[-1]["function"]["arguments"] += event.arguments
                case _ if not event.complete:
                    calls.pop()  # Its text follows as content.
        optional = {"reasoning_content": reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": content} | {name: each for name, each in optional.items() if each}
