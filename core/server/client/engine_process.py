"""Starts this node's ranks, watches them, and carries messages to and from them."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress

import msgspec
import zmq
import zmq.asyncio
from msgspec.structs import replace

from core.engine.worker.process import Assignment
from core.errors import CoreError, ProbeError
from core.messages import Alive, Command, Event, Failed, Rendezvous, addresses, probe_note
from core.plan import Plan
from core.planning.inputs.host import usable_cores
from core.server.addresses import loopback_interface

_LIVENESS_INTERVAL_S = 0.2


class EngineProcesses:
    def __init__(self, plan: Plan, log_level: str, watchdog_timeout: float) -> None:
        self._plan = plan
        self._log_level = log_level
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._folder = tempfile.mkdtemp(prefix="core-")  # Only this user can reach the sockets in it.
        self._context = zmq.Context()
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._commands = [self._context.socket(zmq.PUSH) for _ in range(plan.layout.replicas)]
        self._events = self._context.socket(zmq.PULL)
        try:
            self._events.bind(addresses(self._folder, 0)[1])
            for replica, socket in enumerate(self._commands):
                socket.bind(addresses(self._folder, replica)[0])
        except zmq.ZMQError as error:
            self.close()
            raise CoreError(f"cannot make a socket in {self._folder}; set TMPDIR to a short, local path") from error
        self._poller = zmq.asyncio.Poller()
        self._poller.register(self._events, zmq.POLLIN)
        self._decoder: msgspec.msgpack.Decoder[Event] = msgspec.msgpack.Decoder(Event)
        self._last_check = 0.0
        self._watchdog_timeout = watchdog_timeout
        self._silences: dict[int, float] = {}
        """Seconds, for each replica. Loading and compiling take as long as they take, so it is empty until then."""

    def start(self, rendezvous: Rendezvous | None) -> None:
        """Without a meeting of nodes, each replica's ranks meet in a file and talk over loopback."""
        layout, assignments = self._plan.layout, []
        first = self._plan.node.rank * layout.local_ranks
        for number in range(first, first + layout.local_ranks):
            replica, rank = divmod(number, layout.tp)
            own = rendezvous or Rendezvous(file=f"{self._folder}/store{replica}", interface=loopback_interface())
            own = replace(own, listener=None) if rank else own
            process = self._spawn(own.listener, quiet=number > first)
            self._processes["the engine process" if layout.ranks == 1 else f"rank {number}"] = process
            log_level = "warning" if number > first and self._log_level != "error" else self._log_level
            fields = {"folder": self._folder, "log_level": log_level}
            assignments.append(Assignment(plan=self._plan, replica=replica, rank=rank, rendezvous=own, **fields))
        for process, assignment in zip(self._processes.values(), assignments, strict=True):
            assert process.stdin is not None
            with suppress(BrokenPipeError):  # It has died already, which `receive` reports.
                process.stdin.write(msgspec.json.encode(assignment) + b"\n")
                process.stdin.flush()

    def start_watchdog(self) -> None:
        self._silences = dict.fromkeys(range(self._plan.layout.replicas), 0.0)

    def send(self, replica: int, commands: list[Command]) -> None:
        with suppress(zmq.Again):  # The queue has no limit, so the engine is gone; `receive` reports that.
            self._commands[replica].send(msgspec.msgpack.encode(commands), zmq.NOBLOCK)

    async def receive(self) -> list[Event]:
        """Wait for events, and return all that have arrived. Raises `CoreError` once a rank is dead or stuck."""
        await asyncio.sleep(0)
        while True:
            death = self._first_death()
            if death:
                await asyncio.sleep(_LIVENESS_INTERVAL_S)  # Its last words may be on the way.
            arrived = await self._poller.poll(0 if death else 1000 * _LIVENESS_INTERVAL_S)
            events = self._drain() if arrived else []
            if death:
                raise self._probe_crash() or CoreError(death)
            if events:
                return events

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.wait()
        self._context.destroy(linger=0)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _spawn(self, listener: int | None, quiet: bool) -> "subprocess.Popen[bytes]":
        defaults = {"TQDM_DISABLE": "1"} if quiet else {}
        if (ranks := self._plan.layout.local_ranks) > 1:
            defaults["OMP_NUM_THREADS"] = str(max(usable_cores() // ranks, 1))
        # -P keeps a file in the working directory from shadowing a library.
        command = [sys.executable, "-P", "-m", "core.engine.worker.process"]
        inherited = [] if listener is None else [listener]
        return subprocess.Popen(command, stdin=subprocess.PIPE, env=defaults | dict(os.environ), pass_fds=inherited)

    def _first_death(self) -> str | None:
        """Looked for on a timer, since one replica can keep events coming while another is dead."""
        if (elapsed := asyncio.get_running_loop().time() - self._last_check) < _LIVENESS_INTERVAL_S / 2:
            return None
        self._last_check += elapsed
        for name, process in self._processes.items():
            if (status := process.poll()) is not None:
                return f"{name} {_ending(status)}"
        for replica in self._silences:
            # Time in which this process was not listening, as after Ctrl-Z, is not held against the engine.
            self._silences[replica] += min(elapsed, 2 * _LIVENESS_INTERVAL_S)
            if self._silences[replica] > self._watchdog_timeout:
                name = f"replica {replica}" if self._plan.layout.replicas > 1 else "the engine"
                return f"{name} has been stuck for {self._watchdog_timeout:g} s (--watchdog-timeout)"
        return None

    def _probe_crash(self) -> ProbeError | None:
        """Blames the backend whose probe a rank died in. A SIGKILL comes from outside, so it blames none."""
        for process in self._processes.values():
            note = probe_note(self._folder, process.pid)
            if (status := process.returncode) not in (None, -signal.SIGKILL) and note.exists():
                failed = msgspec.json.decode(note.read_bytes(), type=Failed)
                return ProbeError(f"{failed.message}: the process {_ending(status)}", str(failed.backend))
        return None

    def _drain(self) -> list[Event]:
        events: list[Event] = []
        while self._events.poll(0):
            event = self._decoder.decode(self._events.recv())
            if isinstance(event, Failed):
                raise ProbeError(event.message, event.backend) if event.backend else CoreError(event.message)
            if not isinstance(event, Alive):
                events.append(event)
            elif self._silences:
                self._silences[event.replica] = 0
        return events


def _ending(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
