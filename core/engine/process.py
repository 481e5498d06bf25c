"""The engine as a process of its own: `python -m core.engine.process FOLDER LOG_LEVEL`.

The Plan arrives as one line on standard input. That pipe then stays open, and closes when the parent is gone.
"""

import gc
import logging
import os
import shutil
import signal
import sys
import threading
from typing import TYPE_CHECKING

import msgspec
import zmq

from core.errors import CoreError, ProbeError
from core.messages import Abort, Command, Event, Failed, Flush, Flushed, Ready, Request, addresses
from core.plan import Plan

if TYPE_CHECKING:
    from core.engine.loop import EngineLoop


class Channel:
    def __init__(self, folder: str) -> None:
        self._context = zmq.Context()
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._context.setsockopt(zmq.LINGER, 5000)
        self._commands, self._events = self._context.socket(zmq.PULL), self._context.socket(zmq.PUSH)
        for socket, address in zip((self._commands, self._events), addresses(folder), strict=True):
            socket.connect(address)
        self._decoder = msgspec.msgpack.Decoder(list[Command])

    def receive(self, wait: bool) -> list[Command]:
        commands: list[Command] = self._decoder.decode(self._commands.recv()) if wait else []
        while self._commands.poll(0):
            commands += self._decoder.decode(self._commands.recv())
        return commands

    def send(self, event: Event) -> None:
        self._events.send(msgspec.msgpack.encode(event))

    def close(self) -> None:
        self._context.destroy()


def serve(engine: "EngineLoop", channel: Channel) -> None:
    while True:
        for command in channel.receive(wait=engine.scheduler.idle):
            match command:
                case Request():
                    engine.scheduler.add(command)
                case Abort():
                    engine.scheduler.abort(command.id)
                case Flush():
                    channel.send(Flushed(engine.flush_cache()))
        if output := engine.step():
            channel.send(output)


def _exit_with_parent(folder: str) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def main(folder: str, log_level: str) -> int:
    for from_terminal in (signal.SIGINT, signal.SIGHUP):
        signal.signal(from_terminal, signal.SIG_IGN)  # These reach the whole group; the parent decides.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("core").setLevel(log_level.upper())
    plan = msgspec.json.decode(sys.stdin.buffer.readline(), type=Plan)
    threading.Thread(target=_exit_with_parent, args=[folder], daemon=True).start()
    channel = Channel(folder)

    from core.engine.build import build  # torch takes seconds to import, and the parent may not last them.

    try:
        engine = build(plan)
    except CoreError as error:
        channel.send(Failed(str(error), error.backend if isinstance(error, ProbeError) else None))
        channel.close()
        return 1
    gc.freeze()  # Otherwise a full collection walks all of torch, and the GPU waits for it.
    channel.send(Ready(engine.kv_tokens))
    serve(engine, channel)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
