from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct, field

from core.errors import RequestError
from core.messages import Logprob
from core.sampling import MAX_TOP_LOGPROBS
from core.server.openai.common import UNIMPLEMENTED, Body, respond
from core.server.parsing import known_as, parse, read_object
from core.server.service import off_loop, service_of
from core.text.generation import Output
from core.text.tokenizer import Tokenizer

router = APIRouter()

_UNIMPLEMENTED = {
    **UNIMPLEMENTED,
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "echo": (False,),
    "best_of": (1,),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "add_special_tokens": (False,),
    "documents": ([],),
    **dict.fromkeys(["audio", "prediction", "reasoning_effort", "verbosity", "web_search_options"], ()),
    "chat_template": (),
}


class ContentPart(Struct):
    type: str
    text: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None
    function_call: Any = None

    def for_template(self) -> dict[str, str]:
        if self.tool_calls or self.function_call or self.role == "tool":
            raise RequestError("tool calls and their results are not supported", "messages")
        if self.content is None and self.role != "assistant":
            raise RequestError(f"a {self.role} message needs content", "messages")
        content = "\n".join(map(_text, self.content)) if isinstance(self.content, list) else self.content or ""
        # Templates know OpenAI's developer role by its older name.
        message = {"role": "system" if self.role == "developer" else self.role, "content": content}
        return message | {"name": self.name} if self.name else message


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


@router.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    service = service_of(request)
    body = parse(await read_object(request), ChatBody, _UNIMPLEMENTED)
    service.check_model(body.model)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    tokenizer, messages = service.frontend.tokenizer, [message.for_template() for message in body.messages]
    characters = sum(len(message["content"]) for message in messages)
    prompt = await off_loop(characters, lambda: tokenizer.encode_chat(messages, body.chat_template_kwargs))
    with known_as(prompt="messages", max_tokens=limit):
        params = body.sampling(max_tokens=getattr(body, limit), logprobs=body.top_logprobs if body.logprobs else None)
        generations = service.choices(prompt, params, body.n)
    begun: set[int] = set()

    def choice(index: int, output: Output) -> dict[str, Any]:
        message = {"content": output.text} if index in begun else {"role": "assistant", "content": output.text}
        begun.add(index)
        logprobs = {"content": [_entry(each, tokenizer) for each in output.logprobs]} if body.logprobs else None
        return {"delta" if body.stream else "message": message, "logprobs": logprobs}

    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return respond(service, body, generations, choice, prefix="chatcmpl", kind=kind)


def _text(part: ContentPart) -> str:
    if part.type != "text":
        raise RequestError(f"content of type {part.type!r} is not supported; this model takes text", "messages")
    if part.text is None:
        raise RequestError("a text part needs its text", "messages")
    return part.text


def _entry(entry: Logprob, tokenizer: Tokenizer) -> dict[str, Any]:
    def described(token: int, value: float | None) -> dict[str, Any]:
        return {"token": tokenizer.token_text(token), "logprob": value, "bytes": list(tokenizer.token_bytes(token))}

    return described(entry.token, entry.value) | {"top_logprobs": [described(*each) for each in entry.top]}
