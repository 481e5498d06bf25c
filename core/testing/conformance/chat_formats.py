"""Verify a chat format: parse what it writes, and what its chat template writes, split at every character."""

import json
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import takewhile
from operator import eq
from typing import Any

import msgspec
from transformers.utils.chat_template_utils import render_jinja_template

from core.api import ChatFormat
from core.api.chat import Call, ChannelFormat, to_json
from core.chat.conversation import Conversation
from core.chat.dialect import Dialect, find_dialect
from core.chat.history import for_template
from core.chat.names import AUTO, NONE
from core.chat.reply import Parsed
from core.chat.template_file import read_template
from core.chat.turn import Turn, next_turn
from core.errors import CoreError, RequestError, UsageError
from core.grammar.compiler import Compiler
from core.grammar.masks import Masks
from core.kernel_checks.causes import NotRun
from core.messages import Vocabulary
from core.testing.conformance.reports import Claim, Failure, OfferReport, Report

_Checks = Iterator[tuple[str, Callable[[], None]]]
_Calls = Sequence[tuple[str, dict[str, Any]]]

_TYPES = {"text": "string", "count": "integer", "exact": "boolean", "tags": "array", "place": "object"}
_PROPERTIES = {name: {"type": kind, "description": "Any."} for name, kind in _TYPES.items()}
_FUNCTIONS: Mapping[str, dict[str, Any]] = {
    "search": {"properties": _PROPERTIES, "required": ["text"]},
    "get_time": {"properties": {}},
}
_TOOLS = [
    {"function": {"name": name, "description": "Any.", "parameters": {"type": "object", **schema}}}
    for name, schema in _FUNCTIONS.items()
]
_NESTED = "constants inside an argument"
"""A sample that a grammar may reject, because it enforces nested values as JSON, however templates spell them."""
_SAMPLES: Mapping[str, _Calls] = {
    "no arguments": [("get_time", {})],
    "arguments of every type": [
        ("search", {"text": "12", "count": -3, "exact": True, "tags": ["]", 1.5], "place": {"in": {"}": 0}}})
    ],
    _NESTED: [("search", {"text": "a", "tags": [True, None]})],
    "an awkward string": [("search", {"text": 'a "b" \\ <c> {d}\n\té 好'})],
    "several calls": [("search", {"text": "a"}), ("get_time", {}), ("search", {"text": "b"})],
}
_QUESTION = {"role": "user", "content": "Why?"}
_THOUGHT, _ANSWER = "Let me <see>.", "Because."
_END_TOKEN = 256


def verify_chat_formats(
    chosen: Sequence[ChatFormat],
    installed: Sequence[ChatFormat],
    template_file: str | None,
    only: int | None,
    deadline: float | None,
) -> Iterator[Report]:
    """Yield a report for each name among the chosen formats, with all its parts or the one numbered `only`."""
    for name in dict.fromkeys(each.name for each in chosen):
        namesakes = [each for each in chosen if each.name == name]
        parts = [part for each in namesakes for part in _parts(each, installed, template_file, len(namesakes) > 1)]
        if only is not None and not 1 <= only <= len(parts):
            raise UsageError(f"chat:{name} has no part {only}; it has {len(parts)}")
        words = [f"chat:{name}", *(["--chat-template", template_file] if template_file else [])]
        reports, finished = [], deadline is None or time.monotonic() < deadline
        for number, (summary, checks) in enumerate(parts, 1):
            if only not in (None, number):
                continue
            if isinstance(checks, str) or not finished:
                reports.append(OfferReport(number, summary, checks if isinstance(checks, str) else "time ran out"))
            else:
                reports.append(_report(number, summary, checks, f"core verify {shlex.join(words)} --offer {number}"))
        yield Report(f"chat:{name}", "text", {}, reports, finished)


def _parts(
    declared: ChatFormat, installed: Sequence[ChatFormat], template_file: str | None, has_namesake: bool
) -> Iterator[tuple[str, _Checks | str]]:
    """Yield a summary and the checks of a format alone, then against a template, or why the latter cannot run."""
    template = declared.template if template_file is None else read_template(template_file)
    subject, summary = _Subject(declared, installed, template), f"the {declared.kind.replace('_', '-')} format"
    yield f"{summary} alone", _Subject(declared, installed, "").own_checks()
    summary += f" against {template_file or 'its template'}"
    if not template:
        yield summary, "it declares none; name one with --chat-template"
    elif has_namesake and declared.kind == "reasoning" and subject.lacks_reasoning():
        yield summary, "the template has no reasoning"  # One name may serve models that reason and others that do not.
    else:
        yield summary, subject.template_checks()


def _report(number: int, summary: str, checks: _Checks, command: str) -> OfferReport:
    claims, failures = [], []
    for name, check in checks:
        try:
            check()
            claims.append(Claim(name, "passed"))
        except NotRun as reason:
            claims.append(Claim(name, "not run", reason=str(reason)))
        except Exception as error:
            claims.append(Claim(name, "failed"))
            kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
            failures.append(Failure(name, f"{kind}{error}", command))
    passed = sum(each.status == "passed" for each in claims)
    return OfferReport(number, summary, passed=passed, claims=claims, failures=failures)


class _Subject:
    """A chat format with a chat template, which may be empty. Replies take the same path as in the server."""

    def __init__(self, declared: ChatFormat, installed: Sequence[ChatFormat], template: str) -> None:
        self._declared, self._installed, self._template = declared, installed, template
        self._dialect: Dialect | None = None

    def own_checks(self) -> _Checks:
        if self._declared.kind == "reasoning":
            yield "reasoning is parsed", partial(self._reasoning_is_parsed, self._own_reasoning)
            return
        yield from self._call_checks(self._own_calls)
        yield "a reply that is cut off has no wrong call", self._cut_off_calls_are_not_wrong

    def template_checks(self) -> _Checks:
        yield "it is detected", self._is_detected
        if self._declared.kind == "reasoning":
            yield "reasoning is parsed", partial(self._reasoning_is_parsed, self._template_reasoning)
        else:
            yield from self._call_checks(self._template_calls)

    def lacks_reasoning(self) -> bool:
        with suppress(CoreError):  # The checks report such an error.
            return self._turn().dialect.reasoning_format.closing not in self._template
        return False

    def _call_checks(self, write: Callable[[_Calls], str]) -> _Checks:
        for name, calls in _SAMPLES.items():
            yield name, partial(self._calls_are_parsed, write, calls)
        yield "the grammar allows these calls, and no invalid one", partial(self._grammar_fits, write)

    def _render(
        self, messages: Sequence[Any], tools: Sequence[Any] | None, variables: Mapping[str, Any], cue: bool = True
    ) -> str:
        context: dict[str, Any] = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": cue, **variables}
        try:
            rendered = render_jinja_template(
                [list(messages)], tools=list(tools) if tools else None, chat_template=self._template, **context
            )
        except Exception as error:
            raise RequestError(f"the chat template rejects this conversation: {error}") from error
        return rendered[0][0]  # The prompts come first, then the spans of the assistant's text.

    def _turn(self, *messages: Mapping[str, Any], **fields: Any) -> Turn:
        name, is_reasoning = self._declared.name, self._declared.kind == "reasoning"
        parsers = (AUTO, name) if is_reasoning else (name, NONE)
        self._dialect = self._dialect or find_dialect(self._render, self._installed, *parsers)
        fields = {"messages": [_QUESTION, *messages], "tools": [] if is_reasoning else _TOOLS, **fields}
        return next_turn(msgspec.convert(fields, Conversation), self._render, self._dialect)

    def _is_detected(self) -> None:
        dialect = find_dialect(self._render, self._installed, AUTO, AUTO)
        found = dialect.reasoning_parser if self._declared.kind == "reasoning" else dialect.tool_call_parser
        if self._turn().dialect.reasoning_format.in_content and found != self._declared.name:
            raise NotRun("a format that leaves reasoning in the content is chosen by name")
        assert found == self._declared.name, f"`auto` takes this template for {found}"

    def _own_calls(self, calls: _Calls) -> str:
        tool_format = self._turn().dialect.tool_format
        assert tool_format is not None
        if len(calls) > 1 and not tool_format.parallel:
            raise NotRun("the format takes one call in a turn")
        return tool_format.write([Call(name, to_json(arguments)) for name, arguments in calls])

    def _template_calls(self, calls: _Calls) -> str:
        """Return what the template writes for these calls: the part of the prompt that differs from a plain answer."""
        self._own_calls(calls)
        dialect = self._turn().dialect
        assert dialect.tool_format and dialect.arguments_as, "the template does not write calls in this format"
        made = [{"id": f"call_{n}", "function": {"name": name, "arguments": a}} for n, (name, a) in enumerate(calls)]
        calling, plain = (self._transcript(each) for each in ({"tool_calls": made}, {"content": "@"}))
        for marker in dialect.tool_format.stop_markers:  # A call and an answer may end with different tokens.
            calling, plain = calling.removesuffix(marker), plain.removesuffix(marker)
        start, ending = _shared_length(calling, plain), _shared_length(calling[::-1], plain[::-1])
        opening = dialect.tool_format.opening
        start -= len(opening) * calling.endswith(opening, 0, start)  # An answer may begin with that marker too.
        written = calling[start : len(calling) - ending]
        return written[max(written.find(opening), 0) :]  # Reasoning tags may precede the calls.

    def _transcript(self, answer: Mapping[str, Any]) -> str:
        """Render a conversation that ends with this assistant's message."""
        turn = self._turn({"role": "assistant", **answer})
        return self._render(for_template(turn.conversation.messages, [], turn.dialect), None, {}, cue=False)

    def _calls_are_parsed(self, write: Callable[[_Calls], str], calls: _Calls) -> None:
        parsed = _parse_however_split(self._turn(), text := write(calls))
        assert _decoded(parsed) == calls, f"{text!r} gives {parsed}, not the calls {calls}"
        assert not parsed.content.strip(), f"{text!r} leaves {parsed.content!r} in the content"

    def _cut_off_calls_are_not_wrong(self) -> None:
        turn, text = self._turn(), self._own_calls(calls := _SAMPLES["arguments of every type"])
        for cut in (text[:length] for length in range(len(text))):
            parsed = _parse(turn, [cut])
            assert _decoded(parsed) == calls or parsed == Parsed(content=cut), f"{cut!r} gives {parsed}"

    def _grammar_fits(self, write: Callable[[_Calls], str]) -> None:
        turn = self._turn(tool_choice="required")
        try:
            constraint = turn.constraint(None)
        except RequestError:
            raise NotRun("the format has no grammar") from None
        assert constraint is not None and turn.dialect.tool_format is not None
        masks = Masks(Vocabulary([*(bytes([byte]) for byte in range(256)), b"<end>"], [_END_TOKEN], [_END_TOKEN]))
        with closing(Compiler()) as compiler:
            grammar = masks.compile(compiler.compile(constraint)).result()

        def allows(text: str) -> bool:
            masks.start(0, grammar)
            return all(masks.advance(0, [token]) is None for token in [*text.encode(), _END_TOKEN])

        for name, calls in _SAMPLES.items():
            if name != _NESTED and (len(calls) == 1 or turn.dialect.tool_format.parallel):
                assert allows(text := write(calls).strip()), f"the grammar rejects {text!r}"
        for call in (("search", {}), ("search", {"text": "a", "count": [1]}), ("other", {})):
            assert not allows(text := write([call]).strip()), f"the grammar allows {text!r}"

    def _own_reasoning(self) -> str:
        tags = self._turn().dialect.reasoning_format
        if isinstance(tags, ChannelFormat):
            return f"{tags.opening}{_THOUGHT}{tags.closing}{tags.next_message}{tags.answer_opening}{_ANSWER}"
        return f"{tags.opening}\n{_THOUGHT}\n{tags.closing}\n\n{_ANSWER}"

    def _template_reasoning(self) -> str:
        """Return what the template writes for an answer with reasoning, from the end of the generation prompt."""
        transcript = self._transcript({"content": _ANSWER, "reasoning_content": _THOUGHT})
        if _THOUGHT not in transcript or not transcript.startswith(prompt := self._turn().prompt):
            raise NotRun("the template does not write an answer's reasoning after its generation prompt")
        return transcript[len(prompt) : transcript.rindex(_ANSWER) + len(_ANSWER)]

    def _reasoning_is_parsed(self, write: Callable[[], str]) -> None:
        parsed = _parse_however_split(turn := self._turn(), text := write())
        tags = turn.dialect.reasoning_format
        expected = ("", f"{tags.opening}{_THOUGHT}{tags.closing}{_ANSWER}") if tags.in_content else (_THOUGHT, _ANSWER)
        assert (parsed.reasoning, parsed.content.replace("\n", "")) == expected, f"{text!r} gives {parsed}"


def _shared_length(first: str, second: str) -> int:
    """Return the length of the longest prefix that two texts share."""
    return len(list(takewhile(bool, map(eq, first, second))))


def _parse(turn: Turn, pieces: Sequence[str]) -> Parsed:
    parser = turn.parser()
    return Parsed.of([*(each for piece in pieces for each in parser.feed(piece, False)), *parser.feed("", True)])


def _parse_however_split(turn: Turn, text: str) -> Parsed:
    """Parse a reply whole, then one character at a time and in two pieces at every place, which must all agree."""
    whole = _parse(turn, [text])
    for pieces in (list(text), *([text[:place], text[place:]] for place in range(len(text)))):
        assert (split := _parse(turn, pieces)) == whole, f"in the chunks {pieces!r} it gives {split}, not {whole}"
    return whole


def _decoded(parsed: Parsed) -> _Calls:
    return [(each.name, json.loads(each.arguments)) for each in parsed.calls]
