"""Turns a request's generated tokens into `Output`: detokenizes them, and applies stop strings."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from core.api.aliases import former_fields
from core.messages import Details, FinishReason, Logprob, Request
from core.text.detokenizer import Detokenizer
from core.text.tokenizer import Tokenizer


@former_fields(accepted_guesses="accepted_draft_tokens")
@dataclass(slots=True)
class Output:
    """The output of one request.

    From `Engine.generate`, it holds the whole completion. From `Engine.stream`, the text, token ids and logprobs are
    only those that are new since the previous `Output`. The counts are always totals for the request so far.
    """

    text: str = ""
    """The generated text, without the stop string or stop token unless `keep_stop` is set.

    Empty if there is no tokenizer.
    """
    token_ids: list[int] = field(default_factory=list)
    """The generated token ids, including the token that stopped the request."""
    logprobs: list[Logprob] = field(default_factory=list)
    """One entry for each of `token_ids`, if `SamplingParams.logprobs` is set.

    An entry has the `token`, its logprob as `value`, and the top logprobs as `top`, a list of (token id, logprob)
    pairs.
    """
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    """Entries like those of `logprobs` for the prompt's tokens, from `SamplingParams.prompt_logprobs_from` on.

    The `value` of the prompt's first token is None, because nothing predicts it.
    """
    finish_reason: FinishReason | None = None
    """Why the request ended, or None while it is running.

    It is `"stop"` for an EOS token, stop token or stop string, `"length"` for `max_tokens` or a full context, and
    `"abort"` if it was aborted.
    """
    matched_stop: str | int | None = None
    """The stop string, or the id of the stop or EOS token, that ended the request. Otherwise None."""
    failure: str | None = None
    """Why the engine aborted the request, if it did: the grammar was too complex, or the logits were not finite."""
    prompt_tokens: int = 0
    """The number of tokens in the prompt, cached or not."""
    completion_tokens: int = 0
    """The number of tokens generated so far."""
    cached_tokens: int = 0
    """The number of prompt tokens that were found in the prefix cache."""
    preemptions: int = 0
    """How many times the request was preempted (retracted, in SGLang's terms) to free KV cache memory."""
    decode_steps: int = 0
    """The number of decode steps that produced tokens for the request. Prefill steps are not counted."""
    accepted_draft_tokens: int = 0
    """The number of draft tokens accepted under speculative decoding: the tokens beyond one for each decode step.

    The mean accept length is `1 + accepted_draft_tokens / decode_steps`. `accepted_guesses` is an older name for this
    field.
    """
    weight_version: str | None = field(default=None, compare=False)
    """The version of the weights that computed the latest tokens, or None if the request has not run."""
    message: dict[str, Any] | None = field(default=None, compare=False)
    """For a chat, the reply as an assistant's message in OpenAI's format, ready to append to the conversation.

    It has `content`, and `reasoning_content` and `tool_calls` if there are any. In a stream, only the last has it.
    """
    proposed_draft_tokens: int = field(default=0, compare=False)
    """The number of draft tokens that were verified for the request, accepted or not."""


class Generation:
    """The frontend's state for one request: it receives tokens from the engine, and accumulates them as `Output`."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None, shown: frozenset[int] = frozenset()) -> None:
        """`shown` holds special tokens that stay in the text even under `skip_special_tokens`."""
        self.request = request
        self.finished = False
        self.on_take: Callable[[Output], None] | None = None
        """Sees each `Output` before `take` returns it, and may add to it."""
        self._params = params = request.params
        skipped = tokenizer.special if tokenizer and params.skip_special_tokens else frozenset()
        self.skipped = skipped - shown if shown else skipped
        """The tokens that are left out of the text."""
        self._detokenizer = tokenizer and Detokenizer(tokenizer, request.prompt, self.skipped)
        self._held = ""
        """Text that is held back because it may be the start of a stop string."""
        self._output = Output(prompt_tokens=len(request.prompt))
        if params.prompt_logprobs_from == 0:
            self._output.prompt_logprobs.append(Logprob(request.prompt[0], None, []))

    @property
    def has_new_output(self) -> bool:
        """Whether `take` would return new tokens or a finish reason."""
        return bool(self._output.token_ids or self._output.finish_reason)

    @property
    def totals(self) -> Output:
        """An `Output` with the request's counts so far, and no text, tokens or logprobs."""
        output = self._output
        return Output(
            prompt_tokens=output.prompt_tokens,
            completion_tokens=output.completion_tokens,
            cached_tokens=output.cached_tokens,
            preemptions=output.preemptions,
            decode_steps=output.decode_steps,
            accepted_draft_tokens=output.accepted_draft_tokens,
            weight_version=output.weight_version,
            proposed_draft_tokens=output.proposed_draft_tokens,
        )

    def add(
        self, tokens: list[int], details: Details | None, weight_version: str | None = None, draft_tokens: int = 0
    ) -> None:
        """Add the tokens and details of one engine step. `draft_tokens` is that of its `StepOutput`.

        If this finishes the request while `details` has no finish reason, as on a stop string, the caller must abort
        the request in the engine.
        """
        output, reason = self._output, details.finish_reason if details else None
        output.weight_version = weight_version
        if details:
            output.failure = details.failure
            output.prompt_logprobs += details.prompt_logprobs
            output.cached_tokens = max(output.cached_tokens, details.cached_tokens)
            output.preemptions = max(output.preemptions, details.preemptions)
        if self._params.max_tokens == 0 and tokens:
            self.finish("length")  # Discard the token: the engine sampled it only because every step produces one.
            return
        if tokens and not (details and details.prefilled):
            output.decode_steps += 1
            output.proposed_draft_tokens += draft_tokens
        for index, token in enumerate(tokens):
            output.accepted_draft_tokens += index > 0
            output.token_ids.append(token)
            output.completion_tokens += 1
            if details and details.logprobs:
                output.logprobs.append(details.logprobs[index])
            is_stop = reason == "stop" and index == len(tokens) - 1
            if is_stop:
                output.matched_stop = token
            if self._detokenizer and (self._params.keep_stop or not is_stop):
                self._add_text(self._detokenizer.add(token))
            if self.finished:
                return
        if reason:
            self.finish(reason)

    def finish(self, reason: FinishReason) -> None:
        """Flush the held-back text and end the request with `reason`, unless that text completes a stop string."""
        if self._detokenizer:
            self._add_text(self._detokenizer.rest())
        if not self.finished:
            self._output.text += self._held
            self._output.finish_reason, self.finished = reason, True

    def take(self) -> Output:
        """Return the output accumulated since the previous call."""
        taken, self._output = self._output, self.totals
        if self.on_take:
            self.on_take(taken)
        return taken

    def _add_text(self, piece: str) -> None:
        output, stops = self._output, self._params.stop
        if not stops or output.completion_tokens <= self._params.min_tokens:
            output.text += piece
            return
        text = self._held + piece
        if found := [(start + len(stop), start, stop) for stop in stops if (start := text.find(stop)) >= 0]:
            # The stop string that ends first wins, as it would if the text arrived one character at a time.
            end, start, output.matched_stop = min(found)
            output.text += text[: end if self._params.keep_stop else start]
            output.finish_reason, self.finished = "stop", True
            return
        safe = next((i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in stops)), len(text))
        output.text += text[:safe]
        self._held = text[safe:]
