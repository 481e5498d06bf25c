"""`SamplingParams`: how one request's tokens are sampled, and when generation stops.

A new field is declared and checked here. `core.engine.sampling.sampler` uploads it, and `core.ops` applies it.
"""

import copy
import json
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from msgspec import Struct, field
from msgspec.structs import force_setattr

from core.errors import RequestError

MAX_TOP_LOGPROBS = 100
MAX_LOGIT_BIASES = 2**15
MAX_STOP_TOKENS = 64
MAX_STOP_AND_END_TOKENS = 128
"""How many stop tokens and EOS tokens `min_tokens` can hold off."""
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_GRAMMAR_LENGTH = 2**19
GRAMMAR_FIELDS = ("json_schema", "regex", "ebnf")

_INT32_MAX = 2**31 - 1
# A lower temperature is treated as greedy: dividing by it would only lose precision.
_LEAST_TEMPERATURE = 1e-5
RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 0, _INT32_MAX),
    "min_tokens": (int, 0, _INT32_MAX),
    "temperature": (float, 0, 100),
    "top_k": (int, -1, _INT32_MAX),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "frequency_penalty": (float, -2, 2),
    "presence_penalty": (float, -2, 2),
    "repetition_penalty": (float, 0.01, 100),
    "seed": (int, -(2**63), 2**64 - 1),
    "logprobs": (int, 0, MAX_TOP_LOGPROBS),
    "prompt_logprobs_from": (int, 0, _INT32_MAX),
}
_OPTIONAL = frozenset({"max_tokens", "seed", "logprobs", "prompt_logprobs_from"})


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The sampling parameters of one request. A value outside its range raises `RequestError`.

    Penalties and biases apply first, then the temperature. A token may be sampled if it passes `top_k`, `top_p` and
    `min_p`, each applied to the whole distribution. By default, logprobs are those of the unchanged logits.
    """

    max_tokens: int | None = None
    """The most tokens to generate. None allows as many as fit in the context."""
    temperature: float = 1.0
    top_k: int = -1
    """Sample only from this many of the likeliest tokens. -1 and 0 keep every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    """Penalizes tokens that have occurred. Unlike the other two penalties, it also counts the prompt's tokens."""
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    keep_stop: bool = False
    """Leave the stop string, or the stop token's text, in the output."""
    logprobs: int | None = None
    """If set, report each generated token's logprob, with this many top logprobs."""
    prompt_logprobs_from: int | None = None
    """If set, report logprobs for the prompt's tokens too, from this position on."""
    json_schema: str | dict[str, Any] | None = None
    """A JSON schema that the output must follow. Give at most one of `json_schema`, `regex` and `ebnf`."""
    regex: str | None = None
    """A regular expression that the output must match."""
    ebnf: str | None = None
    """A grammar that the output must follow. All three constraints end the request, whatever `ignore_eos` says."""
    min_tokens: int = 0
    """Generate this many tokens before any EOS token, stop token or stop string, unless a grammar allows no more."""
    logprobs_follow_temperature: bool = False
    """Divide the logits by the temperature for the generated tokens' logprobs, unless sampling is greedy."""

    def __post_init__(self) -> None:
        for name, limits in RANGES.items():
            value = getattr(self, name)
            if value is not None or name not in _OPTIONAL:
                force_setattr(self, name, _checked(name, value, *limits))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            message = f"min_tokens is {self.min_tokens}, but at most {self.max_tokens} tokens may be generated"
            raise RequestError(message, "min_tokens")
        if not isinstance(self.logit_bias, Mapping):
            raise RequestError("logit_bias must map token ids to numbers", "logit_bias")
        if len(self.logit_bias) > MAX_LOGIT_BIASES:
            raise RequestError(f"logit_bias takes at most {MAX_LOGIT_BIASES:,} entries", "logit_bias")
        biases = [_checked("logit_bias", bias, float, -100, 100) for bias in self.logit_bias.values()]
        force_setattr(self, "logit_bias", dict(zip(token_ids(self.logit_bias, "logit_bias"), biases, strict=True)))
        force_setattr(self, "stop_token_ids", tuple(token_ids(self.stop_token_ids, "stop_token_ids")))
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if not (isinstance(stops, Sequence) and all(issubclass(kind, str) for kind in set(map(type, stops)))):
            raise RequestError("stop must be a string or a list of strings", "stop")
        force_setattr(self, "stop", tuple(filter(None, stops)))
        if len(self.stop) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_LENGTH for stop in self.stop):
            limits_text = f"{MAX_STOP_STRINGS} strings of at most {MAX_STOP_LENGTH} characters"
            raise RequestError(f"stop takes at most {limits_text}", "stop")
        if len(self.stop_token_ids) > MAX_STOP_TOKENS:
            raise RequestError(f"at most {MAX_STOP_TOKENS} stop tokens are allowed", "stop_token_ids")
        for name in GRAMMAR_FIELDS:
            force_setattr(self, name, _grammar_text(name, getattr(self, name)))
        if len(given := [name for name in GRAMMAR_FIELDS if getattr(self, name)]) > 1:
            raise RequestError(f"{' and '.join(given)} cannot be combined; give one of them", given[0])

    def varied(self, **numbers: int) -> "SamplingParams":
        """Return a copy with some numeric fields changed, for another sequence of a batch.

        Only those fields are checked, since checking the logit biases again could take longer than the request.
        """
        other = copy.copy(self)
        for name, value in numbers.items():
            force_setattr(other, name, _checked(name, value, *RANGES[name]))
        return other

    @property
    def grammar(self) -> tuple[str, str] | None:
        """The name and value of the field that constrains the output, or None if there is none."""
        return next(((name, text) for name in GRAMMAR_FIELDS if (text := getattr(self, name))), None)

    @property
    def greedy(self) -> bool:
        """Whether the likeliest token is always taken."""
        return self.temperature < _LEAST_TEMPERATURE or self.top_k == 1 or self.top_p == 0

    @property
    def penalized(self) -> bool:
        """Whether any frequency, presence or repetition penalty is in effect."""
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)


def for_sample(params: SamplingParams, index: int) -> SamplingParams:
    """Return the parameters of one of a prompt's samples. With one seed all would be equal, so each gets the next."""
    return params if params.seed is None else params.varied(seed=(params.seed + index) % 2**63)


def token_ids(given: object, name: str) -> list[int]:
    """Convert the field `name` to a list of plain ints. The vocabulary's range is checked when a request starts."""
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        to_list = getattr(given, "tolist", None)  # An array or a tensor.
        tokens = to_list() if to_list else list(given)
        if isinstance(tokens, list) and all(_is_a(int, kind) for kind in set(map(type, tokens))):
            return list(map(int, tokens))
    raise RequestError(f"{name} must hold token ids, as whole numbers", name)


def _grammar_text(name: str, given: object) -> str | None:
    if name == "json_schema" and isinstance(given, dict):
        try:
            given = json.dumps(given, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"json_schema is not JSON: {error}", name) from error
    if not isinstance(given, str | None):
        raise RequestError(f"{name} must be a string, not {type(given).__name__}", name)
    if given and len(given) > MAX_GRAMMAR_LENGTH:
        raise RequestError(f"{name} has {len(given):,} characters; at most {MAX_GRAMMAR_LENGTH:,} are allowed", name)
    return given or None


def _is_a(kind: type, given: type) -> bool:
    return given is not bool and issubclass(given, Integral if kind is int else Real)


def _checked(name: str, value: Any, kind: type, low: float, high: float) -> object:
    if not (_is_a(kind, type(value)) and low <= value <= high):
        noun = "a whole number" if kind is int else "a number"
        raise RequestError(f"{name} must be {noun} from {low} to {high}, not {value!r}", name)
    return kind(value)
