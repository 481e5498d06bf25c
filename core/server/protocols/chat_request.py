"""The path from a chat request to the engine, and from its output to reply events, that all chat protocols share.

`/v1/responses` and `/v1/messages` translate their bodies to the fields of a chat completions request. So a field, a
limit or a fix that is added here, to `Conversation` or to `Submission` applies to all three.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from msgspec import Meta
from msgspec.structs import replace

from core.chat.conversation import Conversation
from core.chat.turn import Turn
from core.errors import RequestError
from core.messages import Logprob
from core.messages.sampling_params import MAX_TOP_LOGPROBS
from core.server.client.limits import check_message_count
from core.server.client.service import Service, off_loop
from core.server.client.submission import Submission
from core.server.protocols.openai.common import UNIMPLEMENTED, Body
from core.server.protocols.parsing import client_param_names, parse
from core.text.chat_reply import ChatReply
from core.text.frontend import Prompt
from core.text.tokenizer import Tokenizer

_CONSTRAINED_PER_TOKENIZED = 8
"""How many bytes of tools become a constraint in the time that it takes to tokenize one character."""
_ATTACHMENT_SIZE = 2**14
"""About how many characters can be tokenized in the time that an ordinary image or clip takes."""
_UNIMPLEMENTED = {
    **UNIMPLEMENTED,
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "echo": (False,),
    "best_of": (1,),
    "add_special_tokens": (False,),
    "documents": ([],),
    "stream_reasoning": (True,),
    "return_prompt_token_ids": (False,),
    "return_meta_info": (False,),
    **dict.fromkeys(["audio", "prediction", "web_search_options"], ()),
    **dict.fromkeys(["chat_template", "input_ids", "reasoning"], ()),
}


class ChatBody(Body, kw_only=True):
    """The generation fields of a chat request. Its messages and tools are parsed separately, as a `Conversation`."""

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0


@dataclass(frozen=True, slots=True)
class ChatRequest:
    """A parsed chat request, whichever protocol it came in."""

    service: Service
    body: ChatBody
    conversation: Conversation
    size: int
    """About how many bytes the request has as JSON. A large one is rendered off the event loop."""
    adapter: int
    """The id of the request's LoRA adapter, or 0 for the base model."""

    @classmethod
    def parse(cls, service: Service, fields: Mapping[str, Any], size: int) -> Self:
        """Parse the fields of a chat completions request, and fill in the model's sampling defaults."""
        check_message_count(fields.get("messages"), "messages")
        unset = {name: value for name, value in service.frontend.chat_defaults.items() if fields.get(name) is None}
        body, conversation = parse({**fields, **unset}, ChatBody, _UNIMPLEMENTED), parse(fields, Conversation, {})
        adapter = service.check_model(body.model, body.lora_path)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        return cls(service, body, conversation, size, adapter)

    async def render(self, *, whole: bool = False) -> tuple[Prompt, Turn]:
        """Apply the chat template, read the attachments and tokenize. With `whole`, the prompt is never truncated."""
        # An attachment counts the same whatever its length, since even a tiny file can be slow to decode.
        sources = [source for each in self.conversation.messages for _, source in each.attachments]
        size = max(self.size - sum(map(len, sources)), 0) + _ATTACHMENT_SIZE * len(sources)
        with client_param_names(prompt="messages"):
            return await off_loop(size, lambda: self.service.frontend.chat(self.conversation, whole=whole))

    async def submit(self, submission: Submission, shrink_to_fit: bool = False) -> list[ChatReply]:
        """Add the request's `n` sequences to `submission`, and return the parser of each one's reply.

        With `shrink_to_fit`, a `max_tokens` that the context has no room for is reduced instead of refused.
        """
        body, service = self.body, self.service
        submission.check_capacity(body.n)
        prompt, turn = await self.render()
        limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        with client_param_names(prompt="messages", max_tokens=limit, **body.grammar_names):
            top_logprobs = body.top_logprobs if body.logprobs else None
            params = body.sampling(max_tokens=getattr(body, limit), logprobs=top_logprobs)
            if shrink_to_fit and params.max_tokens:
                room = service.frontend.context_length - len(prompt.tokens)
                params = params.varied(max_tokens=max(1, min(params.max_tokens, room)))
            tools_size = self.size // _CONSTRAINED_PER_TOKENIZED if turn.functions else 0
            grammar = await service.compile(await off_loop(tools_size, lambda: turn.constraint(params.grammar)))
            prompt = replace(prompt, cache_salt=body.cache_salt, priority=body.priority, adapter=self.adapter)
            await submission.add(prompt, params, body.n, grammar)
        return [ChatReply(turn, service.frontend.tokenizer) for _ in range(body.n)]


def logprob_entry(entry: Logprob, tokenizer: Tokenizer) -> dict[str, Any]:
    """Format one token's logprob and top logprobs for a chat response."""

    def described(token: int, value: float | None) -> dict[str, Any]:
        return {"token": tokenizer.token_text(token), "logprob": value, "bytes": list(tokenizer.token_bytes(token))}

    return described(entry.token, entry.value) | {"top_logprobs": [described(*each) for each in entry.top]}
