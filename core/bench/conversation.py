"""A conversation with an OpenAI-compatible server, whose replies are streamed. `core chat` holds one."""

import asyncio
import json
from collections.abc import Callable, Mapping

import aiohttp

from core.bench.client import Target, cause_of, first_model, open_session, require_success
from core.bench.replies import EventReader, ReplyError
from core.errors import CoreError

Show = Callable[[str, bool], None]
"""Takes a piece of a reply, and whether it is reasoning."""


class Conversation:
    """The messages so far, and the server that continues them. Its methods raise `CoreError` if a request fails."""

    def __init__(self, target: Target, system_prompt: str | None, sampling: Mapping[str, float]) -> None:
        self._target = target
        self._url = f"{target.base}/chat/completions"
        self._sampling = sampling
        self._opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._turns: list[dict[str, str]] = []
        self.model = target.model or asyncio.run(self._first_model())

    def clear(self) -> None:
        """Forget every message but the system prompt."""
        self._turns.clear()

    def say(self, text: str, show: Show) -> str:
        """Send a message, `show` the reply piece by piece, and return its finish reason.

        Both join the conversation only if the reply is complete. An interrupt disconnects, which aborts the request.
        """
        message = {"role": "user", "content": text}
        try:
            reply, finish_reason = asyncio.run(self._reply([*self._opening, *self._turns, message], show))
        except (aiohttp.ClientError, ReplyError) as error:
            raise CoreError(f"the request to {self._url} failed: {cause_of(error)}") from None
        self._turns += [message, {"role": "assistant", "content": reply}]
        return finish_reason

    async def _first_model(self) -> str:
        async with open_session(self._target) as session:
            return await first_model(session, self._target.base)

    async def _reply(self, messages: list[dict[str, str]], show: Show) -> tuple[str, str]:
        fields = {"model": self.model, "messages": messages, "stream": True, **self._sampling}
        try:
            body = json.dumps(fields, ensure_ascii=False, allow_nan=False).encode()
        except UnicodeEncodeError:
            raise CoreError("the message has bytes that are not text; convert it to UTF-8") from None
        except ValueError:
            raise CoreError("the temperature must be a finite number") from None
        reader, pieces, finish_reason = EventReader(), [], None
        async with (
            open_session(self._target) as session,
            session.post(self._url, data=body, allow_redirects=False) as response,
        ):
            await require_success(response)
            async for content in response.content.iter_any():
                for choice in (each for event in reader.feed(content) for each in event.choices or ()):
                    delta = choice.delta or {}
                    if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
                        show(str(reasoning), True)
                    if text := delta.get("content"):
                        show(str(text), False)
                        pieces.append(str(text))
                    finish_reason = choice.finish_reason or finish_reason
        if not finish_reason:
            raise ReplyError("the stream ended without a finish_reason")
        return "".join(pieces), finish_reason
