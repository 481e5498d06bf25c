"""Tuning tables, as `core tune` writes them and `--tuning-table` reads them."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

from core.errors import UsageError
from core.plan import Binding, Tuned
from core.planning.inputs.files import read_text
from core.planning.inputs.machine.hardware import Device
from core.planning.inputs.timings import Timing
from core.planning.problems import Edit, Problem

SCHEMA = 1
FLAG = "--tuning-table"


class _Versioned(Struct, frozen=True):
    schema: int


class Table(_Versioned, frozen=True):
    """A tuning table: the kernel configurations that `core tune` found fastest on one device, and backends' times."""

    architecture: str
    device: str
    choices: tuple[Tuned, ...]
    """The tuned configurations. A shape is listed only where it beat the backend's first candidate."""
    timings: tuple[Timing, ...] = ()
    """The time of each backend, for the shapes that several backends fit."""

    def encoded(self) -> bytes:
        """Encode the table as JSON with one entry on each line, which keeps diffs under version control short."""
        return msgspec.json.encode(self).replace(b'{"backend":', b'\n{"backend":') + b"\n"

    def choices_for(self, bindings: Sequence[Binding]) -> tuple[Tuned, ...]:
        """Return the choices for the backends in `bindings`, sorted so that nodes can compare them."""
        chosen = {each.id for each in bindings}
        return tuple(sorted((each for each in self.choices if each.backend in chosen), key=lambda each: each.key))

    def problems_on(self, device: Device) -> list[Problem]:
        """Refuse a table that was made on another GPU architecture, whose tiles may not even fit in shared memory."""
        if self.architecture == device.architecture:
            return []
        message = (
            f"{FLAG} was made on {self.architecture}, and this is {device.architecture}; `core tune` makes another"
        )
        return [Problem(message, (Edit.drop("tuning_table"),))]


@cache
def built_in_table(architecture: str) -> Table | None:
    """Return the table of timings that comes with core for a GPU architecture, if there is one."""
    path = Path(__file__).with_name(f"timings-{architecture}.json")
    return read_table(str(path)) if path.exists() else None


def built_in_timings(architecture: str) -> tuple[Timing, ...]:
    """Return the timings that come with core for a GPU architecture. Most architectures have none."""
    return table.timings if (table := built_in_table(architecture)) else ()


def read_table(path: str) -> Table:
    """Read a tuning table. Raises `UsageError` if the file is not one, or has a newer schema."""
    text = read_text(path, FLAG)
    try:
        if (schema := msgspec.json.decode(text, type=_Versioned).schema) > SCHEMA:
            raise UsageError(f"{FLAG} {path} has schema {schema}, from a later core; this one reads up to {SCHEMA}")
        return msgspec.json.decode(text, type=Table)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{FLAG} {path} is not a table from `core tune`: {error}") from error
