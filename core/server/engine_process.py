"""Starts the engine process and carries messages to and from it."""

import asyncio
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress

import msgspec
import zmq
import zmq.asyncio

from core.errors import CoreError, ProbeError
from core.messages import Command, Event, Failed, addresses
from core.plan import Plan

_LIVENESS_INTERVAL_MS = 200


class EngineProcess:
    def __init__(self, plan: Plan, log_level: str) -> None:
        self._folder = tempfile.mkdtemp(prefix="core-")  # Only this user can reach the sockets in it.
        self._context = zmq.Context()
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._commands, self._events = self._context.socket(zmq.PUSH), self._context.socket(zmq.PULL)
        try:
            for socket, address in zip((self._commands, self._events), addresses(self._folder), strict=True):
                socket.bind(address)
        except zmq.ZMQError as error:
            self._close_sockets()
            raise CoreError(f"cannot make a socket in {self._folder}; set TMPDIR to a short, local path") from error
        self._poller = zmq.asyncio.Poller()
        self._poller.register(self._events, zmq.POLLIN)
        self._decoder: msgspec.msgpack.Decoder[Event] = msgspec.msgpack.Decoder(Event)
        # -P keeps a file in the working directory from shadowing a library.
        command = [sys.executable, "-P", "-m", "core.engine.process", self._folder, log_level]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE)
        assert self._process.stdin is not None
        self._process.stdin.write(msgspec.json.encode(plan) + b"\n")
        self._process.stdin.flush()

    def send(self, commands: list[Command]) -> None:
        with suppress(zmq.Again):  # The queue has no limit, so the engine is gone; `receive` reports that.
            self._commands.send(msgspec.msgpack.encode(commands), zmq.NOBLOCK)

    async def receive(self) -> list[Event]:
        """Wait for events, and return all that have arrived. Raises `CoreError` once the engine has stopped."""
        await asyncio.sleep(0)
        exited = False
        while not await self._poller.poll(_LIVENESS_INTERVAL_MS):
            if exited:
                status = self._process.returncode
                how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                raise CoreError(f"the engine process {how}")
            exited = self._process.poll() is not None  # Poll once more: its last words may be on the way.
        events: list[Event] = []
        while self._events.poll(0):
            event = self._decoder.decode(self._events.recv())
            if isinstance(event, Failed):
                raise ProbeError(event.message, event.backend) if event.backend else CoreError(event.message)
            events.append(event)
        return events

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._close_sockets()

    def _close_sockets(self) -> None:
        self._context.destroy(linger=0)
        shutil.rmtree(self._folder, ignore_errors=True)
