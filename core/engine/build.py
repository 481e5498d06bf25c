"""From a Plan to a running engine: probe, load, size the pool, capture."""

import logging
import os
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch

from core.api import BuildContext, Role
from core.checkpoint.assembly import Assembler
from core.checkpoint.config import Config
from core.checkpoint.loader import open_weights
from core.description import ModelDescription
from core.engine.loop import EngineLoop
from core.engine.probe import probed_kernel
from core.engine.runner import Runner
from core.engine.scheduler import Scheduler
from core.engine.warm_up import warm_up_and_measure
from core.errors import CoreError
from core.layers.builder import Builder
from core.ops import load_ops
from core.plan import Plan, WeightsPlan

logger = logging.getLogger(__name__)


@torch.inference_mode()
def build(plan: Plan) -> EngineLoop:
    context = _context(plan)
    logger.info("Probing %d kernels; those that have never run here are compiled first", len(plan.bindings))
    kernels = {binding: probed_kernel(binding, plan, context) for binding in plan.bindings}
    ops = load_ops(plan.fused_ops)

    def load(role: Role, model: ModelDescription, weights: WeightsPlan, *target: Any) -> Any:
        own = {binding: kernel for binding, kernel in kernels.items() if binding.role == role}
        with open_weights(weights) as fill:
            builder = Builder(model, context, ops, own, Assembler(model, weights, context, fill))
            return resolve_name(model.factory)(Config(model.config), builder, *target)

    try:
        model = load("target", plan.model, plan.weights)
        draft = load("draft", plan.draft.model, plan.draft.weights, model) if plan.draft else None
        make_runner = partial(Runner, plan, context, ops, model, draft, kernels)
        kv_tokens = warm_up_and_measure(plan, partial(make_runner, pages=0, graph_batch_sizes=()))
        pages = kv_tokens // plan.kv.page_size
        runner = make_runner(pages=pages, graph_batch_sizes=plan.graph_batch_sizes)
    except torch.OutOfMemoryError as error:
        raise CoreError(f"the GPU has less free memory than the plan assumed: {error}") from error
    return EngineLoop(plan, Scheduler(plan, pages), runner, kv_tokens)


def _context(plan: Plan) -> BuildContext:
    device = torch.device("cpu")
    if plan.on_gpu:
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # NVML's order, which the planner saw.
        if not torch.cuda.is_available():
            raise CoreError(f"torch {torch.__version__} cannot use this host's GPU; --device cpu does without it")
        device = torch.device("cuda", plan.device_index)
        torch.cuda.set_device(device)
    return BuildContext(
        device=device,
        dtype=getattr(torch, plan.dtype),
        max_sequences=plan.max_sequences,
        max_tokens=plan.max_step_tokens,
        context_length=plan.context_length,
        fused_ops=plan.fused_ops,
        options=plan.options,
        route=load_ops(plan.fused_ops).route,
    )
