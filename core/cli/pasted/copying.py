"""Undoes what copying does to a command: typography, Markdown, prompts, and broken line continuations."""

import re
from collections.abc import Iterator

from core.cli.pasted.launch import LAUNCHER, UNKNOWN

_TYPOGRAPHY = str.maketrans(
    {"\u00a0": " ", "\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u200b": None, "\ufeff": None}
)
_LONG_DASH = re.compile(r"(?<!\S)(?:[\u2013\u2014]-?|-[\u2013\u2014])(?=[a-z])")
_LONG_BLANK = re.compile(r"\s{512,}")  # The patterns below take a time that grows with the square of a blank.
_FENCED = re.compile(r"(?ms)^[ \t]*```[\w-]*[ \t]*\n(.*?)^[ \t]*```")
_INLINE_CODE = re.compile(r"(?<!=)`([^`\n]+)`")
_COMMENT_LINE = re.compile(r"(?m)^[ \t]*#.*")
# A line continuation of sh, PowerShell or cmd, then any blank lines, then the prompt of a continued line.
_CONTINUATION = re.compile(r"(?:\\|(?<=[ \t])[`^])[ \t]*\n(?:[ \t]*\n)*(?:[ \t]*>>?[ \t]+(?=[-A-Za-z]))?")
# A line continuation whose backslash or line break was lost in copying.
_LOST_CONTINUATION = re.compile(r"(?:[ \t]+\\?[ \t]*#.*|\\)?\n(?:[ \t]*\n)*(?=[ \t]*--[a-z])|[ \t]\\[ \t]+(?=--)")
_PROMPT = re.compile(
    r"(?m)^[ \t]*(?:\(\S+\) )?(?:[\w.-]+@\S+[#$]|\[\S+@.*?\][#$]|(?:PS )?[A-Z]:\\.*?>|\$|➜.*[)✗])[ \t]+"
)
_OTHER_ASSIGNMENT = re.compile(r"(?m)^[ \t]*(?:Environment=|\$env:)")  # Those of systemd and PowerShell.
_INI_SECTION = re.compile(r"(?m)^\[\w+\]$")
_APOSTROPHE = re.compile(r"(?<=[A-Za-z])'(?=(?:[dmst]|ll|re|ve)\b)")
_PROSE = re.compile(r"[A-Z][a-z]*[ ,:][^=]*|[^=]*[a-z][.:?!]")
_QUOTED = r"""'[^']*'|"(?:[^"\\]|\\.)*\""""
_PLACEHOLDER = re.compile(rf"(?<!\w)({_QUOTED})|<\w(?:[\w ./:-]*\w)?>")  # As in <your key>.


def plain_text(text: str) -> str:
    """Undo typography. If the launcher is in Markdown's code, keep only the code."""
    text = _LONG_DASH.sub("--", text.translate(_TYPOGRAPHY).replace("\r\n", "\n").replace("\r", "\n"))
    text = _LONG_BLANK.sub(lambda found: "\n" if "\n" in found[0] else " ", text)
    if LAUNCHER.search(fenced := "".join(_FENCED.findall(text))):
        return fenced
    inline = [each for each in _INLINE_CODE.findall(text) if LAUNCHER.search(each) and " --" in each]
    return "\n".join(inline) if inline and not LAUNCHER.search(_INLINE_CODE.sub("", text)) else text


def with_joined_lines(text: str) -> str:
    """Make every line that continues a command do so as a shell would see it. Comment lines do not end a command."""
    return _LOST_CONTINUATION.sub(" ", _CONTINUATION.sub(" \\\\\n", _COMMENT_LINE.sub("", text)))


def readings(text: str) -> Iterator[str]:
    """Yield the text as a shell script: first whole, and then with less and less of the prose that may surround it."""
    text = _OTHER_ASSIGNMENT.sub("export ", _INI_SECTION.sub("", _PROMPT.sub("", with_joined_lines(text))))
    lines = [each for each in text.split("\n") if LAUNCHER.search(each) or not _PROSE.fullmatch(each)]
    for each in (text, _APOSTROPHE.sub("", text), _APOSTROPHE.sub("", "\n".join(lines))):
        yield _PLACEHOLDER.sub(lambda found: found[1] or UNKNOWN, each)


def after_root_prompts(text: str) -> str:
    """Take the `#` before a launcher for root's prompt, rather than for a comment."""
    return "\n".join(line.lstrip("# \t") if LAUNCHER.search(line) else line for line in text.split("\n"))
