"""Prepares a request for the engine: applies the chat template, tokenizes, compiles grammars and validates.

Requests are checked against the model here, so that an invalid one cannot fail in the engine.
"""

import itertools
import threading
from collections.abc import Iterable, Sequence
from functools import cached_property, partial

import msgspec

from core.api import ChatFormat
from core.chat import deepseek_v32
from core.chat.conversation import Conversation
from core.chat.dialect import Render, find_dialect
from core.chat.names import AUTO
from core.chat.template_file import read_template
from core.chat.turn import Turn, next_turn
from core.checkpoint import generation_config
from core.checkpoint.tokenizer_files import locate_tokenizer
from core.errors import RequestError, UsageError
from core.grammar.compiler import Compiler, Constraint
from core.media.attachments import Attachment, MediaReader
from core.messages import Media, Request, Vocabulary
from core.messages.sampling_params import SamplingParams
from core.plan import Plan
from core.text.generation import Generation
from core.text.tokenizer import Tokenizer

_PIECE = 2**16
_ROOMY_CHARACTERS_PER_TOKEN = 8
_NO_TOKENIZER = "this needs a tokenizer, and the model was started with --skip-tokenizer-init"


class TextSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags for the tokenizer, chat template and parsers. They are not in the plan: the engine never needs them."""

    tokenizer_path: str | None = None
    skip_tokenizer_init: bool = False
    chat_template: str | None = None
    tool_call_parser: str = AUTO
    reasoning_parser: str = AUTO
    sampling_defaults: str = "model"

    @classmethod
    def from_settings(cls, settings: object) -> "TextSettings":
        """Copy these flags from the full settings object."""
        return msgspec.convert(settings, cls, from_attributes=True)


class Prompt(msgspec.Struct, frozen=True):
    """A tokenized prompt, with its images and audio."""

    tokens: Sequence[int]
    media: tuple[Media, ...] = ()
    is_chat: bool = False
    cache_salt: str = ""


class Frontend:
    """Turns text and conversations into validated engine requests for one model."""

    def __init__(self, plan: Plan, settings: TextSettings, chat_formats: Sequence[ChatFormat] = ()) -> None:
        """`chat_formats` are the installed tool-call and reasoning formats. Without any, chats cannot have tools."""
        self.context_length = plan.context_length
        self._vocab_size = plan.model.vocab_size
        self._tokenizer = None if settings.skip_tokenizer_init else _load_tokenizer(plan, settings.tokenizer_path)
        self._eos_tokens = generation_config.eos_tokens(plan.weights.source, plan.model.config)
        if self._tokenizer and self._tokenizer.eos_token is not None:
            self._eos_tokens.add(self._tokenizer.eos_token)
        self.chat_defaults = (
            generation_config.sampling_defaults(plan.weights.source) if settings.sampling_defaults == "model" else {}
        )
        self._render = _renderer(plan, self._tokenizer, settings)
        self.dialect = find_dialect(self._render, chat_formats, settings.tool_call_parser, settings.reasoning_parser)
        self._marker_tokens = self._tokenizer.special_within(self.dialect.markers) if self._tokenizer else frozenset()
        """Special tokens that must appear in the text, because reasoning parsers, tool parsers and grammars use them.
        """
        self._compiler = Compiler()
        self._vocabulary_lock = threading.Lock()
        """A lock that keeps a burst of first requests from each building the vocabulary."""
        self._media = MediaReader(plan)
        self._ids = itertools.count()

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(_NO_TOKENIZER)
        return self._tokenizer

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        if not (ends := sorted(token for token in self._eos_tokens if 0 <= token < self._vocab_size)):
            raise RequestError("structured output needs an end token, and this model has none")
        special = {token for token in self.tokenizer.special - self._marker_tokens if token < self._vocab_size}
        tokens = list(map(self.tokenizer.token_bytes, range(self._vocab_size)))
        return Vocabulary(tokens, sorted(special.union(ends)), ends)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Tokenize a prompt.

        A text far longer than the context is rejected after its first pieces, because tokenizing all of it could take a
        minute.
        """
        if len(text) > max(_PIECE, _ROOMY_CHARACTERS_PER_TOKEN * self.context_length):
            pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
            counts = itertools.accumulate(len(self.tokenizer.encode(piece, False)) for piece in pieces)
            # Splitting the text adds tokens, but comes nowhere near doubling them.
            if any(count > 2 * self.context_length for count in counts):
                message = f"the prompt has {len(text):,} characters, far more than fit"
                raise RequestError(f"{message}: the context holds {self.context_length} tokens", "prompt")
        return self.tokenizer.encode(text, add_special_tokens)

    def chat(self, conversation: Conversation) -> tuple[Prompt, Turn]:
        """Render and tokenize a conversation.

        Return its prompt, and the `Turn` that parses and constrains the reply.
        """
        tokenizer = self.tokenizer
        attachments = [Attachment(*each) for message in conversation.messages for each in message.attachments]
        # Check attachments first: a text-only template would fail on them with an obscure error.
        self._media.check(attachments)
        try:
            turn = next_turn(conversation, self._render, self.dialect)
        except RecursionError as error:
            raise RequestError("the messages or the tools are nested too deeply", "messages") from error
        tokenize = partial(self.encode, add_special_tokens=False)  # The chat template adds the special tokens.
        tokens, media = self._media.encode(turn.prompt, attachments, tokenize, tokenizer.token_text)
        return Prompt(tokens, media, is_chat=True), turn

    def compile(self, constraint: Constraint) -> tuple[str, Vocabulary]:
        """Compile a constraint, which can take seconds.

        Returns the grammar, and the vocabulary that the engine must receive before any request uses a grammar.
        """
        with self._vocabulary_lock:
            vocabulary = self._vocabulary
        return self._compiler.compile(constraint), vocabulary

    def stop_compiling(self) -> None:
        """Make running and future grammar compilations fail, so that the process can exit."""
        self._compiler.close()

    def start(self, prompt: Prompt, params: SamplingParams, grammar: str | None = None) -> Generation:
        """Validate a prompt and its parameters against the model, and return a `Generation` with its engine request."""
        if not (length := len(prompt.tokens)):
            raise RequestError("the prompt is empty", "prompt")
        room = self.context_length - length
        if room < (1 if params.max_tokens is None else params.max_tokens):
            asked = f" and {params.max_tokens} more were asked for" if params.max_tokens and room >= 0 else ""
            message = f"the prompt has {length} tokens{asked}, but the context holds {self.context_length}"
            raise RequestError(message + " with the reply", "prompt")
        self.check_tokens(prompt.tokens, "prompt")
        self.check_tokens(params.logit_bias, "logit_bias")
        self.check_tokens(params.stop_token_ids, "stop_token_ids")
        if params.stop and self._tokenizer is None:
            raise RequestError("stop strings need a tokenizer; use stop_token_ids", "stop")
        ends = () if params.ignore_eos and not grammar else self._eos_tokens
        request = Request(
            id=next(self._ids),
            prompt=list(prompt.tokens),
            params=params,
            max_tokens=room if params.max_tokens is None else max(params.max_tokens, 1),
            stop_tokens=sorted({*params.stop_token_ids, *ends}),
            grammar=grammar,
            media=prompt.media,
            cache_salt=prompt.cache_salt,
        )
        return Generation(request, self._tokenizer, self._marker_tokens if grammar or prompt.is_chat else frozenset())

    def check_tokens(self, tokens: Iterable[int], param: str) -> None:
        """Raise a `RequestError` for the field `param` if any token id is outside the vocabulary."""
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._vocab_size:
                raise RequestError(f"{param} has the token id {token}; ids run from 0 to {self._vocab_size - 1}", param)


def _load_tokenizer(plan: Plan, path: str | None) -> Tokenizer:
    return Tokenizer(locate_tokenizer(plan.weights.source, path).folder)


def _renderer(plan: Plan, tokenizer: Tokenizer | None, settings: TextSettings) -> Render:
    """Choose how chats are rendered: by `--chat-template`, the model's template, or the DeepSeek V3.2 renderer."""
    if tokenizer is None:
        return _refuse
    if settings.chat_template is not None:
        render = partial(tokenizer.render_chat, template=read_template(settings.chat_template))
        try:
            render([{"role": "user", "content": "Hi"}], None, {})
        except RequestError as error:
            raise UsageError(f"--chat-template {settings.chat_template} does not work: {error.__cause__}") from error
        return render
    is_v32 = plan.model.config.get("model_type") == "deepseek_v32" or settings.tool_call_parser == "deepseekv32"
    return deepseek_v32.render if is_v32 and not tokenizer.has_chat_template else tokenizer.render_chat


def _refuse(*_: object) -> str:
    raise RequestError(_NO_TOKENIZER)
