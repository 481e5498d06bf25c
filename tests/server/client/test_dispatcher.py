"""Dispatcher states that are too brief to catch in a real server, tested with a fake engine."""

import asyncio
import logging
import time
from types import SimpleNamespace

import pytest

from core.errors import RequestError
from core.messages import Request
from core.messages.sampling_params import SamplingParams
from core.server.client.dispatcher import Dispatcher
from core.server.client.job import Job
from core.server.protocols.disconnects import CancelOnDisconnect
from core.server.protocols.http import JobResponse
from core.text.generation import Generation
from tests.server.client.test_metrics import status


def dispatcher_with(max_running, max_queued, replicas=1):
    engine = SimpleNamespace(send=lambda *_: None)
    return Dispatcher(engine, SimpleNamespace(replicas=replicas, attention_dp=1), max_running, max_queued)


def job_of(ids, streaming=False):
    requests = [Request(id=each, prompt=[1], params=SamplingParams(), max_tokens=1, stop_tokens=[]) for each in ids]
    return Job([Generation(each, None) for each in requests], ["name"] * len(ids), streaming, time.monotonic())


def report(dispatcher, **counts):
    dispatcher.metrics.statuses[0] = status(0, **counts)


def test_requests_that_wait_for_kv_fill_the_queue_even_below_max_running_requests():
    dispatcher = dispatcher_with(max_running=100, max_queued=2)
    with dispatcher.running(job_of(range(5))):
        report(dispatcher, running=4, queued=1)
        dispatcher.check_capacity(1)
        report(dispatcher, running=3, queued=2)
        with pytest.raises(RequestError, match="queue is full"):
            dispatcher.check_capacity(1)
    dispatcher.check_capacity(102)  # The engine is idle, though it has not reported that yet.


def test_a_batch_is_refused_whole_if_others_filled_the_queue_while_it_was_tokenized():
    dispatcher = dispatcher_with(max_running=2, max_queued=1, replicas=2)
    dispatcher.check_capacity(5)
    with dispatcher.running(job_of([0])):
        with pytest.raises(RequestError, match="queue is full"), dispatcher.running(job_of(range(1, 6))):
            pass
        dispatcher.check_capacity(4)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_request_is_no_longer_open_once_its_last_byte_is_written(caplog, streaming):
    caplog.set_level(logging.INFO, "core.server.client.dispatcher")
    dispatcher, job, drains = dispatcher_with(1, None), job_of([0], streaming), []

    async def events(job):
        async for _ in job.updates():
            yield [{}]

    async def send(message):
        if message["type"] == "http.response.body" and not message.get("more_body"):
            drains.append(asyncio.create_task(dispatcher.drain(1000)))

    async def answer_and_stop():
        asyncio.get_running_loop().call_soon(dispatcher.abort, None)
        await JobResponse(dispatcher, job, lambda _: {}, events)({"type": "http"}, None, send)
        await drains[0]

    asyncio.run(answer_and_stop())
    assert "open requests" not in caplog.text


@pytest.mark.parametrize("streaming", [False, True])
def test_each_request_of_a_burst_reaches_the_engine_before_the_next_is_parsed_or_any_is_answered(streaming):
    order = []
    engine = SimpleNamespace(send=lambda _, commands: order.append(f"{type(commands[0]).__name__} {commands[0].id}"))
    dispatcher = Dispatcher(engine, SimpleNamespace(replicas=1, attention_dp=1), 2, None)

    async def send(message):
        order.append(message["type"])

    async def handle(number):
        messages = [{"type": "http.request"}, {"type": "http.disconnect"}]

        async def receive():
            if len(messages) == 1:
                await asyncio.sleep(0)
            return messages.pop(0)

        async def route(scope, receive, send):
            await receive()
            order.append(f"parsed {number}")
            await JobResponse(dispatcher, job_of([number], streaming), None, Job.updates)(scope, receive, send)

        await CancelOnDisconnect(route)({"type": "http"}, receive, send)

    async def burst():
        await asyncio.gather(handle(0), handle(1))

    asyncio.run(burst())
    headers = ["http.response.start"] * 2 * streaming
    assert order == ["parsed 0", "Request 0", "parsed 1", "Request 1", *headers, "Abort 0", "Abort 1"]
