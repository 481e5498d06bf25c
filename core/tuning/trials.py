"""Builds a kernel with a candidate configuration for each token count, then checks and times it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import cycle, islice
from pkgutil import resolve_name
from typing import Any

import msgspec
import torch

from core.api import Choose, LinearNeed
from core.api.tuning import Knobs, choose_first
from core.engine.worker.startup.build import build_context, kernel_context, select_device
from core.engine.worker.startup.tuned import TunedChoices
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

    def __len__(self) -> int:
        return len(self.choices)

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
        case = random_layer(self.plan, self.binding, self._kernel())
        return [fault_of(partial(case.check, each.tokens), self.plan.on_gpu) for each in self.choices]

    @torch.inference_mode()
    def _seconds(self) -> Iterator[float]:
        kernel = self._kernel()
        layers = matrix_layers(self.plan, self.binding, kernel)
        for choice in self.choices:
            yield matrix_seconds(self.plan, self.binding, layers, choice.tokens, kernel.context.device)

    def _kernel(self) -> Any:
        return make_kernel(self.plan, self.binding, partial(TunedChoices(self.choices).choose, self.binding.id))


def matrix_layers(plan: Plan, binding: Binding, kernel: Any) -> list[LinearCase | MoECase]:
    """Return the random layers that a linear or MoE kernel is timed on."""
    return [random_layer(plan, binding, kernel) for _ in range(_copies(kernel))]


def matrix_seconds(
    plan: Plan, binding: Binding, layers: Sequence[LinearCase | MoECase], tokens: int, device: torch.device
) -> float:
    """Return the time of one call on `tokens` tokens, taking the layers in turn."""
    count = min(_CALLS, math.ceil(_MAX_TOKENS_IN_A_ROUND / tokens))
    calls = [partial(each.run, *each.inputs(tokens)) for each in islice(cycle(layers), count)]
    return seconds_a_call(calls, device, _SECONDS, plan.on_gpu and binding.graph != "none")


def most_tokens(kernel: Any) -> int:
    """Return the largest step on which a linear or MoE kernel is timed."""
    most: int = kernel.context.max_tokens
    return min(most, _MAX_OUTPUTS // kernel.need.rows) if isinstance(kernel.need, LinearNeed) else most


def random_layer(plan: Plan, binding: Binding, kernel: Any) -> LinearCase | MoECase:
    """Return a layer of random weights on a linear or MoE kernel."""
    kind = LinearCase if isinstance(kernel.need, LinearNeed) else MoECase
    return kind(kernel, plan.format_of(binding), binding.activation_quant)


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

    most = most_tokens(make_kernel(plan, binding, record))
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


def make_kernel(plan: Plan, binding: Binding, choose: Choose) -> Any:
    """Make a binding's kernel on the first device, as the engine would."""
    context = kernel_context(plan, binding, build_context(plan, select_device(plan, 0)), choose)
    return resolve_name(binding.factory)(binding.need, context)


def fault_of(check: Callable[[], object], on_gpu: bool) -> str | None:
    """Run a check, and return its error message or None.

    Running out of memory, which may not be this candidate's fault, is raised instead. So is a CUDA error that would
    break later candidates in this process.
    """
    try:
        check()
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
