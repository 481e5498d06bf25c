"""Whether a reply starts with reasoning, and the grammar of that reasoning."""

from enum import Enum, auto

from core.api.chat import ChannelFormat, ReasoningFormat
from core.api.chat.lark import ANY_TEXT, BREAKS, Rules, either, literal


class Thinking(Enum):
    """Whether a reply starts with reasoning: never (`OFF`), if the model chooses (`OPTIONAL`), or always (`BEGUN`)."""

    OFF = auto()
    OPTIONAL = auto()
    """The reply has reasoning only if it begins with the opening tag."""
    BEGUN = auto()
    """The reply starts inside its reasoning, usually because the prompt ends with the opening tag."""

    @classmethod
    def after(cls, prompt: str, tags: ReasoningFormat, after_tools: bool) -> "Thinking":
        """Tell how the reply starts from the prompt's end, whichever template variable controls that."""
        ending = prompt.rstrip()
        if ending.endswith(tags.answer_opening if isinstance(tags, ChannelFormat) else tags.closing):
            return cls.OFF
        return cls.BEGUN if ending.endswith(tags.opening) or (tags.implicit and not after_tools) else cls.OPTIONAL

    def rule(self, tags: ReasoningFormat, rules: Rules) -> str:
        """Return the Lark rule for the reasoning that may precede the answer."""
        if self is Thinking.OFF:
            return ""
        after = literal(tags.next_message) if isinstance(tags, ChannelFormat) else BREAKS
        if self is Thinking.BEGUN:
            return f"{rules.through(tags.closing)} {after}"
        start, opening = tags.split_header(tags.opening) if isinstance(tags, ChannelFormat) else ("", tags.opening)
        reasoning = f"{start} {rules.through(tags.closing, f'{literal(opening)} {ANY_TEXT}')}"
        return f"({either(reasoning, literal(tags.closing)) if tags.closes_unopened else reasoning} {after})?"
