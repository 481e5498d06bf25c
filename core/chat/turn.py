"""Derives from a conversation everything that its next reply needs: the prompt, the grammar and the parser."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from core.api.chat import ChannelFormat, ToolCallFormat
from core.api.chat.lark import ANSWER, ANY_TEXT, BREAKS, Rules, either, literal, with_options
from core.chat.channels import ChannelParser
from core.chat.conversation import Conversation, Function, NamedChoice
from core.chat.dialect import Dialect, Render
from core.chat.history import for_template
from core.chat.names import NONE
from core.chat.reasoning import Thinking
from core.chat.reply import ReplyParser
from core.errors import RequestError
from core.grammar.compiler import Constraint

_NO_BRACE_FIRST = r"/(\s*[^\s{](?s:.*))?/"
_END_OF_TEXT = "ThePromptEndsHere7f3a"
_UNKNOWN_FORMAT = (
    "the chat template writes tool calls in a format that no installed parser reads; install a plugin for it, "
    "or have the model use another format with --tool-call-parser"
)


@dataclass(frozen=True, slots=True)
class Turn:
    """The assistant's next turn in a conversation: its prompt, and how to constrain and parse its reply."""

    conversation: Conversation
    prompt: str
    thinking: Thinking
    dialect: Dialect
    functions: list[Function]
    """The functions that the reply may call."""

    def parser(self) -> ReplyParser:
        """Return a new parser for one reply."""
        thinking = self.thinking if self.conversation.separate_reasoning else Thinking.OFF
        schemas = {each.name: each.parameters or {} for each in self.functions}
        parser = ChannelParser if self._channels and self.conversation.separate_reasoning else ReplyParser
        return parser(thinking, self.dialect.reasoning_format, self.dialect.tool_format, schemas)

    @property
    def _channels(self) -> ChannelFormat | None:
        """The reply's format, if that is a series of messages and the prompt has not begun the answer's."""
        tags = self.dialect.reasoning_format
        return tags if isinstance(tags, ChannelFormat) and self.thinking is not Thinking.OFF else None

    def constraint(self, answer: tuple[str, str] | None) -> Constraint | None:
        """Return the constraint on the whole reply, including reasoning and tool calls, or None if it has none.

        `answer` is the request's own constraint on the content, from `SamplingParams.grammar`.
        """
        conversation, rules = self.conversation, Rules()
        several = conversation.parallel_tool_calls and not isinstance(conversation.tool_choice, NamedChoice)
        limited = self.functions and (not several or any(each.strict for each in self.functions))
        if not (answer or conversation.must_call or limited):
            return None
        if self._channels:
            reply = self._last_message(self._channels, several, answer is not None, rules)
        else:
            reply = self._with_calls(several, answer is not None, rules) if self.functions else ANSWER
        frame = rules.starting_at(f"{self.thinking.rule(self.dialect.reasoning_format, rules)} {reply}")
        schemas = [(each.name, json.dumps(with_options(each.schema(), not each.strict))) for each in self.functions]
        return Constraint(None if conversation.must_call else answer, frame, tuple(schemas))

    def _last_message(self, tags: ChannelFormat, several: bool, has_answer: bool, rules: Rules) -> str:
        """Return the Lark rule for the message that follows the reasoning: the answer, or a call."""
        start, header = tags.split_header(tags.answer_opening)
        answer = f"{start} {literal(header)} {ANSWER if has_answer else ANY_TEXT}"
        if not (self.functions and (tool_format := self.dialect.tool_format)):
            return answer
        call = f"{tags.call_opening_rule} {literal(tool_format.opening)} {self._block(tool_format, several, rules)}"
        return call if self.conversation.must_call else either(answer, call)

    def _with_calls(self, several: bool, has_answer: bool, rules: Rules) -> str:
        tool_format = self.dialect.tool_format
        assert tool_format is not None  # Otherwise `next_turn` has refused the tools.
        calls, opening = rules.define(self._block(tool_format, several, rules)), literal(tool_format.opening)
        if self.conversation.must_call:
            return f"{BREAKS} {opening}{'?' * tool_format.bare} {calls}"
        if has_answer:
            return either(ANSWER, f"{BREAKS} {opening} {calls}")
        if not tool_format.opening_is_reserved:
            raise RequestError(
                f"a grammar cannot tell text from calls in the format {self.dialect.tool_call_parser}, so with "
                "tool_choice auto its tools go with neither strict nor parallel_tool_calls false",
                "tools",
            )
        text = _NO_BRACE_FIRST if tool_format.bare else ANY_TEXT
        # Keep reasoning out of the plain text, or a mention of the opening marker in it would force a tool call.
        if self.thinking is Thinking.OPTIONAL:
            text = rules.without(text, rf"(/\s*/ {literal(self.dialect.reasoning_format.opening)} {ANY_TEXT})")
        return either(text, f"{rules.through(tool_format.opening, text)}{'?' * tool_format.bare} {calls}")

    def _block(self, tool_format: ToolCallFormat, several: bool, rules: Rules) -> str:
        """Return the Lark rule for a block of calls, without its opening marker."""
        choices = [tool_format.call_rule(each.name, each.schema(), not each.strict, rules) for each in self.functions]
        if None in choices:
            raise RequestError(
                f"the tool-call format {self.dialect.tool_call_parser} has no grammar, so its tools need tool_choice "
                "auto, and go with neither strict, parallel_tool_calls false nor structured output",
                "tool_choice" if self.conversation.must_call else "tools",
            )
        call = rules.define(either(*filter(None, choices)))
        more = f"({literal(tool_format.separator)} {call})*" if several and tool_format.parallel else ""
        return f"{literal(tool_format.block_start)} {call} {more} {literal(tool_format.padding + tool_format.closing)}"


def next_turn(conversation: Conversation, render: Render, dialect: Dialect) -> Turn:
    """Render a conversation's prompt, and work out how its reply may reason and call tools."""
    offered = conversation.offered()
    if offered and dialect.tool_format is None:
        raise RequestError(_UNKNOWN_FORMAT, "tools")
    if offered and dialect.tool_call_parser == NONE:
        raise RequestError("tools need a parser, and the server was started with --tool-call-parser none", "tools")
    described = [each.described(dialect.needs_full_tools) for each in offered if dialect.prints_tools]
    tools = [{"type": "function", "function": each} for each in described] or None
    messages = for_template(conversation.messages, offered, dialect)
    final, tags = conversation.messages[-1], dialect.reasoning_format
    variables = tags.template_variables(conversation.template_variables)
    if conversation.continue_final_message:
        prompt = _continued(conversation, messages, lambda shown: render(shown, tools, variables, False))
    else:
        opens_turn = conversation.add_generation_prompt is not False
        prompt = render(messages, tools, variables, opens_turn)
    if dialect.reasoning_parser == NONE:
        thinking = Thinking.OFF
    elif conversation.continue_final_message and final.text.strip():
        thinking = Thinking.BEGUN if final.text.rfind(tags.opening) > final.text.rfind(tags.closing) else Thinking.OFF
    else:
        thinking = Thinking.after(prompt, tags, final.role == "tool")
    return Turn(conversation, prompt, thinking, dialect, conversation.callable())


def _continued(
    conversation: Conversation, messages: list[dict[str, Any]], render: Callable[[list[dict[str, Any]]], str]
) -> str:
    """Render a prompt that stops at the end of the final message's text, before whatever would close its turn."""
    param, final = "continue_final_message", conversation.messages[-1]
    if conversation.add_generation_prompt:
        raise RequestError(f"{param} and add_generation_prompt cannot both be true", param)
    if final.role != "assistant" or final.tool_calls:
        raise RequestError(f"{param} needs the last message to be the assistant's, without tool calls", param)
    marked = messages[-1] | {"content": f"{final.text}{_END_OF_TEXT} "}
    rendered = render([*messages[:-1], marked])
    prompt, found, rest = rendered.rpartition(_END_OF_TEXT)
    if not found:
        raise RequestError(f"{param} cannot be used, because the chat template does not show that message", param)
    # A template that trims a message's trailing blanks has trimmed the one after the mark instead.
    return prompt if rest.startswith(" ") else prompt.rstrip()
