"""The reasoning parser: separates a reply's `<think>` section from its answer."""

from enum import Enum, auto

from core.grammar.lark import ANY_TEXT, BREAKS, Rules, literal

THINK, END_THINK = "<think>", "</think>"


class Thinking(Enum):
    """Whether a reply starts with reasoning: never (`OFF`), if the model chooses (`OPTIONAL`), or always (`BEGUN`)."""

    OFF = auto()
    OPTIONAL = auto()
    """The reply has reasoning only if it begins with `<think>`."""
    BEGUN = auto()
    """The reply starts inside its reasoning, usually because the prompt ends with `<think>`."""

    def rule(self, rules: Rules) -> str:
        """Return the Lark rule for the reasoning that may precede the answer."""
        if self is Thinking.OFF:
            return ""
        if self is Thinking.BEGUN:
            return f"{rules.through(END_THINK)} {BREAKS}"
        return f"({rules.through(END_THINK, f'{literal(THINK)} {ANY_TEXT}')} {BREAKS})?"


class ReasoningSplitter:
    """Splits streamed text into reasoning and answer, dropping the tags and the line breaks next to them."""

    def __init__(self, thinking: Thinking) -> None:
        self._undecided = thinking is not Thinking.OFF
        self._reasoning = self._after_tag = thinking is Thinking.BEGUN
        self._held = ""

    def feed(self, piece: str, final: bool) -> tuple[str, str]:
        """Add a piece of text, and return the new (reasoning, answer). Text that may start a tag is held back."""
        text, self._held, reasoning = self._held + piece, "", ""
        if self._undecided:
            if (head := text.lstrip()).startswith(THINK):
                text, self._reasoning, self._after_tag = head.removeprefix(THINK), True, True
            elif THINK.startswith(head) and not final:
                self._held = text
                return "", ""
            self._undecided = False
        text = self._without_breaks_after_tag(text)
        if self._reasoning:
            reasoning, closed, answer = text.partition(END_THINK)
            if not closed:
                certain = text if final else text[: possible_start(text, END_THINK)].rstrip("\n")
                self._held = text[len(certain) :]
                return certain, ""
            self._reasoning, self._after_tag = False, True
            reasoning, text = reasoning.rstrip("\n"), self._without_breaks_after_tag(answer)
        return reasoning, text

    def _without_breaks_after_tag(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text


def possible_start(text: str, marker: str) -> int:
    """Return the index of the longest suffix of `text` that could begin `marker`, or `len(text)` if there is none."""
    starts = range(max(len(text) - len(marker) + 1, 0), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))
