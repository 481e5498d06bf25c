"""Helpers that explain why a check failed. The cause is added as a note, so the error keeps its traceback."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from core.kernel_checks.guards import StrayWrite


class NotRun(Exception):
    """Raised when a check cannot run on this host or for this backend. The check is then reported as not run."""


@contextmanager
def blaming(cause: str, control: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Add `cause` as a note to any error that the block raises.

    `control` runs the same check without the suspected cause. If it fails too, its error is raised instead, so that a
    kernel that is simply wrong is not given a misleading diagnosis.
    """
    try:
        yield
    except Exception as error:
        control()
        error.add_note(cause)
        raise


def check_each_count(counts: Sequence[int], unit: str, check: Callable[[int], object]) -> None:
    """Run a check at each count, and fail with a list of all the counts at which the result was wrong."""
    wrong: dict[int, AssertionError] = {}
    for count in counts:
        try:
            check(count)
        except Exception as error:
            if isinstance(error, StrayWrite) or not isinstance(error, AssertionError):
                error.add_note(f"it fails for {count:,} {unit}")
                raise
            wrong[count] = error
    if wrong:
        first = wrong[min(wrong)]
        others = ", and right for the other counts" if len(wrong) < len(counts) else ""
        first.add_note(f"it is wrong for {', '.join(map(str, wrong))} {unit}{others}")
        raise first


def bucket_counts(most: int) -> list[int]:
    """Return both edges and the middle of each power-of-two bucket up to `most`. Kernels pick variants by bucket."""
    powers = [2**power for power in range(most.bit_length())]
    return sorted({count for each in powers for count in (each, each + 1, each * 3 // 2) if count <= most})
