"""Telling a reply's reasoning from its answer."""

from enum import Enum, auto

from core.grammar.lark import ANY_TEXT, BREAKS, Rules, literal

THINK, END_THINK = "<think>", "</think>"


class Thinking(Enum):
    """Where a reply stands when it begins."""

    OFF = auto()
    OPTIONAL = auto()
    """It reasons if it begins with the tag."""
    BEGUN = auto()

    def rule(self, rules: Rules) -> str:
        """Lark for whatever comes before the answer."""
        if self is Thinking.OFF:
            return ""
        if self is Thinking.BEGUN:
            return f"{rules.through(END_THINK)} {BREAKS}"
        return f"({rules.through(END_THINK, f'{literal(THINK)} {ANY_TEXT}')} {BREAKS})?"


class ReasoningSplitter:
    """The tags, and the line breaks next to them, belong to neither side."""

    def __init__(self, thinking: Thinking) -> None:
        self._undecided = thinking is not Thinking.OFF
        self._reasoning = self._after_tag = thinking is Thinking.BEGUN
        self._held = ""

    def feed(self, piece: str, final: bool) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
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
    """From where the text's end may be the beginning of the marker; its length if it cannot."""
    places = range(max(len(text) - len(marker) + 1, 0), len(text))
    return next((place for place in places if marker.startswith(text[place:])), len(text))
