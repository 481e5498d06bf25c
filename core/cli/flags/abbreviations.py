"""Keeps an abbreviated flag meaning what it meant in the release that first accepted it, whatever flags come later."""

from collections.abc import Iterator, Mapping, Sequence, Set
from itertools import accumulate, takewhile
from operator import or_

from core.planning.inputs.plugins.registry import Registry
from core.planning.inputs.plugins.released import RELEASED_FLAGS
from core.planning.settings import flag

_ARGPARSE_FLAGS: Sequence[Mapping[str, str]] = (
    {  # 0.1.0
        "": "--version",
        "bench": """--allow-eos --api --api-key --concurrency --input-tokens --json --model --no-warm-up --output-tokens
            --rate --requests --seed --shared-prefix --timeout --vocabulary""",
        "plugins": "--gpu",
        "verify": "--bench --case --device --interpret --jobs --offer --record --time-limit",
    },
)
"""For each release, oldest first, the flags that it added to each argparse command.

`core` itself has the empty name.
"""


def released_spellings(registry: Registry) -> Iterator[tuple[Set[str], Set[str]]]:
    """Yield the flags that `core serve` had in each release, oldest first: effective ones, then SGLang-only ones."""
    of_plugins = frozenset(map(flag, registry.established_flags))
    effective = accumulate((each.effective | of_plugins for each in RELEASED_FLAGS), or_)
    return zip(effective, accumulate((each.sglang_only for each in RELEASED_FLAGS), or_), strict=True)


def spelt_out(words: Sequence[str]) -> list[str]:
    """Expand each abbreviated flag that a release accepted, for the commands that argparse parses."""
    command = words[0] if words and not words[0].startswith("-") else ""
    releases: list[set[str]] = list(
        accumulate(({"--help", *each.get(command, "").split()} for each in _ARGPARSE_FLAGS), or_)
    )

    def in_full(word: str) -> str:
        prefix, equals, value = word.partition("=")
        for known in releases if prefix.startswith("--") else ():
            if len(longer := [each for each in known if each.startswith(prefix)]) == 1:
                return longer[0] + equals + value
        return word

    options = list(takewhile(lambda word: word != "--", words))
    return [*map(in_full, options), *words[len(options) :]]
