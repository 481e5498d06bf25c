"""Tuning tables, as `core tune` writes them and `--tuning-table` reads them."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from core.errors import UsageError
from core.plan import Binding, Tuned
from core.planning.inputs.files import read_text
from core.planning.inputs.hardware import Device
from core.planning.problems import Edit, Problem

SCHEMA = 1
FLAG = "--tuning-table"


class _Versioned(Struct, frozen=True):
    schema: int


class Table(_Versioned, frozen=True):
    architecture: str
    device: str
    choices: tuple[Tuned, ...]
    """Only those where a backend's first candidate lost."""

    def encoded(self) -> bytes:
        """A choice a line, which keeps the changes to a table under version control short."""
        return msgspec.json.encode(self).replace(b'{"backend":', b'\n{"backend":') + b"\n"

    def choices_for(self, bindings: Sequence[Binding]) -> tuple[Tuned, ...]:
        """In one order, since nodes compare them."""
        chosen = {each.id for each in bindings}
        return tuple(sorted((each for each in self.choices if each.backend in chosen), key=lambda each: each.key))

    def problems_on(self, device: Device) -> list[Problem]:
        """Another architecture's tiles may not even fit in shared memory."""
        if self.architecture == device.architecture:
            return []
        message = (
            f"{FLAG} was made on {self.architecture}, and this is {device.architecture}; `core tune` makes another"
        )
        return [Problem(message, (Edit.drop("tuning_table"),))]


def read_table(path: str) -> Table:
    text = read_text(path, FLAG)
    try:
        if (schema := msgspec.json.decode(text, type=_Versioned).schema) > SCHEMA:
            raise UsageError(f"{FLAG} {path} has schema {schema}, from a later core; this one reads up to {SCHEMA}")
        return msgspec.json.decode(text, type=Table)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{FLAG} {path} is not a table from `core tune`: {error}") from error
