"""What happens when the other worker is absent, silent, different or no worker at all. `Worker` checks for leaks."""

import asyncio
import pickle
import socket
from contextlib import asynccontextmanager, contextmanager

import pytest

from core.engine.disaggregation import wire
from core.messages import bootstrap
from core.messages.frames import HEADER, frame
from core.messages.handoff import Computed
from core.testing.drafts import prompt
from core.testing.models import assert_matches
from tests.support.server import PATIENCE_S, as_output, error_of
from tests.support.workers import Worker, routed, through, until

TEXT = prompt(100)
SAMPLING = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
BODY = {"input_ids": TEXT, "sampling_params": SAMPLING, "return_logprob": True, "top_logprobs_num": 2}
GARBAGE = [
    b"GET /route HTTP/1.1\r\n\r\n",
    HEADER.pack(b"core", 2**31),
    HEADER.pack(b"core", 3) + b"\xc1\xc1\xc1",
    HEADER.pack(b"core", len(pickled := pickle.dumps({"ticket": b""}))) + pickled,
    frame(bootstrap.Start((1, 0))),
]


@pytest.fixture(scope="module")
def started(tiny):
    with asyncio.Runner() as runner:
        folder, _ = tiny("qwen3")
        workers = Worker(folder, "prefill", chunked_prefill_size=32), Worker(folder, "decode", max_total_tokens=256)
        for each in workers:
            runner.run(each.__aenter__())
        yield runner, workers
        for each in workers:
            runner.run(each.__aexit__(None))


@pytest.fixture
def run(started, tiny):
    """Run a scenario on the shared pair. Afterwards the same prompt must be answered rightly, and nothing held."""
    runner, workers = started

    async def checked(scenario):
        await scenario(*workers)
        for each in workers:
            each.handoffs._timeout = PATIENCE_S
        _, reply = await through(*workers, BODY)
        assert_matches(tiny("qwen3")[1], TEXT, as_output(reply.json()))
        for each in workers:
            await each.assert_nothing_is_held()

    return lambda scenario: runner.run(checked(scenario))


def unavailable(response):
    return error_of(response, 503)["message"]


@asynccontextmanager
async def impostor(reply):
    """Listen on a port of our own, and answer every connection with `reply` and then silence."""
    writers = []

    def answer(_, writer):
        writers.append(writer)
        writer.write(reply)

    server = await asyncio.start_server(answer, "127.0.0.1", 0)
    yield server.sockets[0].getsockname()[1]
    for each in (server, *writers):
        each.close()


@asynccontextmanager
async def halfway(prefill, decode, body=BODY):
    """Yield both workers' pending responses and the `Source`, with the prefill worker held after its first chunk."""
    (loop,), sources, observe = prefill.ranks.loops, [], prefill.handoffs.observe
    step, body = loop.step, routed(body, prefill.handoffs.port)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "step", lambda: None if loop.status(0).running else step())
        patch.setattr(
            prefill.handoffs,
            "observe",
            lambda it: (isinstance(it, Computed) and sources.append(it.source), observe(it)),
        )
        replies = [asyncio.ensure_future(each.post("/generate", body)) for each in (prefill, decode)]
        await until(lambda: sources)
        yield replies, sources[0]


@contextmanager
def connected(port):
    with socket.create_connection(("127.0.0.1", port), PATIENCE_S) as connection:
        yield connection


def wait_to_be_hung_up_on(port, data):
    with connected(port) as connection:
        connection.sendall(data)
        try:
            while connection.recv(4096):
                pass
        except ConnectionResetError:
            pass


def test_a_request_that_did_not_come_through_a_router_is_refused(run):
    async def scenario(*workers):
        for each in workers:
            assert "through the router" in error_of(await each.post("/generate", BODY))["message"]
            for field, value in [("room", -1), ("room", [1, 2]), ("host", "a b"), ("port", 70000), ("room", [])]:
                body = routed(BODY, workers[0].handoffs.port) | {f"bootstrap_{field}": value}
                assert error_of(await each.post("/generate", body))["param"] == f"bootstrap_{field}"

    run(scenario)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prefill_worker_that_is_down_costs_a_503_even_for_a_stream(stream, run):
    async def scenario(_, decode):
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            reply = await decode.post("/generate", routed(BODY | {"stream": stream}, unused.getsockname()[1]))
        assert "the connection was refused" in unavailable(reply)

    run(scenario)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [(b"", "did not answer in time"), (b"HTTP/1.1 400 secret\r\n", "does not speak"), (GARBAGE[3], "invalid message")],
)
def test_a_port_that_is_silent_or_is_no_prefill_worker_costs_a_503(reply, cause, run):
    async def scenario(_, decode):
        decode.handoffs._timeout = PATIENCE_S if reply else 0.1
        async with impostor(reply) as port:
            message = unavailable(await decode.post("/generate", routed(BODY, port)))
        assert cause in message and "secret" not in message

    run(scenario)


def test_a_request_that_reaches_only_one_worker_expires(run):
    async def scenario(prefill, decode):
        await through(prefill, decode, BODY | {"input_ids": [1, 2]})  # The link opens with the long timeout.
        prefill.handoffs._timeout = 0.1
        for worker, cause in (prefill, "no decode worker asked"), (decode, "got no request"):
            assert cause in unavailable(await worker.post("/generate", routed(BODY, prefill.handoffs.port)))

    run(scenario)


def test_workers_that_make_different_prompts_of_a_request_both_refuse_it(run):
    async def scenario(prefill, decode):
        body = routed(BODY, prefill.handoffs.port)
        other = body | {"input_ids": [7, *TEXT[1:]]}
        for reply in await asyncio.gather(prefill.post("/generate", other), decode.post("/generate", body)):
            assert "different prompts" in unavailable(reply)

    run(scenario)


def test_each_workers_metrics_name_its_role(run):
    async def scenario(prefill, decode):
        for worker, role in (prefill, "prefill"), (decode, "decode"):
            assert f'sglang:num_requests_total{{engine_type="{role}"' in (await worker.http.get("/metrics")).text

    run(scenario)


def test_workers_with_different_weight_versions_refuse_a_request_unless_a_trainer_is_at_work(run):
    async def scenario(prefill, decode):
        prefill.dispatcher.weights.version = "newer"
        for reply in await through(prefill, decode, BODY):
            assert "different versions" in unavailable(reply)
        decode.dispatcher.weights.holds_arrivals = True
        assert [each.status_code for each in await through(prefill, decode, BODY)] == [200, 200]
        decode.dispatcher.weights.holds_arrivals, decode.dispatcher.weights.version = False, "newer"

    run(scenario)


@pytest.mark.parametrize("lost", ["link", "prefill request", "decode request", "transfer port"])
def test_a_transfer_that_breaks_halfway_fails_on_both_sides_and_caches_nothing_unfinished(lost, run, monkeypatch):
    async def scenario(prefill, decode):
        with monkeypatch.context() as patch:
            async with halfway(prefill, decode) as (replies, _):
                if lost == "link":
                    decode.handoffs._peers["127.0.0.1", prefill.handoffs.port].link.close()
                elif lost == "transfer port":
                    patch.setattr(prefill.ranks.loops[0].transfers, "_send", lambda *_: None)
                else:
                    replies.pop(lost == "decode request").cancel()
                if lost != "transfer port":
                    await asyncio.wait(replies)
            for reply in await asyncio.gather(*replies):
                assert ("aborted" if "request" in lost else "the connection was closed") in unavailable(reply)

    run(scenario)


def test_a_request_that_is_preempted_while_it_awaits_its_kv_is_computed_by_the_decode_worker(run, tiny):
    async def scenario(prefill, decode):
        (loop,), long = decode.ranks.loops, BODY | {"input_ids": prompt(120)}
        long["sampling_params"] = SAMPLING | {"max_new_tokens": 60}
        with pytest.MonkeyPatch.context() as patch:
            rows, go = loop.scheduler._table.decodable_rows, []
            patch.setattr(loop.scheduler._table, "decodable_rows", lambda: rows()[: len(go)])
            first = asyncio.ensure_future(through(prefill, decode, long))
            await until(lambda: len(rows()) and not prefill.total("running"))
            async with halfway(prefill, decode) as (replies, _):
                go += [True] * 4
                released, reply = await asyncio.gather(*replies)
        assert (released.status_code, (await first)[1].status_code) == (200, 200)
        assert reply.json()["meta_info"]["num_retractions"]
        assert_matches(tiny("qwen3")[1], TEXT, as_output(reply.json()))

    run(scenario)


def test_the_ports_hang_up_on_garbage_and_serve_only_a_requests_own_rows(run):
    def refusal(source, ticket=None, count=1, **changes):
        own = {"region": "target model.layers.0.self_attn keys", "first_row": 0, "rows": 1, "first_head": 0}
        part = wire.Part(**own | {"all_heads": 2, "heads": 2, "head_bytes": 32 * 4 * page_size} | changes)
        with connected(source.ranks[0][1]) as connection:
            connection.sendall(frame(wire.Read(ticket or source.ticket, source.length, [part] * count)))
            return wire.receive(connection, wire.ANSWER).refusal

    async def scenario(prefill, decode):
        nonlocal page_size
        page_size = prefill.plan.kv.page_size
        async with halfway(prefill, decode) as (replies, source):
            for port in prefill.handoffs.port, source.ranks[0][1]:
                for data in GARBAGE:
                    await asyncio.to_thread(wait_to_be_hung_up_on, port, data)
            assert refusal(source) is None
            assert "no longer has" in refusal(source, b"a guess")
            assert "no rows" in refusal(source, first_row=source.length // page_size)
            assert "does not hold" in refusal(source, first_head=1)
            assert "no cache" in refusal(source, region="target weights")
            assert "no cache" in refusal(source, head_bytes=1)
            assert "larger than" in refusal(source, rows=2**20)
        assert [each.status_code for each in await asyncio.gather(*replies)] == [200, 200]
        await prefill.assert_nothing_is_held()
        assert "no longer has" in refusal(source)

    page_size = 0
    run(scenario)


def test_workers_that_differ_refuse_each_other_by_name(run, tiny):
    async def scenario(prefill, _):
        async with Worker(tiny("qwen3")[0], "decode", page_size=2, kv_cache_dtype="bfloat16") as decode:
            for _ in range(2):  # When they meet, and afterwards.
                for reply in await through(prefill, decode, BODY):
                    message = unavailable(reply)
                    assert "the KV cache dtype is float32 on the prefill worker and bfloat16 on the decode" in message
                    assert f"the page size is {prefill.plan.kv.page_size} on the prefill worker and 2 on" in message

    run(scenario)
