"""Starts this node's engine processes, one for each rank, monitors them, and exchanges messages with them."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import msgspec
import zmq
import zmq.asyncio
from msgspec.structs import replace

from core.engine.worker.process import Assignment
from core.errors import CoreError, ProbeError
from core.messages import Alive, Command, Event, Failed, Rendezvous, addresses, probe_note
from core.messages.wire import encode_commands
from core.plan import Plan
from core.planning.inputs.machine.host import usable_cores
from core.server.addresses import loopback_interface
from core.utils.disk import full_disk_message, reporting_full_disk

_LIVENESS_INTERVAL_S = 0.2


class EngineProcesses:
    """This node's engine processes, and the ZeroMQ sockets that carry commands to them and events back."""

    def __init__(self, plan: Plan, log_level: str, watchdog_timeout: float, log_format: str = "text") -> None:
        self._plan = plan
        self._log_level = log_level
        self._log_format = log_format
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        with reporting_full_disk():
            self._folder = tempfile.mkdtemp(prefix="core-")  # Only this user can access the sockets in it.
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
            message = f"cannot make a socket in {self._folder}; set TMPDIR to a short, local path"
            raise CoreError(full_disk_message(error, self._folder) or message) from error
        self._poller = zmq.asyncio.Poller()
        self._poller.register(self._events, zmq.POLLIN)
        self._decoder: msgspec.msgpack.Decoder[Event] = msgspec.msgpack.Decoder(Event)
        self._last_check = 0.0
        self._watchdog_timeout = watchdog_timeout
        self._since_heartbeat: dict[int, float] = {}
        """Seconds since each replica's last heartbeat.

        Empty until the watchdog starts, because loading and compiling have no time limit.
        """

    def start(self, rendezvous: Rendezvous | None) -> None:
        """Spawn this node's ranks, and send each its assignment.

        On a single node `rendezvous` is None: each replica's ranks then use a file store and the loopback interface.
        """
        layout, assignments = self._plan.layout, []
        first = self._plan.node.rank * layout.local_ranks
        for number in range(first, first + layout.local_ranks):
            replica, rank = divmod(number, layout.replica_ranks)
            own = rendezvous or Rendezvous(file=f"{self._folder}/store{replica}", interface=loopback_interface())
            own = replace(own, listener=None) if rank else own
            process = self._spawn(own.listener, quiet=number > first)
            self._processes["the engine process" if layout.ranks == 1 else f"rank {number}"] = process
            log_level = "warning" if number > first and self._log_level != "error" else self._log_level
            fields = {"folder": self._folder, "log_level": log_level, "log_format": self._log_format}
            assignments.append(Assignment(plan=self._plan, replica=replica, rank=rank, rendezvous=own, **fields))
        for process, assignment in zip(self._processes.values(), assignments, strict=True):
            assert process.stdin is not None
            with suppress(BrokenPipeError):  # The process has already died; `receive` reports that.
                process.stdin.write(msgspec.json.encode(assignment) + b"\n")
                process.stdin.flush()

    def start_watchdog(self) -> None:
        """Make `receive` raise from now on if a replica sends no heartbeat within `--watchdog-timeout`."""
        self._since_heartbeat = dict.fromkeys(range(self._plan.layout.replicas), 0.0)

    def send(self, replica: int, commands: list[Command]) -> None:
        # The send queue is unbounded, so this means that the engine is gone; `receive` reports that.
        with suppress(zmq.Again):
            self._commands[replica].send(encode_commands(commands), zmq.NOBLOCK)

    async def receive(self) -> list[Event]:
        """Wait for events, and return all that have arrived. Raises `CoreError` once a rank is dead or stuck."""
        await asyncio.sleep(0)
        while True:
            death = self._first_death()
            if death:
                await asyncio.sleep(_LIVENESS_INTERVAL_S)  # Its error message may still be in transit.
            arrived = await self._poller.poll(0 if death else 1000 * _LIVENESS_INTERVAL_S)
            events = self._drain() if arrived else []
            if death:
                raise self._probe_crash() or CoreError(death)
            if events:
                return events

    def wait(self) -> list[Event]:
        """Like `receive`, for a caller without an event loop."""
        while True:
            death = self._first_death()
            if death:
                time.sleep(_LIVENESS_INTERVAL_S)
            events = self._drain() if self._events.poll(0 if death else int(1000 * _LIVENESS_INTERVAL_S)) else []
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
        """Describe the first rank that has died or replica that is stuck, or return None.

        This check runs on a timer, not only when idle, because one replica can keep sending events while another is
        dead.
        """
        if (elapsed := time.monotonic() - self._last_check) < _LIVENESS_INTERVAL_S / 2:
            return None
        self._last_check += elapsed
        for name, process in self._processes.items():
            if (status := process.poll()) is not None:
                return f"{name} {_ending(status)}"
        for replica in self._since_heartbeat:
            # Do not count time in which this process was not listening, as after Ctrl-Z, against the engine.
            self._since_heartbeat[replica] += min(elapsed, 2 * _LIVENESS_INTERVAL_S)
            if self._since_heartbeat[replica] > self._watchdog_timeout:
                name = f"replica {replica}" if self._plan.layout.replicas > 1 else "the engine"
                return f"{name} has been stuck for {self._watchdog_timeout:g} s (--watchdog-timeout)"
        return None

    def _probe_crash(self) -> ProbeError | None:
        """If a rank died during a probe, return an error that names the backend being probed.

        A SIGKILL comes from outside the process, so no backend is blamed for it.
        """
        for process in self._processes.values():
            note = probe_note(self._folder, process.pid)
            if (status := process.returncode) not in (None, -signal.SIGKILL) and note.exists():
                failed = msgspec.json.decode(note.read_bytes(), type=Failed)
                return ProbeError(f"{failed.message}: the process {_ending(status)}", str(failed.backend))
        return None

    def _drain(self) -> list[Event]:
        """Read all pending events. Raise on a failure, and reset a replica's watchdog on its heartbeat."""
        events: list[Event] = []
        while self._events.poll(0):
            event = self._decoder.decode(self._events.recv())
            if isinstance(event, Failed):
                raise ProbeError(event.message, event.backend) if event.backend else CoreError(event.message)
            if not isinstance(event, Alive):
                events.append(event)
            elif self._since_heartbeat:
                self._since_heartbeat[event.replica] = 0
        return events


def _ending(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
