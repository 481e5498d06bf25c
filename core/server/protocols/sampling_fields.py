"""The sampling fields that all generation routes parse from a request.

A field of `SamplingFields` is passed to the `SamplingParams` field of the same name, which checks its range
(`core.messages.sampling_params`). Fields that the routes name differently, such as `max_tokens` and `seed`, are mapped
in `openai.common.Body.sampling` and `generate.GenerateBody.params`.

To add a field, declare it here and in `SamplingParams`, and remove it from the routes' `UNIMPLEMENTED` tables if it is
listed there. Sampling itself is in `core.engine.sampling`.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from core.messages.sampling_params import SamplingParams
from core.server.client.limits import MAX_CHOICES

Priority = Annotated[int, Meta(ge=-(2**63) + 1, le=2**63 - 1)]


class SamplingFields(Struct, kw_only=True):
    """The sampling fields that have the same name in OpenAI's routes and in SGLang's `/generate`."""

    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop: str | list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    """Has no effect, as with any of transformers' fast tokenizers: spaces are never added."""
    no_stop_trim: bool = False
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None

    def keywords(self) -> dict[str, Any]:
        """Return the fields that `SamplingParams` has under the same name, as keyword arguments for it."""
        return {name: getattr(self, name) for name in _NAMED_ALIKE}


_NAMED_ALIKE = set(SamplingFields.__struct_fields__) & set(SamplingParams.__struct_fields__)
