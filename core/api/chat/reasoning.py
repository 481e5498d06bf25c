"""`ReasoningFormat`, the base class of reasoning formats."""

from collections.abc import Mapping
from typing import Any, Protocol


class Probe(Protocol):
    """Renders a small conversation with the model's chat template, for `ReasoningFormat.detect` to inspect."""

    def __call__(self, *messages: dict[str, Any], **variables: Any) -> str:
        """Return the prompt for these messages and template variables, or an empty string if the template refuses."""


class ReasoningFormat:
    """The tags around a model's reasoning, which comes at the start of a reply.

    A reply has reasoning if it begins with `opening`, or if the prompt ends with it. A prompt that ends with `closing`
    turns reasoning off.
    """

    opening = "<think>"
    """The tag that starts the reasoning."""
    closing = "</think>"
    """The tag that ends the reasoning."""
    implicit = False
    """Whether the model reasons even if nothing opens the tag, except directly after a tool result."""
    in_content = False
    """Whether the reasoning stays in the content, tags included, instead of becoming `reasoning_content`."""
    closes_unopened = False
    """Whether a model that chooses not to reason may begin its reply with `closing` alone."""

    def template_variables(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return a request's template variables, with any that this format's templates read in their place.

        A request that turns reasoning on or off has `enable_thinking` among them.
        """
        return given

    @property
    def markers(self) -> tuple[str, ...]:
        """Every marker of the format. Special tokens within these are kept in the text for the parser."""
        return self.opening, self.closing

    def for_template(self, message: dict[str, Any]) -> dict[str, Any]:
        """Adapt a message, whose reasoning is `reasoning_content`, to the chat template. By default it stays."""
        return message

    def detect(self, probe: Probe, tool_call_parser: str) -> bool:
        """Return whether a chat template is of this format. `tool_call_parser` names the format of its calls, if known.

        By default, it is if `closing` appears in the prompt of a conversation in which the assistant has reasoned.
        """
        question = {"role": "user", "content": "?"}
        answer = {"role": "assistant", "content": "So.", "reasoning_content": "Hmm."}
        return self.closing in probe(question, answer)
