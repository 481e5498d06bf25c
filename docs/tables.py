"""Markdown tables for the generated pages."""

from collections.abc import Iterable, Iterator


def table(header: list[str], rows: Iterable[list[str]]) -> Iterator[str]:
    yield f"| {' | '.join(header)} |\n{'|---' * len(header)}|"
    yield from (f"| {' | '.join(row)} |" for row in rows)
