"""The steps on which `core tune` compares the backends of each kind. `KindSpec.timed_steps` names these functions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any

from core.engine.worker.startup.probe import attention_case
from core.engine.worker.startup.probe_cases import SequenceProbe, token_counts
from core.kernel_checks import RecurrentCase
from core.kernel_checks.gemm.quantized_input import check_quantized_input
from core.kernel_checks.timing import seconds_a_call
from core.plan import Binding, Plan
from core.planning.inputs.timings import TIMED_CONTEXT
from core.tuning.trials import matrix_layers, matrix_seconds, most_tokens, random_layer

_PREFILL_TOKENS = (256, 2048, 8192)
_BATCH_SIZES = (1, 8, 64)
_SECONDS = 0.05
_CALLS = 8


@dataclass(frozen=True, slots=True)
class TimedStep:
    """One size of step on one kernel. It must be used before the next step is taken, as a kernel holds one plan."""

    tokens: int
    check: Callable[[], object]
    """Raises if the kernel disagrees with the reference."""
    seconds: Callable[[], float]


TimedSteps = Iterator[TimedStep]


def matrix_steps(plan: Plan, binding: Binding, kernel: Any) -> TimedSteps:
    """Yield a step for each power of two of tokens that a linear or MoE kernel can be given."""
    possible, layer = token_counts(binding, plan, kernel.context), random_layer(plan, binding, kernel)
    layers = cache(partial(matrix_layers, plan, binding, kernel))  # A check needs no more than one.
    counts = [each for each in possible if each.bit_count() == 1 and each <= most_tokens(kernel)]

    def check(tokens: int) -> None:
        layer.check(tokens)
        check_quantized_input(kernel, layer, binding.takes, tokens)

    def seconds(tokens: int) -> float:
        return matrix_seconds(plan, binding, layers(), tokens, kernel.context.device)

    if plan.on_gpu and counts:
        kernel.warm_up(layer.weights, counts)
    for tokens in counts:
        yield TimedStep(tokens, partial(check, tokens), partial(seconds, tokens))


def attention_steps(plan: Plan, binding: Binding, kernel: Any) -> TimedSteps:
    """Yield a few prompts of different lengths, or a few decode or verify batches."""
    make_cache = resolve_name(plan.kv.factories[kernel.need.kv_layout])
    for tokens, probe in _sequence_steps(plan, binding):
        case = attention_case(kernel, make_cache, probe)
        check = partial(case.check, kernel, binding.activation_quant, replay=probe.captured)
        prepare = partial(kernel.plan, replace(case.host, captured=probe.captured))
        run = partial(case.run, kernel, case.new_out())
        yield TimedStep(tokens, check, partial(_seconds, prepare, run, kernel, probe))


def recurrent_steps(plan: Plan, binding: Binding, kernel: Any) -> TimedSteps:
    """Yield the same steps as `attention_steps`, for a recurrent kernel."""
    for tokens, probe in _sequence_steps(plan, binding):
        case = RecurrentCase(kernel, probe.shapes)
        check = partial(case.check, binding.activation_quant, replay=probe.captured)
        yield TimedStep(tokens, check, partial(_seconds, case.plan, partial(case.run, case.new_outs()), kernel, probe))


def _sequence_steps(plan: Plan, binding: Binding) -> Iterator[tuple[int, SequenceProbe]]:
    if binding.phase == "prefill":
        for tokens in sorted({min(each, plan.chunk_size, plan.context_length) for each in _PREFILL_TOKENS}):
            yield tokens, SequenceProbe(((tokens, tokens),), is_prefill=True)
        return
    queries = plan.speculation.need.draft_tokens if plan.speculation and binding.phase == "verify" else 1
    captured = bool(plan.graph_batch_sizes) and binding.graph != "none"
    for size in sorted({min(each, plan.max_sequences) for each in _BATCH_SIZES}):
        shapes = ((queries, min(TIMED_CONTEXT, plan.context_length)),) * size
        yield size * queries, SequenceProbe(shapes, is_prefill=False, captured=captured)


def _seconds(prepare: Callable[[], None], run: Callable[[], object], kernel: Any, probe: SequenceProbe) -> float:
    """Time a planned kernel. Its `plan` is left out, since a step calls that once for all layers."""
    prepare()
    return seconds_a_call([run] * _CALLS, kernel.context.device, _SECONDS, probe.captured)
