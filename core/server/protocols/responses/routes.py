"""OpenAI's `/v1/responses` routes."""

from fastapi import APIRouter, Request, Response

from core.errors import RequestError
from core.server.client.service import service_of
from core.server.client.submission import Submission
from core.server.protocols.chat_request import ChatRequest
from core.server.protocols.http import JobResponse, json_response
from core.server.protocols.parsing import client_param_names, read_body
from core.server.protocols.responses.reply import ResponseReply
from core.server.protocols.responses.request import translate
from core.server.protocols.responses.store import ResponseStore

router = APIRouter()


@router.post("/v1/responses")
async def create_response(request: Request) -> Response:
    submission, store = Submission(service := service_of(request)), _store_of(request)
    content = await read_body(request)
    with client_param_names(messages="input", max_tokens="max_output_tokens", response_format="text.format"):
        translated = await translate(content, store)
        chat = ChatRequest.parse(service, translated.chat, max(len(content), len(translated.input)))
        (parser,) = await chat.submit(submission)
    reply = ResponseReply(translated, chat, parser, store)
    job = submission.job([chat.body.rid or reply.id], chat.body.stream)
    return JobResponse(service.dispatcher, job, reply.whole, reply.events, reply)


@router.get("/v1/responses/{response_id}")
async def retrieve_response(request: Request, response_id: str, stream: bool = False) -> Response:
    if stream:
        raise RequestError("stream is not supported for a stored response; leave it out", "stream")
    return Response(_store_of(request).get(response_id).response, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete_response(request: Request, response_id: str) -> Response:
    _store_of(request).delete(response_id)
    return json_response({"id": response_id, "object": "response.deleted", "deleted": True})


def _store_of(request: Request) -> ResponseStore:
    store: ResponseStore = request.app.state.responses
    return store
