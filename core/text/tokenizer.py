"""A wrapper around the model's Hugging Face tokenizer and chat template."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from core.errors import RequestError
from core.text.loading import load_pretrained
from core.text.pieces import split_between_tokens
from core.utils.cancellation import check_cancelled

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_IN_PIECES_FROM = 2**19


@dataclass(frozen=True, slots=True)
class Frame:
    """The special tokens that a tokenizer adds to one text, or to a pair."""

    pieces: list[list[int]]
    """The tokens before the first text, and those after each text."""
    second_segment: int | None
    """How many tokens after the end of the first text the token type becomes 1. None if the model is given no types."""


class Tokenizer:
    """A model's tokenizer and chat template, loaded from a folder. It is safe to use from several threads."""

    def __init__(self, folder: str) -> None:
        self._pretrained = load_pretrained(Path(folder))
        self._backend = self._pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._byte_level = "ByteLevel" in repr(self._backend.decoder)
        added = self._backend.get_added_tokens_decoder()
        self._added = {token: each.content for token, each in added.items()}
        self.special = frozenset(token for token, each in added.items() if each.special)
        # Template variables may not have these names, which transformers would take as its own arguments:
        # `chat_template`, for example, would replace the template.
        arguments = inspect.signature(self._pretrained.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"}
        self.eos_token: int | None = self._pretrained.eos_token_id
        self.has_chat_template = bool(self._pretrained.chat_template)
        self._bos = [token for token in self._backend.encode("a").ids[:1] if token in self.special]
        """The BOS token that the tokenizer prepends to a text, as a list that is empty if there is none."""
        self.frame = cache(self._frame)
        self.token_bytes = cache(self._token_bytes)
        self.token_text = cache(self._token_text)
        """Both are cached, because a response may name millions of tokens in its logprobs."""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the text has half of a surrogate pair at character {error.start}") from error
        if len(text) < _IN_PIECES_FROM or not self._framing:
            tokens = self._encode_at_once(text, add_special_tokens)
        else:
            before, after = self._framing if add_special_tokens else ([], [])
            tokens = list(before)
            for piece in split_between_tokens(text, self._encode_at_once):
                tokens += self._encode_at_once(piece)
            tokens += after
        # Avoid a double BOS: a prompt that the client rendered from the chat template already has one.
        return tokens[1:] if add_special_tokens and self._bos and tokens[:2] == self._bos * 2 else tokens

    def encode_batch(self, texts: Sequence[str], param: str) -> list[list[int]]:
        """Tokenize texts without special tokens, on several cores. An error names the request's field `param`."""
        check_cancelled()
        try:
            return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        except (TypeError, UnicodeEncodeError) as error:
            raise RequestError(f"{param} has half of a surrogate pair", param) from error

    def _frame(self, texts: int) -> Frame:
        """Find the special tokens around one text, or a pair of them, by tokenizing a sample."""
        sample = self._backend.encode(*["a"] * texts)
        owners = sample.sequence_ids
        if not set(owners) >= set(range(texts)):
            raise RequestError("this model's tokenizer gives no token for a plain letter")
        starts = [owners.index(text) for text in range(texts)]
        stops = [start + owners.count(text) for text, start in enumerate(starts)]
        pieces = [sample.ids[start:stop] for start, stop in zip([0, *stops], [*starts, None], strict=True)]
        has_types = "token_type_ids" in self._pretrained.model_input_names and 1 in sample.type_ids
        return Frame(pieces, sample.type_ids.index(1) - stops[0] if has_types else None)

    def _encode_at_once(self, text: str, add_special_tokens: bool = False) -> list[int]:
        check_cancelled()
        # Unlike `encode`, the batch call releases the GIL.
        tokens: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return tokens

    @cached_property
    def _framing(self) -> tuple[list[int], list[int]] | None:
        """The special tokens that are added before and after a text, or None if they cannot be told from its own."""
        bare, framed = self._encode_at_once("a"), self._encode_at_once("a", add_special_tokens=True)
        starts = [start for start in range(len(framed)) if framed[start : start + len(bare)] == bare]
        return (framed[: starts[0]], framed[starts[0] + len(bare) :]) if bare and len(starts) == 1 else None

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Any] | None,
        variables: Mapping[str, Any],
        add_generation_prompt: bool = True,
        *,
        template: str | None = None,
    ) -> str:
        """Render messages and tools to a prompt, with `template` or else the model's chat template.

        transformers runs the template in Jinja's immutable sandbox.
        """
        if not (template or self.has_chat_template):
            hint = "it takes completions only, unless the server is given --chat-template"
            raise RequestError(f"this model has no chat template, so {hint}", "messages")
        if reserved := self._reserved & variables.keys():
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs")
        try:
            if any(each.get("content", "") is None for each in messages):
                # transformers would drop a null content, without which some templates write no tool calls.
                template = "{% set messages = with_nulls +%}" + self._pretrained.get_chat_template(template, tools)
                variables = {**variables, "with_nulls": list(messages)}
            text: str = self._pretrained.apply_chat_template(
                list(messages),
                tools,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **variables,
            )
        except Exception as error:
            raise RequestError(f"the chat template rejects this request: {error}", "messages") from error
        return text

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        text: str = self._backend.decode(tokens, skip_special_tokens)
        return text

    def decode_batch(self, batch: Sequence[Sequence[int]], skip_special_tokens: bool) -> list[str]:
        """Decode several token lists. Unlike `decode`, this releases the GIL, so other threads can run."""
        texts: list[str] = self._backend.decode_batch(batch, skip_special_tokens)
        return texts

    def has_text(self, token: int) -> bool:
        return self._backend.id_to_token(token) is not None

    def special_within(self, texts: Sequence[str]) -> frozenset[int]:
        """Return the ids of the special tokens whose text occurs in any of `texts`."""
        return frozenset(token for token in self.special if any(self._added[token] in text for text in texts))

    def _token_bytes(self, token: int) -> bytes:
        """Return the bytes that a token adds to the text, which may be only part of a UTF-8 character."""
        if token in self._added:
            return str(self._added[token]).encode()
        piece: str = self._backend.id_to_token(token) or ""  # A model's vocab size may exceed the tokenizer's.
        if self._byte_level:
            return b"".join(_byte_alphabet().get(character, character.encode()) for character in piece)
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def _token_text(self, token: int) -> str:
        """Return a token's text, as shown in logprobs.

        A token that is not valid UTF-8 is written in OpenAI's `bytes:` notation, so that different tokens stay
        distinct.
        """
        raw = self.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


@cache
def _byte_alphabet() -> dict[str, bytes]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}
