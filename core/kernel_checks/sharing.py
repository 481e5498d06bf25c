"""Checks that one kernel instance can serve every layer and every step, without keeping their state."""

from collections.abc import Callable
from copy import deepcopy

import numpy as np
import torch

from core.api import ActivationQuant, HostBatch, PlannedKernel
from core.kernel_checks.attention.paged import PagedCase
from core.kernel_checks.causes import blaming
from core.kernel_checks.gemm.matrices import MatrixCase

_CALLS = 3
"""The number of calls needed to catch a kernel that alternates between two output buffers."""


def check_two_layers(first: MatrixCase, prepare_second: Callable[[], MatrixCase], tokens: int) -> None:
    """Check that a linear or MoE kernel is correct for both of two layers that it has prepared."""
    first.check(tokens)
    cause = (
        "the kernel was right until it prepared a second layer. One instance serves every layer, so it must not keep "
        "a layer's weights on self: return them from prepare"
    )
    with blaming(cause):
        second = prepare_second()
        for layer in (first, second):
            layer.check(tokens)


def check_results_last(layer: MatrixCase, tokens: int) -> None:
    """Check that later calls of a linear or MoE kernel do not overwrite an earlier result."""
    results = [(out := layer.check_on(layer.inputs(tokens)), out.clone()) for _ in range(_CALLS)]
    if not all(torch.equal(out, copy) for out, copy in results):
        raise AssertionError(
            "a later call changed an earlier result: the kernel reuses its output buffer, and run must return a new one"
        )


def check_one_plan(
    kernel: PlannedKernel, first: PagedCase, second: PagedCase, activation_quant: ActivationQuant
) -> None:
    """Check that after one `plan`, an attention kernel is correct for two layers with different caches and weights."""
    first.check(kernel, activation_quant)
    cause = (
        "the kernel is wrong for a step's second layer. One instance serves every layer, so it must not keep "
        "a layer's cache or weights on self"
    )
    with blaming(cause):
        second.check_planned(kernel, activation_quant)


def check_host_batch_is_copied(kernel: PlannedKernel, layer: PagedCase, activation_quant: ActivationQuant) -> None:
    """Check that a kernel neither modifies nor keeps the `HostBatch` arrays, which the engine reuses after `plan`."""
    kernel.plan(lent := deepcopy(layer.host))
    for name, array in _arrays(lent).items():
        if not np.array_equal(array, _arrays(layer.host)[name]):
            raise AssertionError(f"plan wrote to the HostBatch's {name}, which is the engine's own")
        array.fill(name == "lengths")  # Overwrite with values that are wrong but in bounds.
    cause = "the kernel keeps the HostBatch arrays, which change after plan returns: copy what run needs"
    with blaming(cause, control=lambda: layer.check(kernel, activation_quant)):
        layer.check_planned(kernel, activation_quant)


def _arrays(batch: HostBatch) -> dict[str, np.ndarray]:
    return {name: getattr(batch, name) for name in ("page_table", "rows", "lengths", "query_starts")}
