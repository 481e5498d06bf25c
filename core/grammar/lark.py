"""Writing grammars in llguidance's dialect of Lark. They are over text: a marker's token counts as its text."""

import json
from collections.abc import Mapping
from typing import Any

ANSWER = "@answer"
"""Stands for the request's own schema, regex or EBNF."""
ANY_TEXT = "/(?s:.*)/"
BREAKS = r"/\n{1,2}/?"

# Room for pretty-printing. With no bound, a model that has lost its way writes blanks until it runs out of tokens.
_JSON_SPACE = r"[ ]|\n[ \t]{0,32}"


class Rules:
    def __init__(self) -> None:
        self._lines: list[str] = []

    def define(self, body: str, options: str = "") -> str:
        """Returns the new rule's name."""
        name = f"rule{len(self._lines)}"
        self._lines.append(f"{name}{options}: {body}")
        return name

    def without(self, text: str, unwanted: str) -> str:
        """A terminal for what the first matches and the second does not."""
        name = f"TEXT{len(self._lines)}"
        self._lines.append(f"{name}: {text} & ~{unwanted}")
        return name

    def through(self, marker: str, text: str = ANY_TEXT) -> str:
        """What the terminal `text` matches, up to and including the first `marker`."""
        return self.define(f"{text} {literal(marker)}", "[lazy]")

    def json(self, schema: Mapping[str, Any], lenient: bool) -> str:
        return self.define("%json " + json.dumps(with_options(schema, lenient)))

    def starting_at(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def either(*choices: str) -> str:
    return f"({' | '.join(choices)})"


def with_options(schema: Mapping[str, Any], lenient: bool) -> dict[str, Any]:
    """`lenient` ignores the keywords that llguidance cannot enforce, instead of refusing the schema."""
    own = schema.get("x-guidance")
    options = {"whitespace_pattern": _JSON_SPACE, "lenient": lenient, **(own if isinstance(own, dict) else {})}
    return {**schema, "x-guidance": options}
