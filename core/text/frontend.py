"""One request on its way in: checked against the model, so that nothing can fail in the engine."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from core.checkpoint.config import read_json
from core.checkpoint.source import locate
from core.errors import CheckpointError, RequestError
from core.messages import Request
from core.plan import Plan
from core.sampling import SamplingParams
from core.text.generation import Generation
from core.text.tokenizer import TOKENIZER_FILES, Tokenizer


class Frontend:
    def __init__(self, plan: Plan, tokenizer_path: str | None, skip_tokenizer: bool) -> None:
        self.context_length = plan.context_length
        self._vocab_size = plan.model.vocab_size
        self._tokenizer = None if skip_tokenizer else _load_tokenizer(plan, tokenizer_path)
        self._eos_tokens = _configured_eos_tokens(plan)
        if self._tokenizer and self._tokenizer.eos_token is not None:
            self._eos_tokens.add(self._tokenizer.eos_token)
        self._ids = itertools.count()

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError("this needs a tokenizer, and the model was started with --skip-tokenizer-init")
        return self._tokenizer

    def start(self, prompt: Sequence[int], params: SamplingParams) -> Generation:
        if not prompt:
            raise RequestError("the prompt is empty", "prompt")
        room = self.context_length - len(prompt)
        if room < (1 if params.max_tokens is None else params.max_tokens):
            asked = f" and {params.max_tokens} more were asked for" if params.max_tokens and room >= 0 else ""
            message = f"the prompt has {len(prompt)} tokens{asked}, but the context holds {self.context_length}"
            raise RequestError(message + " with the reply", "prompt")
        self.check_tokens(prompt, "prompt")
        self.check_tokens(params.logit_bias, "logit_bias")
        self.check_tokens(params.stop_token_ids, "stop_token_ids")
        if params.stop and self._tokenizer is None:
            raise RequestError("stop strings need a tokenizer; use stop_token_ids", "stop")
        request = Request(
            id=next(self._ids),
            prompt=list(prompt),
            params=params,
            max_tokens=room if params.max_tokens is None else max(params.max_tokens, 1),
            stop_tokens=sorted({*params.stop_token_ids, *(() if params.ignore_eos else self._eos_tokens)}),
        )
        return Generation(request, self._tokenizer)

    def check_tokens(self, tokens: Iterable[int], param: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._vocab_size:
                raise RequestError(f"{param} has the token id {token}; ids run from 0 to {self._vocab_size - 1}", param)


def _load_tokenizer(plan: Plan, path: str | None) -> Tokenizer:
    source = plan.weights.source
    name, revision = (path, None) if path else (source.repo or source.folder, source.revision)
    return Tokenizer(locate(name, TOKENIZER_FILES, revision, source.cache_dir).folder)


def _configured_eos_tokens(plan: Plan) -> set[int]:
    path = Path(plan.weights.source.folder, "generation_config.json")
    configs = {"config.json": plan.model.config, path.name: read_json(path) if path.exists() else {}}
    tokens: set[int] = set()
    for name, config in configs.items():
        try:
            given = msgspec.convert(config.get("eos_token_id"), int | list[int] | None)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"{name}: eos_token_id is invalid: {error}") from error
        tokens.update([given] if isinstance(given, int) else given or [])
    return tokens
