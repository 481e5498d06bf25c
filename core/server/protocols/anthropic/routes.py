"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens` routes."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import APIRouter, Request, Response

from core.errors import CONTEXT_OVERFLOW, RequestError
from core.server.client.service import Service, off_loop, service_of
from core.server.client.submission import Submission
from core.server.protocols.anthropic.body import CountTokensBody, MessagesBody
from core.server.protocols.anthropic.reply import MessageReply
from core.server.protocols.anthropic.request import Body, translate
from core.server.protocols.chat_request import ChatRequest
from core.server.protocols.http import JobResponse, json_response
from core.server.protocols.parsing import client_param_names, decode_object, read_body

router = APIRouter()


@router.post("/v1/messages")
async def messages(request: Request) -> Response:
    submission = Submission(service := service_of(request))
    with _anthropic_wording():
        body, chat = await _read(request, service, MessagesBody)
        # `max_tokens` is required, so agents send a large one, whatever room their prompt leaves.
        (parser,) = await chat.submit(submission, shrink_to_fit=True)
    reply = MessageReply(body, parser, body.model or service.model_name)
    job = submission.job([chat.body.rid or reply.id], body.stream)
    return JobResponse(service.dispatcher, job, reply.whole, reply.events, reply)


@router.post("/v1/messages/count_tokens")
async def count_tokens(request: Request) -> Response:
    with _anthropic_wording():
        _, chat = await _read(request, service_of(request), CountTokensBody)
        prompt, _ = await chat.render(whole=True)
    return json_response({"input_tokens": len(prompt.tokens)})


async def _read(request: Request, service: Service, kind: type[Body]) -> tuple[Body, ChatRequest]:
    content = await read_body(request)
    body, fields = await off_loop(len(content), lambda: translate(decode_object(content), kind))
    return body, ChatRequest.parse(service, fields, len(content))


@contextmanager
def _anthropic_wording() -> Iterator[None]:
    """Name fields in errors as Anthropic does, and start an overflow with the words that make agents compact."""
    try:
        with client_param_names(stop="stop_sequences", response_format="output_config.format"):
            yield
    except RequestError as error:
        if CONTEXT_OVERFLOW in str(error):
            raise RequestError(f"prompt is too long: {error}", error.param, error.status) from error
        raise
