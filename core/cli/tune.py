"""`core tune`: times the tiles of the kernels that a command would use, and then every backend that fits."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from core.cli import terminal
from core.cli.arguments import Invocation
from core.errors import CoreError, RefusedError, UsageError
from core.planning.explain.planner import Planner
from core.planning.explain.report import to_text
from core.planning.inputs.machine.hardware import GIB, Device
from core.planning.inputs.machine.host import usable_cores
from core.planning.inputs.plugins.registry import Registry
from core.planning.inputs.tuning import FLAG, SCHEMA, Table, read_table
from core.planning.wording import counted, timing_table
from core.tuning.backends import BackendTrial, compare, trials_by_shape
from core.tuning.search import Finding, rounds_by_shape, search
from core.tuning.trials import Trial
from core.utils.paths import typed_path

_MAX_JOBS = 16
_MEMORY_OF_A_JOB = 6 * GIB


def tune(invocation: Invocation, registry: Registry) -> None:
    """Plan the command, tune its tiles, compare backends, and update the tuning table after each shape."""
    if invocation.settings.tuning_table in (None, "", "-"):
        raise UsageError(f"name the file to write, or to add to, with {FLAG}")
    path = typed_path(invocation.settings.tuning_table).resolve()
    settings = replace(invocation.settings, tuning_table=None)
    result = Planner(settings, registry, to_serve=False, extras=invocation.extras, counts_gpus=False).plan(settings)
    if result.plan is None:
        raise RefusedError(to_text(result, terminal.width(), explain=invocation.explain))
    table = _existing(path, result.device)
    shapes, selections = rounds_by_shape(result.plan), result.selections
    if not (shapes or trials_by_shape(result.plan, selections)):
        raise CoreError(f"no backend of this model has anything to tune on {result.device}")
    _save(table, path)  # To fail now, if it cannot be written.
    if shapes:
        print(f"Tuning {counted(len(shapes), 'shape')} on {result.device}", flush=True)
        table = _tune_tiles(shapes, table, path, _jobs(result.device))
    if compared := trials_by_shape(replace(result.plan, tuning=table.choices), selections):
        print(f"Comparing the backends of {counted(len(compared), 'shape')} on {result.device}", flush=True)
        table = time_backends(compared, table, path, _jobs(result.device))
    held = f"{counted(len(table.choices), 'choice')} and {counted(len(table.timings), 'timing')}"
    print(f"{path} holds {held}; `core serve` takes it with {FLAG}")


def _tune_tiles(shapes: list[list[Trial]], table: Table, path: Path, jobs: int) -> Table:
    for finding in search(shapes, jobs):
        retuned = {(finding.backend, finding.shape, tokens) for tokens in finding.sizes}
        kept = [each for each in table.choices if each.key not in retuned]
        _save(table := replace(table, choices=(*kept, *(each.choice for each in finding.wins))), path)
        print(*_lines(finding), sep="\n", flush=True)
    return table


def time_backends(shapes: list[list[BackendTrial]], table: Table, path: Path, jobs: int) -> Table:
    """Compare the backends of each shape, print their times, and save them in the table at `path`."""
    for found in compare(shapes, jobs):
        kept = [each for each in table.timings if each.shape != found.shape]
        _save(table := replace(table, timings=(*kept, *found.timings)), path)
        print(f"\n{', '.join(found.shape)}: microseconds a call")
        print(*timing_table({each.backend: each.microseconds for each in found.timings}), sep="\n", flush=True)
        for backend, fault in found.faults.items():
            print(f"  {backend} is left out for {fault.splitlines()[0][:160]}", flush=True)
    return table


def _existing(path: Path, device: Device) -> Table:
    if not path.exists():
        return Table(SCHEMA, device.architecture, device.name, ())
    table = read_table(str(path))
    if (table.architecture, table.device) != (device.architecture, device.name):
        raise UsageError(f"{path} was made on {table.device!r}, and this is {device.name!r}; name another file")
    return table


def _jobs(device: Device) -> int:
    return max(1, min(usable_cores(), _MAX_JOBS, device.memory // _MEMORY_OF_A_JOB))


def _save(table: Table, path: Path) -> None:
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        unfinished.write_bytes(table.encoded())
        unfinished.replace(path)
    except OSError as error:
        with suppress(OSError):
            unfinished.unlink()
        raise CoreError(f"cannot write {path}: {error.strerror}") from error


def _lines(finding: Finding) -> Iterator[str]:
    tried = f"{counted(finding.tried, 'candidate')} over {counted(len(finding.sizes), 'size')}"
    yield f"\n{finding.backend} {finding.shape}: {tried}"
    for each in finding.wins:
        knobs = " ".join(f"{name}={value}" for name, value in each.choice.knobs.items())
        yield f"  {counted(each.choice.tokens, 'token'):>12}  {each.speedup:.2f} x  {knobs}".rstrip()
    if not finding.wins:
        yield "  the backend's defaults are kept"
    if finding.faults:
        yield f"  {len(finding.faults)} left out, such as for {finding.faults[0].splitlines()[0][:160]}"
