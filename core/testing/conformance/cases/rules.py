"""For each kind of backend, the rules by which trait values become cases. `KindSpec.rules` names them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from core.testing.conformance.cases import shapes
from core.testing.conformance.cases.machine import Machine
from core.testing.conformance.cases.traits import (
    PUBLISHED,
    PUBLISHED_BLOCK_SPARSE,
    PUBLISHED_COMPRESSED,
    PUBLISHED_MLA,
    PUBLISHED_RECURRENT,
)

Values = Mapping[str, Any]
_PUBLISHED_ATTENTION = {"gqa": PUBLISHED, "compressed": PUBLISHED_COMPRESSED, "block_sparse": PUBLISHED_BLOCK_SPARSE}


@dataclass(frozen=True, slots=True)
class CaseRules:
    """What the design of cases must know about one kind of need."""

    is_possible: Callable[[Any, Machine], bool]
    """Whether a need's fields are consistent with each other, so that a layer could have it."""
    published: Callable[[Values], Mapping[str, int]] = lambda values: PUBLISHED
    """The sizes of published models that go with a case's other values."""
    parameters: Callable[[Values], Values] = lambda values: {}
    """The fields that are not traits. None has its usual value, so that a kernel which assumes that value fails."""
    samples: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The typical and awkward values of the traits in which this kind differs from others with a trait of that name."""


LINEAR = CaseRules(shapes.linear_is_possible)
MOE = CaseRules(shapes.moe_is_possible, parameters=lambda values: {"routed_scale": 1.5})
ATTENTION = CaseRules(
    shapes.attention_is_possible,
    published=lambda values: _PUBLISHED_ATTENTION.get(values["variant"], PUBLISHED_MLA),
    parameters=lambda values: {"scale": 0.8 * max(values["head_dim"], 1) ** -0.5},
)
RECURRENT = CaseRules(
    shapes.recurrent_is_possible,
    published=lambda values: PUBLISHED_RECURRENT[values["variant"]],
    # An epsilon shows only if it is near the mean square that it is added to.
    parameters=lambda values: {"norm_eps": 2e-4 if values["variant"] == "gated_delta" else 0.1},
    samples={"group_size": (2, 1, 3), "draft_tokens": (4, 1, 7)},
)
DISPATCH = CaseRules(shapes.dispatch_is_possible, samples={"ep_size": (4, 1, 3), "top_k": (2, 1, 5), "nodes": (1, 2)})
LORA = CaseRules(
    shapes.lora_is_possible,
    parameters=lambda values: {"part_rows": shapes.lora_part_rows(values["rows"], values["parts"])},
)
SPECULATIVE = CaseRules(shapes.speculation_is_possible, published=lambda values: {}, samples={"top_k": (1, 3)})
