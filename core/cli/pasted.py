"""`--command`: the flags and variables of a launch line, as people copy it from a terminal, a script or a web page.

Nothing in it is run, and this process's own environment is never expanded into it.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from core.errors import UsageError

_LAUNCHER = re.compile(
    r"(?:-m\s*sglang(?:_router)?\.launch_server|\b(?:sglang|core)[ \t]+serve|sglang/launch_server\.py)(?=\s|$)"
)
_TYPOGRAPHY = str.maketrans(
    {"\u00a0": " ", "\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u200b": None, "\ufeff": None}
)
_LONG_DASH = re.compile(r"(?<!\S)(?:[\u2013\u2014]-?|-[\u2013\u2014])(?=[a-z])")
# That of sh, PowerShell or cmd, then any lines that are commented out, then the prompt of a continued line.
_CONTINUATION = re.compile(r"(?:\\|(?<=[ \t])[`^])[ \t]*\n(?:[ \t]*(?:#.*)?\n)*(?:[ \t]*>>?[ \t]+(?=[-A-Za-z]))?")
# What is left of one whose backslash, or whose line break, was lost on the way.
_LOST_CONTINUATION = re.compile(r"(?:[ \t]+\\?[ \t]*#.*)?\n(?:[ \t]*(?:#.*)?\n)*(?=[ \t]*--[a-z])|[ \t]\\[ \t]+(?=--)")
_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\))*\)|`[^`\n]+`"
_PIECE = rf"""'[^']*'|"(?:[^"\\]|\\.)*"|{_SUBSTITUTION}|\$\{{[^}}]*\}}|\\.|[^\s'"\\|&;<>`]"""
_WORD = re.compile(rf"[ \t]*(?!#|\d?[<>])(<[\w -]+>|(?:{_PIECE})+)|[ \t]*(<[\w -]+>)", re.DOTALL)
_REDIRECTION = re.compile(r"[ \t]*(?:\d|&)?>>?&?[ \t]*[^\s|;&]+")
_ASSIGNMENT = re.compile(rf"""(?:(?<![^\s;"'])|\$env:)([A-Za-z_]\w*)=((?:{_PIECE})*)""")
_EXPANSION = re.compile(rf"\$(?P<bare>\w+)|\$\{{(?P<name>\w+)(?::?-(?P<fallback>[^}}]*))?\}}|{_SUBSTITUTION}|\$[@*{{]")
_QUOTING = re.compile(rf"""'(?P<single>[^']*)'|"(?P<double>(?:[^"\\]|\\.)*)"|\\(?P<escaped>.)|{_EXPANSION.pattern}""")
_IN_QUOTES = re.compile(rf"""\\(?P<escaped>["\\$`])|{_EXPANSION.pattern}""")

UNSET = "\0"
"""Stands for whatever only a shell could have filled in. No argument can hold it."""


@dataclass(frozen=True, slots=True)
class Pasted:
    words: tuple[str, ...]
    variables: Mapping[str, str]
    launches: int
    """How many the text holds. Only the first is read."""


def read_pasted(text: str) -> Pasted:
    text = _LONG_DASH.sub("--", text.translate(_TYPOGRAPHY).replace("\r\n", "\n").replace("\r", "\n"))
    text = _LOST_CONTINUATION.sub(" ", _CONTINUATION.sub(" ", text))
    launches = list(_LAUNCHER.finditer(text))
    launches = [each for each in launches if " --" in text[each.end() :].partition("\n")[0]] or launches  # Not prose.
    # A leading # is a comment, unless it is all there is: then it is root's prompt.
    launches = [each for each in launches if not _line_before(text, each).lstrip().startswith("#")] or launches
    if not launches and not text.lstrip().startswith("--"):
        raise UsageError("--command holds no `python -m sglang.launch_server`, `sglang serve` or `core serve`")
    start, own_line = (launches[0].end(), _line_before(text, launches[0])) if launches else (0, "")
    variables: dict[str, str] = {}
    for line in [*text[:start].split("\n")[:-1], own_line.lstrip("# \t")]:
        for name, value in [] if line.lstrip().startswith("#") else _ASSIGNMENT.findall(line):
            variables[name] = _expand(value, variables)
    rest = text[start:].lstrip("" if launches else None)
    if own_line.count("`") % 2:  # Markdown's inline code.
        rest = rest.partition("`")[0]
    if wrapper := re.search(r"""\s-l?c\s+(['"])(?!.*\1)""", own_line):  # As in bash -c "...".
        rest = _expand(_first_word(wrapper[1] + rest), variables)
    words = [each for word in _words(rest) for each in _fields(word, variables)]
    return Pasted(tuple(words), variables, len(launches))


def _line_before(text: str, found: re.Match[str]) -> str:
    return text[text.rfind("\n", 0, found.start()) + 1 : found.start()]


def _first_word(text: str) -> str:
    return next(_words(text), "")


def _words(text: str) -> Iterator[str]:
    """Up to the end of the command, with their quotes."""
    position = 0
    while found := _WORD.match(text, position) or _REDIRECTION.match(text, position):
        position = found.end()
        if found.re is _WORD:
            yield UNSET if found[2] else found[1]  # A placeholder, as in <your key>.
    if text[position:].lstrip(" \t")[:1] in ("'", '"'):
        raise UsageError("--command has a quotation mark that is never closed")


def _fields(word: str, variables: Mapping[str, str]) -> list[str]:
    """A variable outside quotes may hold several flags, or none."""
    expanded = _expand(word, variables)
    return expanded.split() if _EXPANSION.fullmatch(word) else [expanded]


def _expand(word: str, variables: Mapping[str, str]) -> str:
    def replacement(found: re.Match[str]) -> str:
        parts = found.groupdict()
        if parts.get("double") is not None:
            return _IN_QUOTES.sub(replacement, parts["double"])
        if (literal := parts["escaped"] or parts.get("single")) is not None:
            return literal
        fallback = UNSET if parts["fallback"] is None else parts["fallback"]
        return variables.get(parts["bare"] or parts["name"], fallback)

    is_windows_path = re.match(r"[A-Za-z]:\\|\.\\", word)
    return word if is_windows_path else _QUOTING.sub(replacement, word)
