"""Reads `--command`: a launch line, script, compose file or Kubernetes manifest, as people copy it.

Nothing in the text is run, and this process's own environment is never expanded into it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from core.cli.pasted.launch import AMBIGUOUS, UNKNOWN
from core.errors import UsageError

UNSET = "\0"
"""The placeholder for text that only a shell could have filled in. It is NUL, which no real argument can contain."""
_LONGEST_TEXT = 2**18


@dataclass(frozen=True, slots=True)
class Pasted:
    """The arguments and environment variables of a pasted launch line."""

    words: tuple[str, ...]
    variables: Mapping[str, str]
    launches: int
    """How many launch commands the text holds. Only the first is read."""


def read_pasted(text: str) -> Pasted:
    """Find the first launch command in `text`, and return its arguments and the variables that are set before it."""
    from core.cli.pasted.search import find_launches  # Only this needs the parsers, which are slow to import.

    if len(text) > _LONGEST_TEXT:
        raise UsageError(f"--command has more than {_LONGEST_TEXT:,} characters; paste the launch line or its script")
    if not (launches := find_launches(text)):
        raise UsageError("--command holds no `python -m sglang.launch_server`, `sglang serve` or `core serve`")
    words, variables = launches[0].words, launches[0].variables
    for before, word in zip(("", *words), words, strict=False):
        # A flag's value can be given again outside the text. Whole flags that may be missing cannot.
        if AMBIGUOUS in word and not (word.startswith("--") or (before.startswith("--") and AMBIGUOUS * 2 not in word)):
            raise UsageError(
                "--command has flags that depend on a condition or loop that only running it could decide; "
                "set the variables that it tests at its top, or paste the launch line itself"
            )
    return Pasted(tuple(map(_marked, words)), {name: _marked(each) for name, each in variables.items()}, len(launches))


def _marked(text: str) -> str:
    return text.replace(AMBIGUOUS, UNSET).replace(UNKNOWN, UNSET)
