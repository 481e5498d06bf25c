"""Builds a kernel with a candidate configuration for each token count, then checks and times it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import cycle, islice
from pkgutil import resolve_name
from typing import Any

import msgspec
import torch

from core.api import Choose, LinearNeed
from core.api.tuning import Knobs, choose_first
from core.engine.worker.build import build_context, kernel_context, select_device
from core.engine.worker.tuned import TunedChoices
from core.errors import CoreError
from core.kernel_checks import LinearCase, MoECase
from core.kernel_checks.timing import seconds_a_call
from core.plan import Binding, Plan, Tuned

_SECONDS = 0.02
_CALLS = 48
_MAX_TOKENS_IN_A_ROUND = 2**15
_MAX_OUTPUTS = 2**28
"""The limit on a GEMM's output elements, since a check uses about 20 bytes for each.

It excludes the LM head at a full prefill chunk, a size at which no step runs it.
"""


@dataclass(frozen=True, slots=True)
class Trial:
    """One kernel, with a candidate configuration for each token count of one shape."""

    plan: Plan
    binding: Binding
    choices: tuple[Tuned, ...]
    """The candidates to try, all for one shape. The kernel uses its first candidate for everything else."""

    def faults(self) -> list[str | None]:
        """Check each choice against the reference, and return its error message or None.

        This leaves the compiled kernels in the compiler's cache, and frees GPU memory for other processes.
        """
        found = self._faults()
        torch.cuda.empty_cache()
        return found

    def seconds(self) -> list[float]:
        """Return the time of one kernel call under each choice."""
        found = list(self._seconds())
        torch.cuda.empty_cache()
        return found

    @torch.inference_mode()
    def _faults(self) -> list[str | None]:
        case = self._case(self._kernel())
        return [_fault(case, each.tokens, self.plan.on_gpu) for each in self.choices]

    @torch.inference_mode()
    def _seconds(self) -> Iterator[float]:
        kernel = self._kernel()
        device, layers = kernel.context.device, [self._case(kernel) for _ in range(_copies(kernel))]
        for choice in self.choices:
            count = min(_CALLS, math.ceil(_MAX_TOKENS_IN_A_ROUND / choice.tokens))
            calls = [partial(each.run, *each.inputs(choice.tokens)) for each in islice(cycle(layers), count)]
            yield seconds_a_call(calls, device, _SECONDS, self.plan.on_gpu and self.binding.graph != "none")

    def _kernel(self) -> Any:
        return _kernel(self.plan, self.binding, partial(TunedChoices(self.choices).choose, self.binding.id))

    def _case(self, kernel: Any) -> LinearCase | MoECase:
        kind = LinearCase if isinstance(kernel.need, LinearNeed) else MoECase
        return kind(kernel, self.plan.format_of(self.binding), self.binding.activation_quant)


@torch.inference_mode()
def candidates_of(plan: Plan, binding: Binding) -> dict[str, list[list[Tuned]]]:
    """Return a binding's candidate configurations: for each shape, one list for each token count."""
    found: dict[str, list[list[Tuned]]] = {}

    def record(shape: str, tokens: int, candidates: Iterable[Knobs]) -> Knobs:
        listed = list(candidates)
        distinct = [each for index, each in enumerate(listed) if each not in listed[:index]]
        if len(distinct) > 1:
            found.setdefault(shape, []).append([_storable(binding, shape, tokens, each) for each in distinct])
        return choose_first(shape, tokens, distinct)

    most = _kernel(plan, binding, record).context.max_tokens
    if isinstance(binding.need, LinearNeed):
        most = min(most, _MAX_OUTPUTS // binding.need.rows)
    return {shape: [each for each in sizes if each[0].tokens <= most] for shape, sizes in found.items()}


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _storable(binding: Binding, shape: str, tokens: int, candidate: Any) -> Tuned:
    """Convert a candidate to a tuning table entry, or raise `CoreError`.

    One entry that could not be read back would make the whole table unusable.
    """
    try:
        fields = {"backend": binding.id, "shape": shape, "tokens": tokens, "knobs": asdict(candidate)}
        return msgspec.convert(fields, Tuned)
    except (TypeError, msgspec.ValidationError) as error:
        raise CoreError(f"{binding.id} lists {candidate!r}, not a dataclass of integers: {error}") from error


def _kernel(plan: Plan, binding: Binding, choose: Choose) -> Any:
    context = kernel_context(plan, binding, build_context(plan, select_device(plan, 0)), choose)
    return resolve_name(binding.factory)(binding.need, context)


def _fault(case: LinearCase | MoECase, tokens: int, on_gpu: bool) -> str | None:
    """Check a case at one token count, and return its error message or None.

    Running out of memory, which may not be this candidate's fault, is raised instead. So is a CUDA error that would
    break later candidates in this process.
    """
    try:
        case.check(tokens)
    except Exception as error:
        if "out of memory" in str(error) or "ALLOC_FAILED" in str(error):
            raise
        if on_gpu:
            torch.cuda.synchronize()
        return described(error)
    return None


def _copies(kernel: Any) -> int:
    """Return how many copies of the weights to rotate through, so that timings do not benefit from the L2 cache.

    In a model, other layers evict a matrix from L2 between its uses. MoE needs one copy, since its calls already rotate
    through the experts.
    """
    need, device = kernel.need, kernel.context.device
    if device.type != "cuda" or not isinstance(need, LinearNeed):
        return 1
    cached = torch.cuda.get_device_properties(device).L2_cache_size
    return min(math.ceil(2 * cached / (need.rows * need.columns)), _CALLS)
