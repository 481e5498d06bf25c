"""Prepares a request for the engine: applies the chat template, tokenizes, compiles grammars and validates.

Requests are checked against the model here, so that an invalid one cannot fail in the engine.
"""

import itertools
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pkgutil import resolve_name
from typing import Any, cast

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
from core.errors import RequestError, UsageError, context_overflow
from core.grammar.compiler import Compiler, Constraint
from core.media.attachments import Attachment, MediaReader
from core.messages import Media, Request, Vocabulary
from core.messages.sampling_params import MAX_STOP_AND_END_TOKENS, SamplingParams
from core.plan import Plan
from core.text.adapters import AdapterNames
from core.text.embedding import EmbeddingFrontend, PooledText
from core.text.generation import Generation
from core.text.priorities import Priorities
from core.text.tokenizer import Tokenizer

_PIECE = 2**16
_ROOMY_CHARACTERS_PER_TOKEN = 8
_NO_TOKENIZER = "this needs a tokenizer, and the model was started with --skip-tokenizer-init"


class TextSettings(Priorities, frozen=True, kw_only=True):
    """The flags that say how requests are prepared. They are not in the plan: the engine never needs them."""

    tokenizer_path: str | None = None
    skip_tokenizer_init: bool = False
    chat_template: str | None = None
    tool_call_parser: str = AUTO
    reasoning_parser: str = AUTO
    sampling_defaults: str = "model"
    default_chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    allow_auto_truncate: bool = False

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
    priority: int | None = None
    adapter: int = 0
    """The id of the LoRA adapter to answer with, or 0 for the base model."""

    def cut(self, length: int) -> "Prompt":
        """Return the first `length` tokens, or fewer if the cut would fall within an image or audio clip."""
        length = min([length, *(each.start for each in self.media if each.stop > length)])
        media = tuple(each for each in self.media if each.stop <= length)
        return msgspec.structs.replace(self, tokens=self.tokens[:length], media=media)


class Frontend:
    """Turns text and conversations into validated engine requests for one model."""

    def __init__(self, plan: Plan, settings: TextSettings, chat_formats: Sequence[ChatFormat] = ()) -> None:
        """`chat_formats` are the installed tool-call and reasoning formats. Without any, chats cannot have tools."""
        self.context_length = plan.context_length
        self._settings = settings
        self._vocab_size = plan.model.vocab_size
        self._tokenizer = None if settings.skip_tokenizer_init else _load_tokenizer(plan, settings.tokenizer_path)
        self._eos_tokens = generation_config.eos_tokens(plan.weights.source, plan.model.config)
        if self._tokenizer and self._tokenizer.eos_token is not None:
            self._eos_tokens.add(self._tokenizer.eos_token)
        self.chat_defaults = (
            generation_config.sampling_defaults(plan.weights.source) if settings.sampling_defaults == "model" else {}
        )
        render = _renderer(plan, self._tokenizer, settings)
        self._render = _with_defaults(render, settings.default_chat_template_kwargs)
        self.dialect = find_dialect(render, chat_formats, settings.tool_call_parser, settings.reasoning_parser)
        if self._tokenizer and self.dialect.tool_format:
            self._eos_tokens |= self._tokenizer.special_within(self.dialect.tool_format.stop_markers)
        self._marker_tokens = self._tokenizer.special_within(self.dialect.markers) if self._tokenizer else frozenset()
        """Special tokens that must appear in the text, because reasoning parsers, tool parsers and grammars use them.
        """
        self._compiler = Compiler()
        self._vocabulary_lock = threading.Lock()
        """A lock that keeps a burst of first requests from each building the vocabulary."""
        takes_snapshots = plan.kv.state and plan.kv.state.track_interval
        self._separators = self._tokenizer.special if self._tokenizer and takes_snapshots else frozenset()
        """The tokens that may separate a chat's messages. Only a model that takes snapshots needs to know them."""
        self._media = MediaReader(plan)
        self.adapters = AdapterNames(plan.lora)
        self._ids = itertools.count()
        self._embedding = None
        if pooling := plan.model.pooling:
            truncates = settings.allow_auto_truncate
            self._embedding = EmbeddingFrontend(plan, pooling, lambda: self.tokenizer, self._ids, truncates)

    @property
    def embedding(self) -> EmbeddingFrontend:
        """The frontend for embeddings and reranking. Raises `RequestError` if the model generates instead."""
        if self._embedding is None:
            raise RequestError("this model generates text; for embeddings or reranking, start it with --is-embedding")
        return self._embedding

    def check_generates(self) -> None:
        """Raise a `RequestError` if the model is an embedding model or a cross-encoder."""
        if self._embedding and self._embedding.pooling.scores:
            raise RequestError("this model is a cross-encoder, and does not generate; use /v1/rerank or Engine.rerank")
        if self._embedding:
            raise RequestError("this is an embedding model, and does not generate; use /v1/embeddings or Engine.embed")

    def pooled(self, requests: Iterable[Request], priority: int | None) -> list[PooledText]:
        """Give the requests that `embedding` has made their priority, and return what waits for each one's vector."""
        scheduled, _ = self._settings.scheduled(priority)
        return [PooledText(msgspec.structs.replace(each, priority=scheduled)) for each in requests]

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

    def encode(self, text: str, add_special_tokens: bool = True, *, whole: bool = False) -> list[int]:
        """Tokenize a prompt.

        A text far longer than the context is rejected after its first pieces, or cut there if truncation is allowed,
        because tokenizing all of it could take a minute. With `whole` it is never cut, as counting tokens requires.
        """
        if len(text) > max(_PIECE, _ROOMY_CHARACTERS_PER_TOKEN * self.context_length):
            pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
            counts = itertools.accumulate(len(self.tokenizer.encode(piece, False)) for piece in pieces)
            # Splitting the text adds tokens, but comes nowhere near doubling them.
            if enough := next((n for n, count in enumerate(counts, 1) if count > 2 * self.context_length), None):
                if whole or not self._settings.allow_auto_truncate:
                    excess = f"the prompt has {len(text):,} characters, far more than fit"
                    raise context_overflow(self.context_length, excess)
                text = text[: enough * _PIECE]
        return self.tokenizer.encode(text, add_special_tokens)

    def chat(self, conversation: Conversation, *, whole: bool = False) -> tuple[Prompt, Turn]:
        """Render and tokenize a conversation. `whole` is as for `encode`.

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
        # The chat template adds the special tokens.
        tokenize = partial(self.encode, add_special_tokens=False, whole=whole)
        tokens, media = self._media.encode(turn.prompt, attachments, tokenize, tokenizer.token_text)
        return Prompt(tokens, media, is_chat=True), turn

    def compile(self, constraint: Constraint) -> tuple[str, Vocabulary]:
        """Compile a constraint, which can take seconds.

        Returns the grammar, and the vocabulary that the engine must receive before any request uses a grammar.
        """
        with self._vocabulary_lock:
            vocabulary = self._vocabulary
        return self._compiler.compile(constraint), vocabulary

    def cached_grammar(self, constraint: Constraint) -> tuple[str, Vocabulary] | None:
        """Return what `compile` would, if that is known without any work, or else None."""
        grammar = self._compiler.cached(constraint)
        return (grammar, self._vocabulary) if grammar else None

    def stop_compiling(self) -> None:
        """Make running and future grammar compilations fail, so that the process can exit."""
        self._compiler.close()

    def start(self, prompt: Prompt, params: SamplingParams, grammar: str | None = None) -> Generation:
        """Validate a prompt and its parameters against the model, and return a `Generation` with its engine request."""
        prompt, max_tokens = self._fitted(prompt, params)
        if not prompt.tokens:
            raise RequestError("the prompt is empty", "prompt")
        self.check_tokens(prompt.tokens, "prompt")
        self.check_tokens(params.logit_bias, "logit_bias")
        self.check_tokens(params.stop_token_ids, "stop_token_ids")
        if params.stop and self._tokenizer is None:
            raise RequestError("stop strings need a tokenizer; use stop_token_ids", "stop")
        ends = () if params.ignore_eos and not grammar else self._eos_tokens
        stop_tokens = sorted({*params.stop_token_ids, *ends})
        if params.min_tokens and len(stop_tokens) > MAX_STOP_AND_END_TOKENS:
            raise RequestError(f"min_tokens can hold off at most {MAX_STOP_AND_END_TOKENS} stop tokens", "min_tokens")
        priority, preempts_below = self._settings.scheduled(prompt.priority)
        request = Request(
            id=next(self._ids),
            prompt=list(prompt.tokens),
            params=params,
            max_tokens=max(max_tokens, 1),
            stop_tokens=stop_tokens,
            grammar=grammar,
            media=prompt.media,
            cache_salt=prompt.cache_salt,
            adapter=prompt.adapter,
            priority=priority,
            preempts_below=preempts_below,
            message_boundaries=_run_starts(prompt.tokens, self._separators) if self._separators else (),
        )
        return Generation(request, self._tokenizer, self._marker_tokens if grammar or prompt.is_chat else frozenset())

    def _fitted(self, prompt: Prompt, params: SamplingParams) -> tuple[Prompt, int]:
        """Return the prompt and the most tokens to generate. If they overflow the context, truncate them or raise."""
        least = 0 if params.max_tokens == 0 else max(params.min_tokens, 1)
        if self._settings.allow_auto_truncate and least < self.context_length:
            prompt, needed = prompt.cut(self.context_length - least), least
        else:
            needed = least if params.max_tokens is None else params.max_tokens
        if (room := self.context_length - len(prompt.tokens)) < needed:
            reply = f" and the reply needs {needed} more" if room >= 0 else ""
            raise context_overflow(self.context_length, f"the prompt has {len(prompt.tokens)} tokens{reply}")
        return prompt, room if params.max_tokens is None else min(params.max_tokens, room)

    def check_tokens(self, tokens: Iterable[int], param: str) -> None:
        """Raise a `RequestError` for the field `param` if any token id is outside the vocabulary."""
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._vocab_size:
                raise RequestError(f"{param} has the token id {token}; ids run from 0 to {self._vocab_size - 1}", param)


def _run_starts(tokens: Sequence[int], wanted: frozenset[int]) -> tuple[int, ...]:
    """Return the positions of the wanted tokens. Of a run of one token, as an image has, only the first counts."""
    found = itertools.compress(itertools.count(), map(wanted.__contains__, tokens))
    return tuple(each for each in found if not each or tokens[each] != tokens[each - 1])


def _load_tokenizer(plan: Plan, path: str | None) -> Tokenizer:
    return Tokenizer(locate_tokenizer(plan.weights.source, path).folder)


def _renderer(plan: Plan, tokenizer: Tokenizer | None, settings: TextSettings) -> Render:
    """Choose how chats are rendered: by `--chat-template`, the model's template, or the model's own renderer."""
    if tokenizer is None:
        return _refuse
    if settings.chat_template is not None:
        render = partial(tokenizer.render_chat, template=read_template(settings.chat_template))
        try:
            render([{"role": "user", "content": "Hi"}], None, {})
        except RequestError as error:
            raise UsageError(f"--chat-template {settings.chat_template} does not work: {error.__cause__}") from error
        return render
    if plan.model.chat_renderer and not tokenizer.has_chat_template:
        return cast(Render, resolve_name(plan.model.chat_renderer))
    is_v32 = plan.model.config.get("model_type") == "deepseek_v32" or settings.tool_call_parser == "deepseekv32"
    return deepseek_v32.render if is_v32 and not tokenizer.has_chat_template else tokenizer.render_chat


def _with_defaults(render: Render, defaults: Mapping[str, Any]) -> Render:
    """Give a renderer the variables of `--default-chat-template-kwargs`, which a request's own override."""
    if not defaults:
        return render
    try:
        render([{"role": "user", "content": "Hi"}], None, defaults)
    except RequestError as error:
        raise UsageError(f"--default-chat-template-kwargs does not work: {error}") from error
    return lambda messages, tools, variables, opens=True: render(messages, tools, {**defaults, **variables}, opens)


def _refuse(*_: object) -> str:
    raise RequestError(_NO_TOKENIZER)
