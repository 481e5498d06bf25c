"""Loads the implementations of the chat formats that plugins declare."""

import logging
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import TypeVar

from core.api import ChatFormat, ChatFormatKind
from core.api.chat import ReasoningFormat, ToolCallFormat
from core.errors import CoreError

_Format = TypeVar("_Format", ToolCallFormat, ReasoningFormat)
_log = logging.getLogger(__name__)


def load_format(declared: ChatFormat, base: type[_Format]) -> _Format:
    """Call a declaration's factory. Raises `CoreError` if that fails, or does not give a usable `base`."""
    try:
        loaded = resolve_name(declared.factory)()
        if not isinstance(loaded, base):
            raise TypeError(f"its factory returned {type(loaded).__name__}, not a {base.__name__}")
        if not loaded.opening or not (loaded.closing or isinstance(loaded, ToolCallFormat)):
            raise ValueError("its markers are empty")
    except Exception as error:
        raise CoreError(f"the chat format {declared.name} did not load: {type(error).__name__}: {error}") from error
    return loaded


def load_formats(
    declared: Sequence[ChatFormat], kind: ChatFormatKind, base: type[_Format], wanted: str
) -> tuple[dict[str, _Format], str]:
    """Load the formats of one kind, by name and in order of priority. Also return `wanted` with any alias resolved.

    A format that does not load is skipped with a warning, unless it is the wanted one.
    """
    own = sorted((each for each in declared if each.kind == kind), key=lambda each: -each.priority)
    wanted = next((each.name for each in own if wanted in each.aliases), wanted)
    formats = {}
    for each in own:
        try:
            formats[each.name] = load_format(each, base)
        except CoreError as error:
            if each.name == wanted:
                raise
            _log.warning("%s", error)
    return formats, wanted
