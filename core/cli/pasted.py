"""Parses `--command`: a launch line as people copy it from a terminal, a script or a web page.

Nothing in the text is run, and this process's own environment is never expanded into it.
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
# A line continuation of sh, PowerShell or cmd, then any commented-out lines, then the prompt of a continued line.
_CONTINUATION = re.compile(r"(?:\\|(?<=[ \t])[`^])[ \t]*\n(?:[ \t]*(?:#.*)?\n)*(?:[ \t]*>>?[ \t]+(?=[-A-Za-z]))?")
# A line continuation whose backslash or line break was lost in copying.
_LOST_CONTINUATION = re.compile(r"(?:[ \t]+\\?[ \t]*#.*)?\n(?:[ \t]*(?:#.*)?\n)*(?=[ \t]*--[a-z])|[ \t]\\[ \t]+(?=--)")
_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\))*\)|`[^`\n]+`"
_QUOTED = r"""'[^']*'|"(?:[^"\\]|\\.)*\""""
_PLACEHOLDER = r"<\w(?:[\w ./:-]*\w)?>"  # As in <your key>.
_PIECE = rf"""{_QUOTED}|{_SUBSTITUTION}|{_PLACEHOLDER}|\$\{{[^}}]*\}}|\([^()\s]*\)|\\.|[^\s'"\\|&;<>`)]"""
_WORD = re.compile(rf"[ \t]*(?!#|\d[<>])((?:{_PIECE})+)", re.DOTALL)
_REDIRECTION = re.compile(r"[ \t]*(?:\d|&)?(?:>>?&?|<)[ \t]*[^\s|;&]+")
_NAME = r"[A-Za-z_]\w*"
_ASSIGNMENT = re.compile(
    rf"""(?<!\S)(?=["']{_NAME}=)(?P<whole>{_QUOTED})"""  # As in docker's -e "A=1".
    rf"""|(?:(?<![^\s;"'(])|\$env:)(?P<name>{_NAME})(?P<adds>\+?)=(?P<value>(?:{_PIECE})*)"""
)
_QUOTED_VALUE = re.compile(rf"(?<!\S){_NAME}\+?=(?:{_QUOTED})")
_ARRAY = re.compile(rf"""(?<!\S)({_NAME})(\+?)=\(((?:{_QUOTED}|{_SUBSTITUTION}|(?<=\s)#.*|[^()'"`])*+)\)""")
_ELEMENTS = re.compile(rf'("?)\$\{{({_NAME})\[[@*]\]\}}\1')
_NO_COMMAND = re.compile(r"(?m)^[ \t]*#.*|(?<![^\s;])(?:echo|printf)[ \t][^\n;&|]*")
# The quote that opens a wrapped command, as in bash -c "..." or ssh host '...'. A quote that closes on the same line is
# matched only to be skipped.
_WRAPPER = re.compile(rf"""(?<!\w)(?:{_QUOTED})|(?<=[ \t=])(['"])""")
_EXPANSION = re.compile(
    rf"\$(?P<bare>\w+)|\$\{{(?P<name>\w+)(?::?[-=](?P<fallback>[^}}]*))?\}}|{_SUBSTITUTION}|\$\{{[^}}]*\}}|\$[@*]"
)
_QUOTING = re.compile(
    rf"""'(?P<single>[^']*)'|"(?P<double>(?:[^"\\]|\\.)*)"|\\(?P<escaped>.)|{_EXPANSION.pattern}|{_PLACEHOLDER}"""
)
_IN_QUOTES = re.compile(rf"""\\(?P<escaped>["\\$`])|{_EXPANSION.pattern}""")
# A container's launch keys in a compose file or a Kubernetes manifest.
_YAML_KEY = re.compile(r"(?m)^([ ]*(?:- +)?)(?:entrypoint|command|args):")
_FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")

UNSET = "\0"
"""The placeholder for text that only a shell could have filled in. It is NUL, which no real argument can contain."""


@dataclass(frozen=True, slots=True)
class Pasted:
    """The arguments and environment variables of a pasted launch line."""

    words: tuple[str, ...]
    variables: Mapping[str, str]
    launches: int
    """How many launch commands the text holds. Only the first is read."""


def read_pasted(text: str) -> Pasted:
    """Find the first launch command in `text`, and return its arguments and the variables that are set before it."""
    text = _LONG_DASH.sub("--", text.translate(_TYPOGRAPHY).replace("\r\n", "\n").replace("\r", "\n"))
    text = _LOST_CONTINUATION.sub(" ", _CONTINUATION.sub(" ", text))
    launches = list(_LAUNCHER.finditer(text))
    launches = [each for each in launches if " --" in text[each.end() :].partition("\n")[0]] or launches  # Not prose.
    # A leading # is a comment, unless it is all there is: then it is root's prompt.
    launches = [each for each in launches if not _line_before(text, each).lstrip().startswith("#")] or launches
    if not launches and not text.lstrip().startswith("--"):
        raise UsageError("--command holds no `python -m sglang.launch_server`, `sglang serve` or `core serve`")
    start, own_line = (launches[0].end(), _line_before(text, launches[0])) if launches else (0, "")
    before = text[:start].rpartition("\n")[0] + "\n" + own_line.lstrip("# \t")
    before = _QUOTED_VALUE.sub(lambda found: found[0].replace("\n", " "), _NO_COMMAND.sub("", before))
    variables = _variables(_ARRAY.sub("", before))
    rest = _with_arrays(text[start:].lstrip("" if launches else None), before)
    if own_line.count("`") % 2:  # Markdown's inline code.
        rest = rest.partition("`")[0]
    if quote := next(filter(None, _WRAPPER.findall(own_line.lstrip())), None):
        rest = _expand(_first_word(quote + rest), variables)
    words = [each for word in _words(rest) for each in _fields(word, variables)]
    if lost := sorted(_container_flags(text, start) - set(_FLAG.findall(" ".join(_words(rest))))):
        raise UsageError(
            f"--command cannot read a compose file or a manifest, and would miss {lost[0]}; "
            "paste the container's entrypoint and arguments as one launch line"
        )
    return Pasted(tuple(words), variables, len(launches))


def _container_flags(text: str, launch: int) -> set[str]:
    """Return the flags in all launch keys of the YAML mapping that holds the position `launch`, if there is one."""
    flags: dict[int, set[str]] = {}  # By where each key's mapping ends.
    holding = -1
    for key in _YAML_KEY.finditer(text):
        depth = len(key[1])
        value_end = _search(rf"\n {{0,{depth}}}[^\s#-]", text, key.end())
        mapping_end = _search(rf"\n {{0,{depth - 1}}}[^\s#]", text, key.end()) if depth else len(text)
        value_end = min(value_end, mapping_end)
        # Commands that come before the launcher in a script have flags of their own.
        has_launch = key.end() <= launch <= value_end
        value = text[launch if has_launch else key.end() : value_end]
        flags.setdefault(mapping_end, set()).update(_FLAG.findall(re.sub(r"(?m)(?<!\S)#.*|[|&;] .*", "", value)))
        holding = mapping_end if has_launch else holding
    return flags.get(holding, set())


def _search(pattern: str, text: str, start: int) -> int:
    """Return where the pattern next matches, or the end of the text."""
    found = re.compile(pattern).search(text, start)
    return found.start() if found else len(text)


def _variables(text: str) -> dict[str, str]:
    variables: dict[str, str] = {}
    lines = re.sub(r"(?<!\S)(?:Environment|--env)=", "", text).split("\n")  # Prefixes used by systemd and docker.
    for found in (each for line in lines for each in _ASSIGNMENT.finditer(line)):
        if found["whole"]:
            name, _, value = _expand(found["whole"], variables).partition("=")
        else:
            name, value = found["name"], _expand(found["value"], variables)
        variables[name] = (variables.get(name, "") if found["adds"] else "") + value
    return variables


def _with_arrays(command: str, before: str) -> str:
    """Replace each `"${ARGS[@]}"` in `command` with the array's words, as they were typed in the text before it."""
    arrays: dict[str, list[str]] = {}
    for name, adds, body in _ARRAY.findall(before):
        words = [word for line in body.split("\n") for word in _words(line)]
        arrays[name] = (arrays.get(name, []) if adds else []) + words
    return _ELEMENTS.sub(lambda found: " ".join(arrays.get(found[2], [found[0]])), command)


def _line_before(text: str, found: re.Match[str]) -> str:
    return text[text.rfind("\n", 0, found.start()) + 1 : found.start()]


def _first_word(text: str) -> str:
    return next(_words(text), "")


def _words(text: str) -> Iterator[str]:
    """Yield the shell words up to the end of the command, with their quotes, skipping redirections."""
    position = 0
    while found := _WORD.match(text, position) or _REDIRECTION.match(text, position):
        position = found.end()
        if found.re is _WORD:
            yield found[1]
    if text[position:].lstrip(" \t")[:1] in ("'", '"'):
        raise UsageError("--command has a quotation mark that is never closed")
    if re.match(r"[ \t]*\)[^|&;\n]* --", text[position:]):
        raise UsageError("--command has a closing parenthesis among its flags")


def _fields(word: str, variables: Mapping[str, str]) -> list[str]:
    """Expand one shell word into arguments. An unquoted variable may expand to several arguments, or to none."""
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
