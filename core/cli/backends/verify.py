"""`core verify`: tests backends on the cases that their offers imply, and prints the result for each claim."""

import argparse
import os
import sys
from pathlib import Path

import msgspec
import torch

from core.errors import CoreError, UsageError
from core.planning.inputs.machine.host import usable_cores
from core.planning.wording import table
from core.testing.conformance.cases.machine import Machine
from core.testing.conformance.cases.subjects import Storage, ids_named
from core.testing.conformance.reports import Report
from core.testing.conformance.timing import timings
from core.testing.conformance.verification import Selection, run_selection, select
from core.utils.disk import reporting_full_disk

_MAX_DEFAULT_JOBS = 16


def verify(arguments: argparse.Namespace) -> int:
    """Run the selected cases and print the reports. Return 0 only if nothing failed and every named subject ran."""
    if arguments.interpret and (arguments.bench or arguments.record):
        raise UsageError("--interpret says nothing of hardware, so it goes with neither --bench nor --record")
    if (arguments.offer is not None or arguments.case is not None) and (arguments.record or not arguments.names):
        raise UsageError("--offer and --case take a backend's name, and do not go with --record")
    if arguments.interpret:
        os.environ["TRITON_INTERPRET"] = "1"
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    machine = Machine.find(arguments.interpret, cpu=arguments.device == "cpu")
    selection = Selection(arguments.names, arguments.offer, arguments.case, arguments.chat_template)
    folder = arguments.record and _make_folder(arguments.record / machine.host.device.architecture)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Threads do not survive a fork.
    jobs = arguments.jobs or min(usable_cores(), _MAX_DEFAULT_JOBS)
    reports = run_selection(machine, selection, jobs, arguments.time_limit, _show_progress)
    torch.set_num_threads(threads)
    for report in reports:
        print(report, end="\n\n")
        if folder and report.ran:
            with reporting_full_disk(folder):
                (folder / f"{report.backend.replace(':', '-')}.json").write_bytes(_as_lines(report))
    print(*(each.summary for each in reports), sep="\n", flush=True)
    for failure in machine.registry.failures:
        print(failure, file=sys.stderr)
    is_sound = all(each.finished and not each.failed for each in reports)
    if is_sound and arguments.bench:
        _bench(machine, selection)
    ran = {each.backend for each in reports if each.ran}
    each_name_ran = all(ran & ids_named(machine.registry, name) for name in selection.names)
    return 0 if is_sound and ran and each_name_ran else 1


def _show_progress(done: int, total: int) -> None:
    if sys.stderr.isatty():  # Not with tqdm, whose thread and locks the forked processes would inherit.
        print(f"\x1b[K{done} of {total} cases" if done < total else "\x1b[K", end="\r", file=sys.stderr, flush=True)


def _make_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CoreError(f"cannot keep records in {path}: {error.strerror}") from error
    return path


def _as_lines(report: Report) -> bytes:
    """Encode a report as JSON with one line for each offer, which keeps diffs under version control short."""
    return msgspec.json.encode(report).replace(b'{"number":', b'\n{"number":') + b"\n"


def _bench(machine: Machine, selection: Selection) -> None:
    for design, cases in select(machine, selection).items():
        if isinstance(cases, str) or isinstance(design.installed, Storage):
            continue
        for case in cases if selection.case is not None else design.timed_cases():
            print(f"\n{case}")
            rows = list(timings(case))
            width = max(map(len, rows), default=0)
            print(*table([row + [""] * (width - len(row)) for row in rows]), sep="\n", flush=True)
