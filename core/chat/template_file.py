"""Reads the Jinja file that `--chat-template` names."""

from core.errors import UsageError
from core.utils.paths import typed_path


def read_template(path: str) -> str:
    """Return the text of a `--chat-template` file. Raises `UsageError` if it is unreadable or empty."""
    try:
        source = typed_path(path).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise UsageError(f"--chat-template takes a Jinja file, and {path} cannot be read: {cause}") from error
    if not source.strip():
        raise UsageError(f"--chat-template takes a Jinja file, and {path} is empty")
    return source
