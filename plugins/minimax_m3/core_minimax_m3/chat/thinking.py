"""MiniMax-M3's reasoning format."""

from collections.abc import Mapping
from typing import Any

from core.api.chat import ReasoningFormat


class Thinking(ReasoningFormat):
    """Reasoning in `<mm:think>` tags. The template's `thinking_mode` is enabled, disabled, or by default adaptive."""

    opening, closing = "<mm:think>", "</mm:think>"
    closes_unopened = True

    def template_variables(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(on := given.get("enable_thinking"), bool):
            return given
        return {"thinking_mode": "enabled" if on else "disabled", **given}
