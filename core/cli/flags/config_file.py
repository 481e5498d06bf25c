"""`--config`: flags from a YAML file, as SGLang reads it."""

import json
import re
from typing import Any

import yaml

from core.cli.flags.parser import FlagParser, GivenFlag
from core.errors import UsageError
from core.planning.inputs.files import UNDECODED, read_text
from core.planning.settings import KEY_VARIABLES


def read_config(path: str, flags: FlagParser) -> list[GivenFlag]:
    """Read the flags in a YAML file. Raises `UsageError`, which lists every bad key, if there are any."""
    text = re.sub(r"(?m)^```.*", "", read_text(path, "--config"))  # As copied from Markdown.
    try:
        # Scalars are taken as they were typed, since YAML would make 1.10 a number and `no` a boolean.
        as_typed, as_read = yaml.load(text, yaml.BaseLoader), yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"--config {path} is not valid YAML{_place(error, text)}") from None
    if as_read is None:
        return []
    if not isinstance(as_read, dict):
        raise UsageError(f"--config {path} must map flags to values, as in `tp-size: 8`")
    given, complaints = [], []
    for key, typed in as_typed.items():
        if (value := as_read.get(key, typed)) is None or value == []:
            if key.lstrip("-").replace("-", "_") not in KEY_VARIABLES:
                continue
            typed = ""  # An API key with no value is then refused like an empty one.
        try:
            given.append(_given(flags, key, _words(typed, value)))
        except UsageError as error:
            complaints.append(str(error))
    if complaints:
        raise UsageError(f"in --config {path}, {'; '.join(complaints)}")
    return [each for several in given for each in several]


def _words(typed: Any, value: Any) -> tuple[str, ...]:
    if isinstance(value, dict):
        return (json.dumps(value, default=str, skipkeys=True),)
    if isinstance(typed, list):
        pairs = zip(typed, value, strict=False)
        return tuple(_words(each, read)[0] if isinstance(read, dict) else str(each) for each, read in pairs)
    return (typed,)


def _given(flags: FlagParser, key: str, words: tuple[str, ...]) -> list[GivenFlag]:
    known = flags.resolve("--" + key.lstrip("-"))
    if known.name in ("config", "command"):
        raise UsageError(f"{key} can be given only on the command line")
    if not known.sglang_only and any(UNDECODED in word for word in words):
        raise UsageError(f"{key} holds characters that cannot be read; save the file as UTF-8")
    return [GivenFlag(known, (word,)) for word in words] if known.takes == "one" else [GivenFlag(known, words)]


def _place(error: Exception, text: str) -> str:
    """Describe where a YAML error is.

    PyYAML's own message is not used, as it quotes the line, which may hold a secret.
    """
    if not (isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark)):
        return ""
    tab = "; YAML allows no tab there" if text[mark.index : mark.index + 1] == "\t" else ""
    return f" at line {mark.line + 1}, column {mark.column + 1}{tab}"
