"""One rank of the engine, as a process of its own: `python -m core.engine.worker.process`.

Its `Assignment` arrives as one line on standard input. That pipe then stays open, and closes when the parent is gone.
"""

import gc
import logging
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from core.checkpoint.source import fetch_ahead
from core.engine.worker.channel import Channel
from core.engine.worker.reports import Heartbeat, StatusReport
from core.engine.worker.stopwatch import Stopwatch
from core.errors import CoreError, PeerLostError, ProbeError
from core.messages import Abort, Failed, Flush, Flushed, Ready, Rendezvous, Request, Vocabulary, probe_note
from core.plan import Plan

if TYPE_CHECKING:
    from core.engine.worker.lockstep import SharedChannel
    from core.engine.worker.loop import EngineLoop

# A rank that loses a peer is seldom the cause. This gives the supervisors time to name the one that is.
_BLAME_DELAY_S = 3


class Assignment(msgspec.Struct, frozen=True, kw_only=True):
    plan: Plan
    replica: int
    rank: int
    """Within the replica."""
    rendezvous: Rendezvous
    folder: str
    """Where the parent's sockets are."""
    log_level: str


def serve(
    engine: "EngineLoop", channel: "Channel | SharedChannel", dp_rank: int, heartbeat: Callable[[], None]
) -> None:
    report = StatusReport(channel.send, engine, dp_rank)
    while True:
        for command in channel.receive(engine.idle):
            match command:
                case Request():
                    engine.add(command)
                case Vocabulary():
                    engine.learn(command)
                case Abort():
                    engine.abort(command.id)
                case Flush():
                    channel.send(Flushed(engine.flush_cache(), engine.free_tokens))
        if output := engine.step():
            channel.send(output)
        report()
        heartbeat()


def _exit_with_parent(folder: str) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _note_probe(folder: str, failure: Failed | None) -> None:
    note = probe_note(folder, os.getpid())
    if failure:
        note.write_bytes(msgspec.json.encode(failure))
    else:
        note.unlink()


def _run(assignment: Assignment, channel: Channel) -> None:
    plan, stopwatch = assignment.plan, Stopwatch()
    gc.disable()  # Imports make many objects and little garbage.
    # torch takes seconds to import, and the parent may not last them.
    from core.engine.worker.build import build, select_device
    from core.engine.worker.lockstep import SharedChannel
    from core.engine.worker.rendezvous import join

    gc.freeze()
    gc.enable()
    stopwatch.lap("imports")
    for weights in (plan.weights, *([plan.draft.weights] if plan.draft else [])):
        if not weights.dummy:
            fetch_ahead(weights.source, weights.files)
    device = select_device(plan, assignment.replica * plan.layout.tp + assignment.rank)
    ranks = join(plan.layout, assignment.rank, assignment.rendezvous, plan.node.timeout)
    stopwatch.lap("device and ranks")
    # Other nodes have no watchdog. If one of their ranks is stuck, so are the first node's.
    heartbeat = Heartbeat(channel.send if plan.node.rank == 0 else lambda _: None, assignment.replica)
    engine = build(
        plan, ranks, device, assignment.replica, heartbeat, stopwatch, partial(_note_probe, assignment.folder)
    )
    gc.freeze()  # Otherwise a full collection walks all of torch, and the GPU waits for it.
    if assignment.rank == 0:
        channel.send(Ready(engine.kv_tokens))
    dp_rank = assignment.replica * plan.layout.attention_dp + ranks.dp_group.rank
    serve(engine, SharedChannel(channel, ranks) if plan.layout.tp > 1 else channel, dp_rank, heartbeat)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # A terminal or systemd sends these to every process; the parent decides.
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        return
    assignment = msgspec.json.decode(line, type=Assignment)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("core").setLevel(assignment.log_level.upper())
    threading.Thread(target=_exit_with_parent, args=[assignment.folder], daemon=True).start()
    channel = Channel(assignment.folder, assignment.replica, takes_commands=assignment.rank == 0)
    try:
        _run(assignment, channel)
    except CoreError as error:
        time.sleep(_BLAME_DELAY_S if isinstance(error, PeerLostError) else 0)
        channel.send(Failed(str(error), error.backend if isinstance(error, ProbeError) else None))
    except Exception:
        logging.exception("Rank %d failed", assignment.rank)
    channel.close()


if __name__ == "__main__":
    main()
    os._exit(1)  # An orderly exit would wait for the other ranks.
