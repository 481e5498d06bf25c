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
from core.engine.worker.control import answer
from core.engine.worker.pooling_loop import PoolingLoop
from core.engine.worker.reports import Heartbeat, StatusReport
from core.engine.worker.startup.stopwatch import Stopwatch
from core.errors import CoreError, PeerLostError, ProbeError
from core.messages import Abort, Control, Failed, Ready, Rendezvous, Request, Vocabulary, probe_note
from core.messages.handoff import Fetch
from core.plan import Plan
from core.utils import logs
from core.utils.disk import full_disk_message, reporting_full_disk

if TYPE_CHECKING:
    from core.engine.worker.lockstep import SharedChannel
    from core.engine.worker.loop import EngineLoop
    from core.engine.worker.pipeline.relay import StageChannel

# A rank that loses contact with another is seldom the cause. The delay lets the supervisors name the one that is.
_BLAME_DELAY_S = 3


class Assignment(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that a rank's process is told at start-up."""

    plan: Plan
    replica: int
    rank: int
    """The rank's number within its replica."""
    rendezvous: Rendezvous
    folder: str
    """The folder that holds the parent process's sockets."""
    log_level: str
    log_format: str


def serve(
    engine: "EngineLoop | PoolingLoop",
    channel: "Channel | SharedChannel | StageChannel",
    dp_rank: int,
    heartbeat: Callable[[], None],
) -> None:
    """Run the rank forever: handle the pending commands, run one step, and report."""
    report = StatusReport(channel.send, engine, dp_rank)
    transfers = None if isinstance(engine, PoolingLoop) else engine.transfers
    while True:
        for command in channel.receive(engine.idle):
            match command:
                case Request():
                    engine.add(command)
                case Vocabulary() if not isinstance(engine, PoolingLoop):
                    engine.set_vocabulary(command)
                case Abort():
                    engine.abort(command.id)
                case Fetch() if transfers:
                    transfers.fetch(command)
                case Control():
                    for settled in () if isinstance(engine, PoolingLoop) else engine.settle():
                        channel.send(settled)
                    channel.send(answer(engine, command, engine.ranks.cpu_group))
        output = engine.step()
        # A request may end in the step that its KV arrives for, and its handoff must be seen to end first.
        for event in transfers.take_events() if transfers else ():
            channel.send(event)
        if output:
            channel.send(output)
        report()
        heartbeat()


def _exit_with_parent(folder: str) -> None:
    """Block until the parent closes standard input, then remove its folder and exit."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _note_probe(folder: str, failure: Failed | None) -> None:
    """Write the failure that the parent should report if this probe kills the process, or remove it afterwards."""
    note = probe_note(folder, os.getpid())
    if failure:
        with reporting_full_disk(folder):
            note.write_bytes(msgspec.json.encode(failure))
    else:
        note.unlink()


def _run(assignment: Assignment, channel: Channel) -> None:
    plan, stopwatch = assignment.plan, Stopwatch()
    gc.disable()  # Imports make many objects and little garbage.
    # These imports are deferred because torch takes seconds to load, and the parent may exit meanwhile.
    from core.engine.worker.lockstep import SharedChannel
    from core.engine.worker.pipeline.relay import StageChannel
    from core.engine.worker.rendezvous import join
    from core.engine.worker.startup.build import build, build_pooling, select_device

    gc.freeze()
    gc.enable()
    stopwatch.lap("imports")
    for weights in (plan.weights, *([plan.draft.weights] if plan.draft else [])):
        if not weights.dummy:
            fetch_ahead(weights.source, weights.files)
    device = select_device(plan, assignment.replica * plan.layout.replica_ranks + assignment.rank)
    ranks = join(plan.layout, assignment.rank, assignment.rendezvous, plan.node.timeout)
    stopwatch.lap("device and ranks")
    # Only node 0 has a watchdog. If a rank of another node is stuck, so are node 0's ranks.
    heartbeat = Heartbeat(channel.send if plan.node.rank == 0 else lambda _: None, assignment.replica)
    engine = (build_pooling if plan.model.pooling else build)(
        plan, ranks, device, assignment.replica, heartbeat, stopwatch, partial(_note_probe, assignment.folder)
    )
    gc.freeze()  # Otherwise a full collection walks all of torch, and the GPU waits for it.
    if assignment.rank == 0:
        channel.send(Ready(engine.kv_tokens))
    dp_rank = assignment.replica * plan.layout.attention_dp + ranks.dp_group.rank
    shared = SharedChannel(channel, ranks) if plan.layout.tp > 1 else channel
    own = StageChannel(shared, ranks.pipeline.stages_cpu_group) if ranks.pipeline else shared
    serve(engine, own, dp_rank, heartbeat)


def main() -> None:
    """Read the `Assignment` and run the rank. A `CoreError` is reported to the parent as `Failed`."""
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # A terminal or systemd sends these to every process; the parent decides.
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        return
    assignment = msgspec.json.decode(line, type=Assignment)
    logs.configure(assignment.log_level, assignment.log_format)
    threading.Thread(target=_exit_with_parent, args=[assignment.folder], daemon=True).start()
    channel = Channel(assignment.folder, assignment.replica, takes_commands=assignment.rank == 0)
    try:
        with reporting_full_disk():  # Compilers write caches, at start-up and later.
            _run(assignment, channel)
    except ProbeError as error:
        full = full_disk_message(error)  # Then the backend is not to blame.
        channel.send(Failed(full or str(error), None if full else error.backend))
    except CoreError as error:
        time.sleep(_BLAME_DELAY_S if isinstance(error, PeerLostError) else 0)
        channel.send(Failed(str(error), None))
    except Exception:
        logging.exception("Rank %d failed", assignment.rank)
    channel.close()


if __name__ == "__main__":
    main()
    os._exit(1)  # An orderly exit would wait for the other ranks.
