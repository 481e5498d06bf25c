"""Helpers for writing grammars in llguidance's dialect of Lark.

The grammars match text, not tokens: a special token that serves as a marker matches as its text.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

ANSWER = "@answer"
"""A Lark reference to the request's own JSON schema, regex or EBNF."""
ANY_TEXT = "/(?s:.*)/"
BREAKS = r"/\n{1,2}/?"

# The whitespace allowed in JSON: enough for pretty-printing, but bounded, or a confused model writes blanks until it
# runs out of tokens.
_JSON_SPACE = r"[ ]|\n[ \t]{0,32}"


class Rules:
    """Collects the rules of one Lark grammar, and generates their names."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def define(self, body: str, options: str = "") -> str:
        """Add a rule with this body, and return its name."""
        name = f"rule{len(self._lines)}"
        self._lines.append(f"{name}{options}: {body}")
        return name

    def recursive(self, body: Callable[[str], str]) -> str:
        """Add a rule that refers to itself, and return its name. `body` is given that name, and may add other rules."""
        index = len(self._lines)
        name = self.define("")
        self._lines[index] += body(name)
        return name

    def without(self, text: str, unwanted: str) -> str:
        """Add a terminal that matches what `text` matches and `unwanted` does not, and return its name."""
        name = f"TEXT{len(self._lines)}"
        self._lines.append(f"{name}: {text} & ~{unwanted}")
        return name

    def through(self, marker: str, text: str = ANY_TEXT) -> str:
        """Add a rule that matches the terminal `text` up to and including the first `marker`, and return its name."""
        return self.define(f"{text} {literal(marker)}", "[lazy]")

    def json(self, schema: Mapping[str, Any], lenient: bool) -> str:
        """Add a rule that matches JSON of this schema, and return its name. `lenient` skips unenforceable keywords."""
        return self.define("%json " + json.dumps(with_options(schema, lenient)))

    def starting_at(self, start: str) -> str:
        """Return the source of the whole grammar, with `start` as the body of its start rule."""
        return "\n".join([f"start: {start}", *self._lines])


def literal(text: str) -> str:
    """Return the Lark expression that matches exactly this text."""
    return json.dumps(text, ensure_ascii=False) if text else ""


def either(*choices: str) -> str:
    """Return the Lark expression that matches any one of these expressions."""
    return f"({' | '.join(choices)})"


def with_options(schema: Mapping[str, Any], lenient: bool) -> dict[str, Any]:
    """Return a JSON schema with llguidance's options added.

    With `lenient`, llguidance ignores the keywords that it cannot enforce, instead of rejecting the schema.
    """
    own = schema.get("x-guidance")
    options = {"whitespace_pattern": _JSON_SPACE, "lenient": lenient, **(own if isinstance(own, dict) else {})}
    return {**schema, "x-guidance": options}
