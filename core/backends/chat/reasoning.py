"""The built-in reasoning formats. Most use `<think>` tags, and differ in the templates that they recognise."""

from core.api.chat import Probe, ReasoningFormat

_QUESTION = {"role": "user", "content": "?"}


class DeepSeekR1(ReasoningFormat):
    """The format of models that always reason (`deepseek-r1`)."""

    implicit = True

    def detect(self, probe: Probe, tool_call_parser: str) -> bool:
        return probe(_QUESTION).rstrip().endswith(self.opening)


class DeepSeekV3(ReasoningFormat):
    """The format of models whose reasoning the template variable `thinking` turns on (`deepseek-v3`)."""

    def detect(self, probe: Probe, tool_call_parser: str) -> bool:
        earlier = probe(_QUESTION, {"role": "assistant", "content": f"{self.opening}Hmm.{self.closing}So."}, _QUESTION)
        drops_reasoning = "So." in earlier and "Hmm." not in earlier
        return drops_reasoning or probe(_QUESTION, thinking=True).rstrip().endswith(self.opening)


class Qwen3(ReasoningFormat):
    """The format of models whose reasoning the template variable `enable_thinking` switches (`qwen3`)."""

    def detect(self, probe: Probe, tool_call_parser: str) -> bool:
        # DeepSeek V3.2 has this switch too, but lets `thinking` override it.
        off, on = (probe(_QUESTION, enable_thinking=each, thinking=True) for each in (False, True))
        return self.closing in off and self.closing not in on


class _OfFamily(ReasoningFormat):
    """A format whose templates use its tags, and write tool calls in one of their family's formats."""

    _tool_call_parsers: tuple[str, ...]

    def detect(self, probe: Probe, tool_call_parser: str) -> bool:
        if tool_call_parser not in self._tool_call_parsers:
            return False
        return self.opening in probe(_QUESTION) or super().detect(probe, tool_call_parser)


class Glm45(_OfFamily):
    """The reasoning format of GLM-4.5 and later (`glm45`)."""

    _tool_call_parsers = "glm", "glm47"


class KimiK2(_OfFamily):
    """The reasoning format of Kimi-K2-Thinking and Kimi-K2.5 (`kimi_k2`)."""

    _tool_call_parsers = ("kimi_k2",)


class MiniMax(_OfFamily):
    """The reasoning format of MiniMax-M2 (`minimax`)."""

    _tool_call_parsers = ("minimax-m2",)


class MiniMaxAppendThink(ReasoningFormat):
    """MiniMax-M2's reasoning, left in the content so that any client sends it back (`minimax-append-think`)."""

    in_content = True

    def detect(self, probe: Probe, tool_call_parser: str) -> bool:
        return False  # The template is the same as for `minimax`, so only the operator can choose this one.


class Mistral(_OfFamily):
    """The reasoning format of Mistral's reasoning models (`mistral`)."""

    opening, closing = "[THINK]", "[/THINK]"
    _tool_call_parsers = ("mistral",)


class Nemotron3(ReasoningFormat):
    """The reasoning format of Nemotron 3 (`nemotron_3`). Its tool calls are Qwen3.5's, but its empty block is not."""

    def detect(self, probe: Probe, tool_call_parser: str) -> bool:
        is_empty = probe(_QUESTION, enable_thinking=False).endswith(self.opening + self.closing)
        return is_empty and tool_call_parser == "qwen3_coder"
