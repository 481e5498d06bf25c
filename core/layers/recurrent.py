"""The recurrent layer, for Gated DeltaNet and Mamba-2, which calls each phase's backend."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from core.api import Phase, RecurrentBatch, RecurrentInputs, RecurrentKernel, RecurrentState
from core.layers.batch import Batch, Span


@dataclass(frozen=True, slots=True)
class Recurrent:
    """A recurrent layer. Like attention, it runs between the pieces of a piecewise CUDA graph."""

    site: str
    kernels: Mapping[Phase | None, RecurrentKernel[Any]]
    weights: Mapping[Phase | None, Any]
    """The weights, in the form that each phase's kernel returned from `prepare`."""

    def __call__(self, inputs: RecurrentInputs, batch: Batch) -> Tensor:
        batch = batch.holding(self.site)
        state: RecurrentState = batch.caches[self.site]

        def run(span: Span, out: Tensor, *projected: Tensor) -> None:
            assert span.recurrent is not None
            phase = span.phase
            self.kernels[phase].run(self.weights[phase], RecurrentInputs(*projected), state, span.recurrent, out)

        beta = () if inputs.beta is None else (inputs.beta,)
        return batch.attend(run, inputs.z.shape[1:], inputs.conv_input, inputs.z, inputs.dt, *beta)


def commit(
    layers: Iterable[Recurrent], states: Mapping[str, RecurrentState], batch: RecurrentBatch[Tensor], accepted: Tensor
) -> None:
    """Advance every layer's state past the accepted tokens of the last verify pass. `states` is keyed by site."""
    served: dict[RecurrentKernel[Any], list[tuple[Any, RecurrentState]]] = {}
    for layer in layers:
        served.setdefault(layer.kernels["verify"], []).append((layer.weights["verify"], states[layer.site]))
    for kernel, own in served.items():
        kernel.commit(own, batch, accepted)
