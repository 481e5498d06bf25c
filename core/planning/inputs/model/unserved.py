"""The well-known models and speculative algorithms that core leaves out on purpose, so that a refusal can name them.

An installed plugin that serves one of them takes precedence.
"""

from fnmatch import fnmatchcase

_NAMES = {
    "kimik3*": "Kimi-K3",
    "deepseekv41*": "DeepSeek-V4.1",
    "*dspark*": "DSpark",
}
"""Patterns of an architecture or an algorithm in lower case, with the name by which people know it."""


def unserved_reason(name: str) -> str | None:
    """Return why an architecture or a speculative algorithm is not supported, if it is one of those left out."""
    for pattern, known_as in _NAMES.items():
        if fnmatchcase(name.lower(), pattern):
            return f"{known_as} is not supported, since there is no reference to test it against; a plugin can add it"
    return None
