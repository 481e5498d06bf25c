"""Reads the Jinja file that `--chat-template` names."""

import re
from functools import lru_cache

from core.errors import UsageError
from core.utils.paths import typed_path


def read_template(path: str) -> str:
    """Return the text of a `--chat-template` file. Raises `UsageError` if it is unreadable, empty or invalid."""
    try:
        source = typed_path(path).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise UsageError(f"--chat-template takes a Jinja file, and {path} cannot be read: {cause}") from error
    if not source.strip():
        raise UsageError(f"--chat-template takes a Jinja file, and {path} is empty")
    if fault := _syntax_error(source):
        raise UsageError(f"--chat-template {path} does not work: {fault}")
    return source


@lru_cache(maxsize=1)  # The search for fixes plans many times with one template.
def _syntax_error(source: str) -> str | None:
    """Compile a template without running it, and return what is wrong with it, if anything."""
    from jinja2 import TemplateSyntaxError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    # transformers adds a `generation` block that only marks text, so any block without arguments can stand for it.
    plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", source)
    try:
        ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"]).compile(plain)
    except TemplateSyntaxError as error:
        return f"line {error.lineno}: {error.message}"
    return None
