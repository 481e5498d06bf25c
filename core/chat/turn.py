"""Derives from a conversation everything that its next reply needs: the prompt, the grammar and the parser."""

import json
from dataclasses import dataclass

from core.chat.conversation import Conversation, Function, NamedChoice
from core.chat.dialect import Dialect, Render
from core.chat.history import for_template
from core.chat.names import NONE
from core.chat.reasoning import END_THINK, THINK, Thinking
from core.chat.reply import ReplyParser
from core.chat.tool_format import ToolFormat
from core.errors import RequestError
from core.grammar.compiler import Constraint
from core.grammar.lark import ANSWER, ANY_TEXT, BREAKS, Rules, either, literal, with_options

_NO_BRACE_FIRST = r"/(\s*[^\s{](?s:.*))?/"
_REASONING_FIRST = rf"/\s*{THINK}(?s:.*)/"


@dataclass(frozen=True, slots=True)
class Turn:
    """The assistant's next turn in a conversation: its prompt, and how to constrain and parse its reply."""

    conversation: Conversation
    prompt: str
    thinking: Thinking
    tool_format: ToolFormat
    functions: list[Function]
    """The functions that the reply may call."""

    def parser(self) -> ReplyParser:
        thinking = self.thinking if self.conversation.separate_reasoning else Thinking.OFF
        return ReplyParser(thinking, self.tool_format, {each.name for each in self.functions})

    def constraint(self, answer: tuple[str, str] | None) -> Constraint | None:
        """Return the constraint on the whole reply, including reasoning and tool calls, or None if it has none.

        `answer` is the request's own constraint on the content, from `SamplingParams.grammar`.
        """
        conversation, rules = self.conversation, Rules()
        several = conversation.parallel_tool_calls and not isinstance(conversation.tool_choice, NamedChoice)
        limited = self.functions and (not several or any(each.strict for each in self.functions))
        if not (answer or conversation.must_call or limited):
            return None
        reply = self._with_calls(several, answer is not None, rules) if self.functions else ANSWER
        frame = rules.starting_at(f"{self.thinking.rule(rules)} {reply}")
        schemas = [(each.name, json.dumps(with_options(each.schema(), not each.strict))) for each in self.functions]
        return Constraint(None if conversation.must_call else answer, frame, tuple(schemas))

    def _with_calls(self, several: bool, has_answer: bool, rules: Rules) -> str:
        tool_format = self.tool_format
        calls, opening = rules.define(tool_format.rule(self.functions, several, rules)), literal(tool_format.opening)
        if self.conversation.must_call:
            return f"{BREAKS} {opening}{'?' * tool_format.bare} {calls}"
        if has_answer:
            return either(ANSWER, f"{BREAKS} {opening} {calls}")
        text = _NO_BRACE_FIRST if tool_format.bare else ANY_TEXT
        # Keep reasoning out of the plain text, or a mention of the opening marker in it would force a tool call.
        if self.thinking is Thinking.OPTIONAL:
            text = rules.without(text, _REASONING_FIRST)
        return either(text, f"{rules.through(tool_format.opening, text)}{'?' * tool_format.bare} {calls}")


def next_turn(conversation: Conversation, render: Render, dialect: Dialect) -> Turn:
    """Render a conversation's prompt, and work out how its reply may reason and call tools."""
    offered = conversation.offered()
    if offered and dialect.tool_call_parser == NONE:
        raise RequestError("tools need a parser, and the server was started with --tool-call-parser none", "tools")
    tools = [{"type": "function", "function": each.described()} for each in offered if dialect.prints_tools]
    messages = for_template(conversation.messages, offered, dialect)
    prompt = render(messages, tools or None, conversation.chat_template_kwargs)
    thinking = _thinking(prompt, dialect.reasoning_parser, after_tools=conversation.messages[-1].role == "tool")
    return Turn(conversation, prompt, thinking, dialect.tool_format, conversation.callable())


def _thinking(prompt: str, parser: str, after_tools: bool) -> Thinking:
    """Tell whether the reply starts with reasoning, from the prompt's end, whichever template variable controls it."""
    ending = prompt.rstrip()
    if parser == NONE or ending.endswith(END_THINK):
        return Thinking.OFF
    # DeepSeek-R1 reasons even without a `<think>` in the prompt, except after a tool result.
    if ending.endswith(THINK) or (parser == "deepseek-r1" and not after_tools):
        return Thinking.BEGUN
    return Thinking.OPTIONAL
