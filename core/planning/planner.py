"""The pure function from what is known to a Plan, or to all of its problems at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from core.api import CPU, AttentionNeed
from core.checkpoint.config import Config
from core.checkpoint.metadata import Metadata
from core.description import ModelDescription
from core.errors import CheckpointError
from core.models import describe
from core.plan import Binding, FormatPlan, KVPlan, Plan, WeightsPlan
from core.planning import memory, weights
from core.planning.demands import alternatives
from core.planning.host import Host
from core.planning.negotiation import negotiate
from core.planning.problems import Edit, Problem
from core.planning.registry import Registry
from core.planning.settings import Settings, flag, suggestion

_DTYPE_SPELLINGS = {"float": "float32", "half": "float16"}
_STEP_WIDTH = 1


@dataclass(frozen=True, slots=True)
class Outcome:
    plan: Plan | None
    problems: tuple[Problem, ...]
    notes: tuple[str, ...]


def make_plan(settings: Settings, metadata: Metadata, registry: Registry, host: Host) -> Outcome:
    host = host.assuming(settings.assume)
    device = host.device.architecture
    problems, notes = list(_unavailable_features(settings)), [*registry.failures, *host.notes]
    config = Config({**metadata.config, **settings.json_model_override_args})
    try:
        model = describe(config, metadata.headers)
        dtype = _dtype(settings, config, device)
        quantization = config.get("quantization_config", dict[str, Any], metadata.exported_quantization)
    except CheckpointError as error:
        return Outcome(None, (Problem(str(error)), *problems), tuple(notes))
    problems += _config_problems(settings, metadata, config, model)

    formats = weights.match_formats(model, quantization, registry)
    tensors = weights.expected_tensors(model, formats, registry)
    format_problems = list(weights.format_problems(formats, quantization, settings.quantization, registry))
    problems += format_problems
    if metadata.headers and not format_problems:
        problems += weights.header_problems(tensors, metadata.headers, model.unused_suffixes)
    if not metadata.headers and settings.load_format != "dummy":
        notes.append("there are no weight files, so tensor names, shapes and formats are assumed from the config")

    stack = negotiate(alternatives(model, formats, device, dtype, settings, registry), settings, registry, host)
    problems += stack.problems
    notes += stack.notes
    caches = [(d.need, len(d.sites)) for d in stack.demands if isinstance(d.need, AttentionNeed)]
    caches = [(need, layers) for need, layers in caches if need.phase == "decode"]
    shared = caches[0][0]
    layout = registry.layouts[shared.kv_layout]
    bytes_per_token = sum(layout.bytes_per_token(need) * layers for need, layers in caches)
    sizes = memory.fit(
        model,
        settings,
        host.device,
        dtype=dtype,
        bindings=stack.bindings,
        weights=weights.total_bytes(tensors, dtype),
        bytes_per_token=bytes_per_token,
        page_size=shared.page_size,
        step_width=_STEP_WIDTH,
    )
    problems += sizes.problems
    if problems:
        return Outcome(None, tuple(problems), tuple(notes))

    graph_batch_sizes, graph_notes = _graphs(settings, stack.bindings, sizes.max_sequences, device)
    plan = Plan(
        model=model,
        weights=WeightsPlan(
            source=metadata.source,
            files=metadata.files,
            dummy=settings.load_format == "dummy",
            formats={
                name: FormatPlan(name, tuple(stored.tensors), stored.dequantize, stored.quantize)
                for name, stored in registry.formats.items()
                if name in formats.values()
            },
        ),
        device=device,
        device_index=settings.base_gpu_id,
        dtype=dtype,
        bindings=stack.bindings,
        options={name: each.default for name, each in registry.flags.items()} | settings.options,
        kv=KVPlan(
            dtype=shared.kv_dtype,
            layout=layout.name,
            factory=layout.factory,
            page_size=shared.page_size,
            bytes_per_token=bytes_per_token,
            tokens=sizes.tokens,
            min_tokens=sizes.min_tokens,
            max_tokens=sizes.max_tokens,
        ),
        memory=sizes.memory,
        context_length=sizes.context_length,
        max_sequences=sizes.max_sequences,
        chunk_size=sizes.chunk_size,
        step_width=_STEP_WIDTH,
        graph_batch_sizes=graph_batch_sizes,
        # A CPU step ends before the call that starts it returns: there is nothing to overlap with.
        overlap=device != CPU and not settings.disable_overlap_schedule,
        prefix_cache=not settings.disable_radix_cache,
        fused_ops=device != CPU,
        seed=settings.random_seed,
    )
    notes += [*sizes.notes, *graph_notes, *_backend_notes(plan, settings, registry)]
    return Outcome(plan, (), tuple(notes))


def _unavailable_features(settings: Settings) -> Iterator[Problem]:
    for name in ("tp_size", "dp_size", "ep_size", "nnodes"):
        if (count := getattr(settings, name)) > 1:
            yield Problem(f"{flag(name)} is {count}, but core runs a model on one device", (Edit.drop(name),))
    if settings.speculative_algorithm:
        message = f"--speculative-algorithm is {settings.speculative_algorithm}, but core cannot speculate"
        yield Problem(message, (Edit.drop("speculative_algorithm"),))


def _dtype(settings: Settings, config: Config, device: str) -> str:
    saved = config.get("dtype", str, config.get("torch_dtype", str))
    if settings.dtype != "auto":
        return _DTYPE_SPELLINGS.get(settings.dtype, settings.dtype)
    return "float32" if device == CPU else "float16" if saved == "float16" else "bfloat16"


def _config_problems(
    settings: Settings, metadata: Metadata, config: Config, model: ModelDescription
) -> Iterator[Problem]:
    known = {*metadata.config, *config.asked}
    for key in sorted(settings.json_model_override_args.keys() - known):
        yield Problem(f"--json-model-override-args sets {key}, which this model lacks{suggestion(key, known)}")
    if settings.context_length and settings.context_length > model.max_context:
        yield Problem(
            f"--context-length is {settings.context_length}, but the model's rope covers {model.max_context} "
            "positions; a longer context needs rope_scaling, in its config or in --json-model-override-args",
            (Edit("context_length", model.max_context),),
        )


def _graphs(
    settings: Settings, bindings: Sequence[Binding], max_sequences: int, device: str
) -> tuple[tuple[int, ...], list[str]]:
    if device == CPU or settings.disable_cuda_graph:
        return (), []
    if blockers := sorted({each.backend for each in bindings if each.graph == "none" and each.phase != "prefill"}):
        return (), [f"decoding runs without CUDA graphs, which {' and '.join(blockers)} cannot be captured in"]
    largest = min(settings.cuda_graph_max_bs or max_sequences, max_sequences)
    ladder = [1, 2, 4, 8, 16, 24, *range(32, 256, 16), *range(256, largest, 64)]
    return (*(size for size in ladder if size < largest), largest), []


def _backend_notes(plan: Plan, settings: Settings, registry: Registry) -> Iterator[str]:
    chosen = {f"{binding.kind}:{binding.backend}" for binding in plan.bindings}
    used = [each for each in registry.backends if each.id in chosen]
    if unproven := [each.id for each in used if plan.device not in each.backend.has_run_on]:
        yield f"never run on {plan.device}: {', '.join(unproven)}; the start-up probe checks them"
    for name in sorted(settings.options.keys() - {f.name for each in used for f in each.backend.flags}):
        yield f"{flag(name)} has no effect: its backend was not chosen"
    ids = [each.id for each in registry.backends]
    for name in settings.exclude_backend:
        if name not in ids:
            yield f"--exclude-backend {name} names no installed backend{suggestion(name, ids)}"
