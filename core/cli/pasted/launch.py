"""What a launch command looks like, and the markers for text that cannot be known without running a script."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# These are private-use characters, which a shell's parser takes as part of a word.
UNKNOWN = "\ue000"
"""Stands for a variable that the text does not set, a command's output, or a placeholder such as `<your key>`."""
AMBIGUOUS = "\ue001"
"""Stands for a value that differs between the branches of a script. It is doubled if either value has flags."""

LAUNCHER = re.compile(
    r"(?:-m\s*sglang(?:_router)?\.launch_server|\b(?:sglang|core)[ \t]+serve|sglang/launch_server\.py)(?=\s|$)"
)


@dataclass(frozen=True, slots=True)
class Launch:
    """One launch command: the arguments after the launcher, and the variables that were set for it."""

    words: tuple[str, ...]
    variables: Mapping[str, str]


def launcher_end(words: Sequence[str]) -> int | None:
    """Return the index of the first argument after the launcher, or None if these words have no launcher."""
    for index, word in enumerate(words):
        typed = " ".join(words[max(index - 1, 0) : index + 1])
        if " " not in word and any(each.end() == len(typed) for each in LAUNCHER.finditer(typed)):
            return index + 1
    return None
