"""One request on its way back: tokens become text, and stop strings end it."""

from dataclasses import dataclass, field

from core.api.aliases import former_fields
from core.messages import Details, FinishReason, Logprob, Request
from core.text.detokenizer import Detokenizer
from core.text.tokenizer import Tokenizer


@former_fields(accepted_guesses="accepted_draft_tokens")
@dataclass(slots=True)
class Output:
    """What a request has produced since it was last asked. The counts are totals."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    matched_stop: str | int | None = None
    failure: str | None = None
    """Why the engine aborted it: its grammar proved too complex, or its logits were not finite."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    decode_steps: int = 0
    accepted_draft_tokens: int = 0
    """Under speculation, the tokens that those steps gave beyond one each."""


class Generation:
    def __init__(self, request: Request, tokenizer: Tokenizer | None, shown: frozenset[int] = frozenset()) -> None:
        """The special tokens that are `shown` are never skipped."""
        self.request = request
        self.finished = False
        self._params = params = request.params
        skipped = tokenizer.special if tokenizer and params.skip_special_tokens else frozenset()
        self.skipped = skipped - shown if shown else skipped
        """The tokens that are left out of the text."""
        self._detokenizer = tokenizer and Detokenizer(tokenizer, request.prompt, self.skipped)
        self._held = ""
        """Text that may turn out to begin a stop string."""
        self._output = Output(prompt_tokens=len(request.prompt))
        if params.prompt_logprobs_from == 0:
            self._output.prompt_logprobs.append(Logprob(request.prompt[0], None, []))

    @property
    def has_news(self) -> bool:
        return bool(self._output.token_ids or self._output.finish_reason)

    @property
    def totals(self) -> Output:
        """The counts alone."""
        output = self._output
        return Output(
            prompt_tokens=output.prompt_tokens,
            completion_tokens=output.completion_tokens,
            cached_tokens=output.cached_tokens,
            preemptions=output.preemptions,
            decode_steps=output.decode_steps,
            accepted_draft_tokens=output.accepted_draft_tokens,
        )

    def add(self, tokens: list[int], details: Details | None) -> None:
        """Take in one step. If this finishes the request and the details do not, the engine must be told."""
        output, reason = self._output, details.finish_reason if details else None
        if details:
            output.failure = details.failure
            output.prompt_logprobs += details.prompt_logprobs
            output.cached_tokens = max(output.cached_tokens, details.cached_tokens)
            output.preemptions = max(output.preemptions, details.preemptions)
        if self._params.max_tokens == 0 and tokens:
            self.finish("length")  # The engine made a token only because a step cannot end without one.
            return
        output.decode_steps += bool(tokens) and not (details and details.prefilled)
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
        if self._detokenizer:
            self._add_text(self._detokenizer.rest())
        if not self.finished:
            self._output.text += self._held
            self._output.finish_reason, self.finished = reason, True

    def take(self) -> Output:
        taken, self._output = self._output, self.totals
        return taken

    def _add_text(self, piece: str) -> None:
        output, stops = self._output, self._params.stop
        if not stops:
            output.text += piece
            return
        text = self._held + piece
        if found := [(start + len(stop), start, stop) for stop in stops if (start := text.find(stop)) >= 0]:
            # The first to end wins, as it would if the text came a character at a time.
            end, start, output.matched_stop = min(found)
            output.text += text[: end if self._params.keep_stop else start]
            output.finish_reason, self.finished = "stop", True
            return
        safe = next((i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in stops)), len(text))
        output.text += text[:safe]
        self._held = text[safe:]
