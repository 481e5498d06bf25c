"""Prefill and decode workers within the test's process. All is real but the processes, which are threads here."""

import asyncio
import itertools
import queue
import threading
from contextlib import suppress

import httpx
import msgspec

from core.engine.worker.lockstep import SharedChannel
from core.engine.worker.process import serve
from core.messages import Alive, Event, Ready
from core.messages.wire import decode_commands, encode_commands
from core.planning.explain.planner import run_planner
from core.planning.explain.report import to_text
from core.planning.inputs.plugins.registry import discover
from core.planning.settings import make_settings
from core.planning.solve.features.pairing import profile_of
from core.server.client.dispatcher import Dispatcher
from core.server.client.service import Service
from core.server.launch.answering import make_handoffs
from core.server.protocols.app import make_app
from core.testing.models.ranks import on_every_rank
from core.text.frontend import Frontend, TextSettings
from tests.support.server import PATIENCE_S

FLAGS = {
    "device": "cpu",
    "max_total_tokens": 512,
    "max_running_requests": 4,
    "skip_tokenizer_init": True,
    "disaggregation_transfer_backend": "tcp",
    "disaggregation_bootstrap_port": 0,
    "disaggregation_timeout": PATIENCE_S,
}
ROOMS = itertools.count(2**62)


class Stopped(Exception):
    pass


class Ranks:
    """Stands for `EngineProcesses` on the frontend's side, and for the `Channel` of rank 0 on the other."""

    def __init__(self, plan):
        self.loops, self.commands, self.events = [], queue.SimpleQueue(), asyncio.Queue()
        self._asyncio, self._is_stopping = asyncio.get_running_loop(), False
        self.thread = threading.Thread(target=self._run, args=[plan], daemon=True)
        self.thread.start()

    def send(self, replica, commands):
        self.commands.put(encode_commands(commands))

    async def receive(self):
        if isinstance(event := await self.events.get(), BaseException):
            raise event
        return [event]

    def stop(self):
        self._is_stopping = True
        self.send(0, [])

    def _run(self, plan):
        try:
            on_every_rank(plan, lambda loop, ranks: self._serve(plan, loop, ranks))
        except Stopped:
            for loop in self.loops:
                loop.transfers.stop()
        except Exception as error:
            self._asyncio.call_soon_threadsafe(self.events.put_nowait, error)

    def _serve(self, plan, loop, ranks):
        self.loops.append(loop)
        channel = RankChannel(self)
        if ranks.cpu_group.rank == 0:
            channel.send(Ready(loop.kv_tokens))
        serve(loop, SharedChannel(channel, ranks) if plan.layout.tp > 1 else channel, ranks.dp_group.rank, lambda: None)


class RankChannel:
    def __init__(self, ranks):
        self._ranks = ranks

    def receive(self, idle):
        commands = []
        with suppress(queue.Empty):
            while not self._ranks._is_stopping:
                commands += decode_commands(self._ranks.commands.get(idle and not commands, 1))
            raise Stopped
        return commands

    def send(self, event):
        event = msgspec.msgpack.decode(msgspec.msgpack.encode(event), type=Event)
        if not isinstance(event, Alive):
            self._ranks._asyncio.call_soon_threadsafe(self._ranks.events.put_nowait, event)


class Worker:
    """One worker, as an async context manager. On a clean exit it checks that every page and slot has come back."""

    def __init__(self, folder, mode, change=lambda plan: plan, **flags):
        settings = make_settings({"model_path": str(folder), "disaggregation_mode": mode} | FLAGS | flags, {})
        self._registry = discover()
        self._planning = run_planner(settings, self._registry, to_serve=True)
        assert self._planning.plan, to_text(self._planning)
        self.plan = change(self._planning.plan)

    async def __aenter__(self):
        plan, self.ranks = self.plan, Ranks(self.plan)
        self.dispatcher = Dispatcher(self.ranks, plan.layout, plan.max_sequences, None)
        self.handoffs = self.dispatcher.in_flight.handoffs = await make_handoffs(plan.disaggregation, self.dispatcher)
        (ready,) = await self.ranks.receive()
        self.handoffs.profile, self.kv_tokens = profile_of(plan), ready.kv_tokens
        frontend = Frontend(plan, TextSettings.from_settings(self._planning.settings), self._registry.chat_formats)
        service = asyncio.get_running_loop().create_future()
        service.set_result(Service(self._planning, plan, frontend, self.dispatcher, ready.kv_tokens, 0))
        self._dispatching = asyncio.create_task(self.dispatcher.run())
        self.http = httpx.AsyncClient(
            transport=httpx.ASGITransport(make_app(service, None, 0)), base_url="http://worker"
        )
        return self

    async def __aexit__(self, failure, *_):
        try:
            if not failure:
                await self.assert_nothing_is_held()
        finally:
            self.handoffs.stop()
            self.dispatcher.fail("the test is over")
            self.ranks.stop()
            await asyncio.to_thread(self.ranks.thread.join, PATIENCE_S)
            self._dispatching.cancel()

    async def post(self, route, body):
        """Send a request. If the engine fails meanwhile, raise its error."""
        reply = asyncio.ensure_future(self.http.post(route, json=body))
        try:
            await asyncio.wait([reply, self._dispatching], timeout=PATIENCE_S, return_when=asyncio.FIRST_COMPLETED)
            return self._dispatching.result() if self._dispatching.done() else reply.result()
        finally:
            reply.cancel()

    async def assert_nothing_is_held(self):
        flushed = await asyncio.wait_for(self.dispatcher.flush_cache(), PATIENCE_S)
        assert flushed.free_tokens == self.kv_tokens
        assert flushed.free_state_slots == (self.plan.kv.state and self.plan.kv.state.slots)
        for loop in self.ranks.loops:
            for manager in loop.scheduler.groups.managers[1 : self.plan.kv.groups]:
                assert manager.pool.free.count * self.plan.kv.page_size == self.plan.kv.sliding_tokens(self.kv_tokens)

    def total(self, name):
        """Sum a field of `Status` over the DP-attention groups."""
        return sum(getattr(loop.status(0), name) for loop in self.ranks.loops if loop.ranks.attention.rank == 0)


def routed(body, port):
    """Add the fields that a router does."""
    return body | {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": next(ROOMS)}


async def through(prefill, decode, body, route="/generate"):
    """Send a request to both workers, as a router does, and return their responses."""
    body = routed(body, prefill.handoffs.port) | body
    return await asyncio.gather(prefill.post(route, body), decode.post(route, body))


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not condition():
            await asyncio.sleep(0.005)
