"""The start-up probe: makes each chosen kernel and compares it with the reference, before any weights are loaded.

A first start tries every size of step that the plan can launch. Later starts find that pass in the `ProbeCache`, and
try one small step, which shows that the kernel still loads.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any, cast, get_args

import torch
from msgspec.structs import replace

from core.api import AttentionNeed, BuildContext, LinearKernel, LinearNeed, LoRANeed, MoEKernel, MoENeed
from core.engine.worker.startup.probe_cache import ProbeCache
from core.engine.worker.startup.probe_cases import (
    MatrixProbe,
    Probe,
    SequenceProbe,
    matrix_probes,
    quick_matrix_probe,
    quick_sequence_probe,
    sequence_probes,
    token_counts,
    within_limit,
)
from core.errors import CoreError, PeerLostError, ProbeError
from core.kernel_checks import AttentionCase, CompressedCase, LinearCase, MoECase, RecurrentCase, SparseCase
from core.kernel_checks.attention.layouts import LayoutCase, layout_name
from core.kernel_checks.attention.paged import PagedCase, Variation
from core.kernel_checks.attention.stored import read_back_precision, transformed_case
from core.kernel_checks.attention.transforms import Transforms
from core.kernel_checks.dispatch import DispatchCase, Load
from core.kernel_checks.gemm.lora import LoRACase
from core.kernel_checks.gemm.quantized_input import check_quantized_input
from core.kernel_checks.invariance import (
    check_attention_invariance,
    check_matrix_invariance,
    check_recurrent_invariance,
)
from core.messages import Failed
from core.plan import KINDS, Binding, Plan

OnProbe = Callable[[Failed | None], None]
"""A callback that gets, before each probe, the failure to report if the process dies, and None after the probe.

A kernel can crash where Python cannot catch it: after an illegal memory access, torch's destructors abort.
"""
_WRITTEN_TOKENS = 17


@dataclass(frozen=True, slots=True)
class KindProbe:
    """How one kind of kernel is probed. `KindSpec.probe` names these."""

    quick: Callable[[Binding, Plan], Probe]
    """Returns the one small step that every start tries, even when the full set has passed before."""
    full: Callable[[Binding, Plan, BuildContext], list[Probe]]
    checker: Callable[[Binding, Plan, Any], Callable[[Any], None]]
    """Takes a kernel, and returns the function that checks one step of it."""
    storage: Callable[[Binding, Plan], list[str]] = lambda binding, plan: []
    """Returns the `module:attribute` of the weight format's or KV layout's code, on which a pass also depends."""
    extras: Callable[[Binding, Plan, Any], Iterable[tuple[str, Callable[[], None]]]] = lambda binding, plan, kernel: ()
    """Takes a kernel, and returns further checks for every start, each with its name."""


class Prober:
    """Makes and probes the kernels of one plan on one device."""

    def __init__(self, plan: Plan, device: torch.device, on_probe: OnProbe) -> None:
        self._plan = plan
        self._on_probe = on_probe
        self._cache = ProbeCache(plan, device)
        self.steps_checked = 0
        self.kernels_cached = 0
        """How many kernels had passed their full probe in an earlier start."""

    def probed_kernel(self, binding: Binding, context: BuildContext) -> Any:
        """Makes a binding's kernel, or raises `ProbeError` if it crashes or disagrees with the reference."""
        plan, need, spec = self._plan, binding.need, KINDS[binding.kind]
        with self._blaming(binding):
            factory = resolve_name(binding.factory)
            if spec.probe is None:
                return None
            kind: KindProbe = resolve_name(spec.probe)
            kernel = factory(need, context)
            check = kind.checker(binding, plan, kernel)
        self._run(binding, check, [kind.quick(binding, plan)])
        for name, extra in kind.extras(binding, plan, kernel):
            with self._blaming(binding, name):
                extra()

        probes = kind.full(binding, plan, context)
        key = self._cache.key(binding, context, probes, kind.storage(binding, plan))
        if self._cache.has_passed(key) and not (plan.on_gpu and _tunes_itself(kernel)):
            self.kernels_cached += 1
            return kernel
        if binding.phase:
            # A kernel keeps buffers for each batch size that is captured, and those must be the engine's own.
            with self._blaming(binding):
                check = kind.checker(binding, plan, factory(need, context))
        self._run(binding, check, probes)
        self._cache.record_pass(key)
        return kernel

    def _run(self, binding: Binding, check: Callable[[Any], None], probes: list[Probe]) -> None:
        for probe in probes:
            with self._blaming(binding, probe):
                check(probe)
            self.steps_checked += 1

    @contextmanager
    def _blaming(self, binding: Binding, probe: Probe | str | None = None) -> Iterator[None]:
        """Turns any exception into a `ProbeError` that names the backend, its site and the bucket of step sizes."""
        site = " ".join(filter(None, [binding.role, binding.sites[0], binding.phase, _shape(binding)]))
        where = f"{site}, in {probe}" if probe else site
        message = f"{binding.backend} failed its probe for {where}"
        self._on_probe(Failed(message, binding.id))
        try:
            yield
        except torch.OutOfMemoryError as error:
            advice = "stop whatever else uses the GPU, or lower --chunked-prefill-size"
            raise CoreError(f"the GPU has too little free memory to probe {where}; {advice}") from error
        except PeerLostError:
            raise  # Another rank is at fault, and reports why.
        except Exception as error:
            raise ProbeError(f"{message}: {type(error).__name__}: {error}", binding.id) from error
        self._on_probe(None)


def _matrix_checker(binding: Binding, plan: Plan, kernel: Any) -> Callable[[MatrixProbe], None]:
    kind = LinearCase if isinstance(binding.need, LinearNeed) else MoECase
    case = kind(kernel, plan.format_of(binding), binding.activation_quant)
    if plan.on_gpu:
        kernel.warm_up(case.weights, token_counts(binding, plan, kernel.context))

    def check(probe: MatrixProbe) -> None:
        case.check(probe.tokens)
        check_quantized_input(kernel, case, binding.takes, probe.tokens)
        if kernel.need.batch_invariant:
            check_matrix_invariance(case, probe.tokens)

    return check


def _lora_checker(binding: Binding, plan: Plan, kernel: Any) -> Callable[[MatrixProbe], None]:
    case = LoRACase(kernel)
    return lambda probe: case.check(probe.tokens)


def _lora_checks(binding: Binding, plan: Plan, kernel: Any) -> Iterator[tuple[str, Callable[[], None]]]:
    if plan.graph_batch_sizes:
        yield "a CUDA graph", partial(LoRACase(kernel).check, plan.graph_batch_sizes[-1], "most tiles", replay=True)


def _dispatch_checker(binding: Binding, plan: Plan, dispatcher: Any) -> Callable[[MatrixProbe], None]:
    case = DispatchCase(dispatcher, binding.activation_quant)
    return lambda probe: case.check(min(probe.tokens, dispatcher.context.max_tokens))


def _dispatch_checks(binding: Binding, plan: Plan, dispatcher: Any) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yield the largest steps of each sort. None is cached: a rank that skipped one would leave the others waiting."""
    case, context = DispatchCase(dispatcher, binding.activation_quant), dispatcher.context
    for name, most, fixed in [("exact", context.max_tokens, False), ("fixed", context.max_fixed_tokens, True)]:
        if tokens := within_limit(plan, most):
            for load in get_args(Load):
                yield f"{load} steps of {tokens:,} tokens with {name} shapes", partial(case.check, tokens, fixed, load)
    if context.max_fixed_tokens and (plan.graph_batch_sizes or plan.prefill_graphs):
        yield "a CUDA graph", partial(case.check_replay, context.max_fixed_tokens)


def _codec(binding: Binding, plan: Plan) -> list[str]:
    return list(filter(None, [plan.format_of(binding).dequantize, plan.format_of(binding).quantize]))


def _recurrent_checker(binding: Binding, plan: Plan, kernel: Any) -> Callable[[SequenceProbe], None]:
    prefill = _invariant_prefill(binding, kernel)

    def check(probe: SequenceProbe) -> None:
        padding = int(probe.captured and len(probe.shapes) > 1)
        case = RecurrentCase(kernel, probe.shapes, snapshots=plan.prefix_cache, padding=padding)
        case.check(binding.activation_quant, replay=probe.captured)
        if prefill and not probe.captured:
            check_recurrent_invariance(kernel, prefill, probe.shapes)

    return check


def _attention_checker(binding: Binding, plan: Plan, kernel: Any) -> Callable[[SequenceProbe], None]:
    make_cache, prefill = resolve_name(*_cache_factory(binding, plan)), _invariant_prefill(binding, kernel)

    def check(probe: SequenceProbe) -> None:
        case = attention_case(kernel, make_cache, probe)
        case.check(kernel, binding.activation_quant, replay=probe.captured)
        if prefill and not probe.captured:
            check_attention_invariance(case, kernel, prefill)

    return check


def _invariant_prefill(binding: Binding, kernel: Any) -> Any:
    """Make the prefill kernel whose bits a batch-invariant kernel must match. Returns None for any other kernel."""
    if not kernel.need.batch_invariant:
        return None
    return resolve_name(binding.factory)(replace(kernel.need, phase="prefill", mask="chain"), kernel.context)


def _cache_factory(binding: Binding, plan: Plan) -> list[str]:
    return [plan.kv.factories[cast(AttentionNeed, binding.need).kv_layout]]


def _layout_checks(binding: Binding, plan: Plan, kernel: Any) -> Iterator[tuple[str, Callable[[], None]]]:
    need = cast(AttentionNeed, binding.need)
    if (need.rope, need.phase) == ("partial", "prefill"):
        yield f"the write of {layout_name(need)}", partial(_check_write, binding, kernel, plan)


def attention_case(kernel: Any, make_cache: Any, probe: SequenceProbe) -> PagedCase:
    """Return random queries, a filled cache and the reference's result for one step of an attention kernel."""
    need = kernel.need if probe.tree else kernel.need.without_tree()
    case: PagedCase
    if need.variant == "sparse_mla":
        case = SparseCase(need, kernel.context, make_cache, probe.shapes, probe.shapes[0][0] if probe.tree else 0)
    elif need.variant == "compressed":
        case = CompressedCase(need, kernel.context, make_cache, probe.shapes)
    else:
        case = AttentionCase(
            need, kernel.context, make_cache, probe.shapes, Variation(shared_prefix=probe.shared_prefix)
        )
    return case


def _check_write(binding: Binding, kernel: Any, plan: Plan) -> None:
    """Check the KV layout's QK norm and RoPE at random angles. The other probes write with an identity transform."""
    need, probe = kernel.need, quick_sequence_probe(binding, plan)
    transforms, make_cache = Transforms(need, kernel.context), resolve_name(plan.kv.factories[need.kv_layout])
    LayoutCase(make_cache, transforms).check_queries("QK norm", min(_WRITTEN_TOKENS, kernel.context.max_tokens))
    case = transformed_case(transforms, "QK norm", make_cache, probe.shapes)
    case.check(kernel, read_back_precision(need, binding.activation_quant))


def _tunes_itself(kernel: Any) -> bool:
    """Whether a kernel has its own `warm_up`, whose autotuner may choose variants that no earlier probe tested."""
    warm_up = getattr(type(kernel), "warm_up", None)
    return warm_up not in (None, LinearKernel.warm_up, MoEKernel.warm_up)


def _shape(binding: Binding) -> str | None:
    match binding.need:
        case LinearNeed() as need:
            return f"({need.weight_format}, {need.rows} x {need.columns})"
        case LoRANeed() as need:
            return f"(LoRA of rank {need.rank}, {need.rows} x {need.columns})"
        case MoENeed() as need:
            return f"({need.weight_format}, {need.local_experts} experts of {need.intermediate} x {need.hidden})"
    return None


MATRICES = KindProbe(quick_matrix_probe, matrix_probes, _matrix_checker, _codec)
DISPATCH = KindProbe(quick_matrix_probe, lambda binding, plan, context: [], _dispatch_checker, extras=_dispatch_checks)
LORA = KindProbe(quick_matrix_probe, matrix_probes, _lora_checker, extras=_lora_checks)
ATTENTION = KindProbe(quick_sequence_probe, sequence_probes, _attention_checker, _cache_factory, _layout_checks)
RECURRENT = KindProbe(quick_sequence_probe, sequence_probes, _recurrent_checker)
