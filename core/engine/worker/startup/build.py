"""Builds a running engine from a Plan: probe the kernels, load the weights, size the KV pool, capture graphs."""

import logging
import os
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import Any, Concatenate

import torch

from core.api import BuildContext, Choose, Role, models
from core.api.models import Config, ModelDescription
from core.checkpoint.loader import open_weights
from core.checkpoint.updates.store import WeightStore
from core.engine.disaggregation.receiver import KVReceiver
from core.engine.disaggregation.sender import KVSender
from core.engine.disaggregation.transfers import Transfers
from core.engine.memory.saver import MemoryPool
from core.engine.runner.pooling import PoolingRunner
from core.engine.runner.runner import Runner
from core.engine.scheduler.disaggregated import DecodeScheduler, PrefillScheduler
from core.engine.scheduler.scheduler import Scheduler
from core.engine.speculation.speculative_step import SpeculativeStep
from core.engine.speculation.token_map import MappedDraft, MappedTarget, read_token_map
from core.engine.worker.loop import EngineLoop
from core.engine.worker.pipeline.link import StageLink
from core.engine.worker.pipeline.loop import PipelineLoop
from core.engine.worker.pooling_loop import PoolingLoop
from core.engine.worker.startup.probe import OnProbe, Prober
from core.engine.worker.startup.stopwatch import Stopwatch
from core.engine.worker.startup.towers import Encoders
from core.engine.worker.startup.tuned import TunedChoices
from core.engine.worker.startup.warm_up import packed_trial_steps, warm_up_and_measure
from core.engine.worker.training.rollouts import Rollouts
from core.engine.worker.training.weight_updates import WeightUpdates
from core.errors import CoreError
from core.layers.builder import Builder
from core.layers.groups import ALONE, Ranks
from core.layers.lora import LoRAPool
from core.layers.model import LanguageModel
from core.layers.recurrent import Recurrent
from core.layers.stage import StageModel
from core.messages.rollouts import MemoryTag
from core.ops import Ops, load_ops
from core.plan import KINDS, Binding, Plan, WeightsPlan

logger = logging.getLogger(__name__)

_CPU_KERNELS_KEPT = 128


@torch.inference_mode()
def build(
    plan: Plan,
    ranks: Ranks = ALONE,
    device: torch.device | None = None,
    replica: int = 0,
    heartbeat: Callable[[], None] | None = None,
    stopwatch: Stopwatch | None = None,
    on_probe: OnProbe = lambda failure: None,
) -> EngineLoop:
    """Build one rank's engine, ready to take requests.

    On a CPU, where one step can take many minutes, every layer calls `heartbeat`.
    """
    stopwatch, whole, plan = stopwatch or Stopwatch(), plan, plan.of_stage(ranks.stage)
    context = build_context(plan, device or select_device(plan, 0))
    draft_ids = None
    if (speculation := plan.speculation) and speculation.token_map:
        draft_ids = read_token_map(
            speculation.token_map, plan.model.vocab_size, speculation.need.top_k, ranks.cpu_group
        )
    kernels = _probed_kernels(plan, context, ranks, on_probe)
    stopwatch.lap("probes")
    ops = _load_ops(plan, heartbeat)
    groups = ranks.batch_invariant() if plan.deterministic else ranks

    recurrents: list[Recurrent] = []
    layers = plan.stage.layers if plan.stage else None

    pools: dict[MemoryTag, MemoryPool] = {}
    if plan.memory_saver:
        pools = {"weights": MemoryPool(context.device), "kv_cache": MemoryPool(context.device)}

    def load(role: Role, model: ModelDescription, weights: WeightsPlan, *target: Any) -> tuple[Any, WeightStore]:
        own = {
            binding: kernel for binding, kernel in kernels.items() if binding.role == role and binding.kind != "lora"
        }
        factory: Callable[Concatenate[Config, models.Builder, ...], Any] = resolve_name(model.factory)
        is_releasable = pools and role == "target" and not plan.fixed_weight_bindings
        with open_weights(weights) as fill:
            store = WeightStore(model, weights, context, fill, pools["weights"].relocate if is_releasable else None)
            if role == "target":
                encoders.load(store)
            builder = Builder(model, context, ops, own, store, groups, adapters if role == "target" else None, layers)
            with store.derived:
                built = factory(Config(model.config), builder, *target)
        recurrents.extend(builder.recurrents)
        return built, store

    try:
        held = _allocated(plan)
        adapters = LoRAPool(plan, context, kernels, ranks.attention.rank) if plan.lora else None
        encoders = Encoders(plan, context)
        model, store = load("target", plan.model, plan.weights)
        mapped = None
        if draft_ids is not None:
            mapped = MappedTarget(model, draft_ids, plan.model.hidden_size, context, groups.attention)
        with store.derived:  # A draft's factory may compute from the target's weights too.
            draft = load("draft", plan.draft.model, plan.draft.weights, mapped or model)[0] if plan.draft else None
        draft = MappedDraft(draft, mapped.ids) if draft and mapped else draft
        store.finish_loading()
        stopwatch.lap("weights")
        if plan.on_gpu:
            taken = (_allocated(plan) - held + sum(each.nbytes for each in pools.values())) / 2**30
            logger.info("Weights take %.3f GiB; the plan expected %.3f", taken, plan.memory.weights / 2**30)
        towers = encoders.bound_to(model)
        speculative = partial(SpeculativeStep, plan, plan.speculation, context, draft) if plan.speculation else None
        language_model, make_loop = _in_its_stage(plan, model, context, ranks)
        make_runner = partial(
            Runner,
            plan,
            context,
            ops,
            language_model,
            recurrents,
            speculative,
            towers,
            kernels,
            adapters=adapters,
        )
        capacity = warm_up_and_measure(plan, partial(make_runner, pages=0, captures=False), encoders.largest_inputs())
        # Ranks must schedule and sample identically, so they take the smallest pool and the first rank's seed.
        seed = random.getrandbits(63) if plan.seed is None else plan.seed
        capacities, seeds = ranks.cpu_group.all_gather(torch.tensor([[capacity, seed]])).T.tolist()
        stopwatch.lap("warm-up")
        kv_tokens = min(capacities)
        pages = kv_tokens // plan.kv.page_size
        runner = make_runner(pages=pages, captures=True, kv_memory=pools.get("kv_cache"))
        stopwatch.lap("KV pool and graphs")
    except torch.OutOfMemoryError as error:
        raise CoreError(f"the GPU has less free memory than the plan assumed: {error}") from error
    logger.info("The engine started in %s", stopwatch)
    # All stages must schedule alike, so the scheduler does not get this stage's own sizes.
    arguments = whole, pages, f"{seeds[0]} {replica} {ranks.dp_group.rank}"
    scheduler, transfers = _scheduler_for_role(plan, runner, ranks, context.device, arguments)
    number = replica * plan.layout.replica_ranks + ranks.cpu_group.rank
    updates = WeightUpdates(plan, store, context.device, number, heartbeat or (lambda: None))
    after_updates = [runner.embed_media.forget, *([mapped.copy_head] if mapped else [])]
    rollouts = Rollouts(updates, pools, ranks.cpu_group, after_updates)
    loop = make_loop(plan, scheduler, runner, ranks, kv_tokens, rollouts)
    loop.transfers = transfers
    return loop


def _in_its_stage(
    plan: Plan, model: models.Model, context: BuildContext, ranks: Ranks
) -> tuple[LanguageModel, Callable[..., EngineLoop]]:
    """Return the model as the runner calls it, and the class of loop that drives it. In a pipeline, link the stages."""
    if not ranks.pipeline:
        return LanguageModel(model), EngineLoop
    stage = StageModel(model, context, plan.is_first_stage, plan.is_last_stage)
    return stage, partial(PipelineLoop, StageLink(plan, stage, ranks.pipeline.stages))


def _scheduler_for_role(
    plan: Plan, runner: Runner, ranks: Ranks, device: torch.device, arguments: tuple[Any, ...]
) -> tuple[Scheduler, Transfers | None]:
    """Make the scheduler from its `arguments`. That of a prefill or decode worker comes with its KV transfers."""
    if plan.disaggregation is None:
        return Scheduler(*arguments), None
    if plan.disaggregation.mode == "prefill":
        sender = KVSender(plan, runner.buffers, ranks.attention_cpu_group, device)
        return PrefillScheduler(sender, *arguments), sender
    receiver = KVReceiver(plan, runner.buffers, ranks.attention_cpu_group, device)
    return DecodeScheduler(receiver, *arguments), receiver


@torch.inference_mode()
def build_pooling(
    plan: Plan,
    ranks: Ranks = ALONE,
    device: torch.device | None = None,
    replica: int = 0,
    heartbeat: Callable[[], None] | None = None,
    stopwatch: Stopwatch | None = None,
    on_probe: OnProbe = lambda failure: None,
) -> PoolingLoop:
    """Like `build`, for an embedding model or a cross-encoder. Its KV pool is small, so the plan's size stands."""
    assert plan.model.pooling
    stopwatch = stopwatch or Stopwatch()
    context = build_context(plan, device or select_device(plan, 0))
    kernels, ops = _probed_kernels(plan, context, ranks, on_probe), _load_ops(plan, heartbeat)
    stopwatch.lap("probes")
    try:
        with open_weights(plan.weights) as fill:
            builder = Builder(
                plan.model, context, ops, kernels, WeightStore(plan.model, plan.weights, context, fill), ranks
            )
            model = LanguageModel(resolve_name(plan.model.factory)(Config(plan.model.config), builder))
        stopwatch.lap("weights")
        runner = PoolingRunner(plan, plan.model.pooling, context, ops, model, kernels)
        for step in packed_trial_steps(plan) if plan.on_gpu else ():
            runner.launch(step).wait()
        stopwatch.lap("graphs and warm-up")
    except torch.OutOfMemoryError as error:
        raise CoreError(f"the GPU has less free memory than the plan assumed: {error}") from error
    logger.info("The engine started in %s", stopwatch)
    return PoolingLoop(plan, runner, ranks)


def select_device(plan: Plan, number: int) -> torch.device:
    """Choose a rank's device and make it current. `number` counts the ranks over all replicas and nodes."""
    if not plan.on_gpu:
        # oneDNN, and torch's layer over it, keep a kernel of about 0.4 MiB for each of the last 1,024 GEMM shapes.
        # Nearly every size of step is a new shape, so memory would creep up for hours.
        for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(variable, str(_CPU_KERNELS_KEPT))
        return torch.device("cpu")
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # NVML's order, which the planner saw.
    if not torch.cuda.is_available():
        raise CoreError(f"torch {torch.__version__} cannot use this host's GPU; --device cpu does without it")
    device = torch.device("cuda", plan.node.first_gpu + number % plan.layout.local_ranks * plan.node.gpu_step)
    torch.cuda.set_device(device)
    return device


def _load_ops(plan: Plan, heartbeat: Callable[[], None] | None) -> Ops:
    ops = load_ops(plan.fused_ops, plan.deterministic)
    if heartbeat and not plan.on_gpu:
        ops = replace(ops, rms_norm=_after(heartbeat, ops.rms_norm), add_rms_norm=_after(heartbeat, ops.add_rms_norm))
    return ops


def _after(heartbeat: Callable[[], None], operation: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap an operation so that each call first sends a heartbeat."""

    def with_heartbeat(*arguments: Any) -> torch.Tensor:
        heartbeat()
        return operation(*arguments)

    return with_heartbeat


def _allocated(plan: Plan) -> int:
    return torch.cuda.memory_allocated() if plan.on_gpu else 0


def _probed_kernels(plan: Plan, context: BuildContext, ranks: Ranks, on_probe: OnProbe) -> dict[Binding, Any]:
    """Make the kernel of every binding, and probe each against the reference."""
    logger.info("Probing %d kernels; those that have never run here are compiled first", len(plan.bindings))
    context = replace(context, expert_group=ranks.tp_group)
    tuned, prober = TunedChoices(plan.tuning), Prober(plan, context.device, on_probe)
    kernels = {
        each: prober.probed_kernel(each, kernel_context(plan, each, context, partial(tuned.choose, each.id)))
        for each in plan.bindings
    }
    logger.info(
        "%d steps matched the reference; %d kernels had passed at every size in an earlier start",
        prober.steps_checked,
        prober.kernels_cached,
    )
    if plan.on_gpu:
        # Otherwise long-lived weights would split the reference's large blocks, and keep them from being freed.
        torch.cuda.empty_cache()
    if plan.tuning:
        logger.info("%d of the tuning table's choices are for this model's shapes", len(tuned.taken))
    return kernels


def kernel_context(plan: Plan, binding: Binding, shared: BuildContext, choose: Choose) -> BuildContext:
    """Return the context for one binding's kernel, with its own token limit and its tuning choices."""
    layout, most = plan.layout, shared.max_tokens

    def shard(tokens: int) -> int:
        return -(-tokens // layout.attention_tp)

    if binding.kind == "dispatch":
        # Shapes are fixed in every step that a graph may hold, and in decode even without one, to spare a wait.
        fixed = max((plan.max_sequences * plan.step_width, *plan.graph_token_counts)) * (binding.graph != "none")
        return replace(shared, max_tokens=shard(most), max_fixed_tokens=shard(fixed))
    if KINDS[binding.kind].gathers_tokens:
        # Experts may see the tokens of all DP-attention groups at once. A dispatch pads those to a shard for each rank.
        is_dispatched = any(each.kind == "dispatch" and each.role == binding.role for each in plan.bindings)
        most = shard(most) * layout.tp if is_dispatched else most * layout.attention_dp
    return replace(shared, max_tokens=most, choose=choose, expert_group=None)


def build_context(plan: Plan, device: torch.device) -> BuildContext:
    """Return the `BuildContext` that the plan's kernels, caches and layers are made with."""
    return BuildContext(
        device=device,
        dtype=getattr(torch, plan.dtype),
        max_sequences=plan.max_sequences,
        max_tokens=plan.max_step_tokens,
        context_length=plan.context_length,
        fused_ops=plan.fused_ops,
        options=plan.options,
        route=load_ops(plan.fused_ops, plan.deterministic).route,
    )
