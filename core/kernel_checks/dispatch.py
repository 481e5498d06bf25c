"""Checks of all-to-all dispatchers. Every rank of the group must run the same checks at the same time."""

from typing import Any, Literal

import torch
from torch import Tensor

from core.api import ActivationQuant, Dispatched, Dispatcher
from core.kernel_checks.compare import assert_close
from core.kernel_checks.graphs import capture
from core.kernel_checks.guards import guarded

Load = Literal["even", "skewed"]
"""How tokens choose experts: at random, or all the same ones, so that a rank may receive everything or nothing."""


class DispatchCase:
    """A test case for one rank's `Dispatcher`.

    Each stand-in expert multiplies a token by gains of its own, which every rank knows. A rank can thus compute its
    tokens' results without the others, and a token that reaches the wrong expert or returns to the wrong place shows.
    """

    def __init__(self, dispatcher: Dispatcher[Any], activation_quant: ActivationQuant = "none") -> None:
        self._activation_quant = activation_quant
        self._dispatcher, self._need, self._context = dispatcher, dispatcher.need, dispatcher.context
        self._generator = torch.Generator(self._context.device).manual_seed(0)
        self._gains = self._uniform(self._need.experts, self._need.hidden)
        self._generator.manual_seed(1 + dispatcher.group.rank)

    def inputs(self, tokens: int, load: Load = "even") -> list[Tensor]:
        """Generate this rank's arguments of `dispatch`."""
        need = self._need
        scores = self._uniform(tokens, need.experts)
        if load == "skewed":
            scores[:, -need.top_k :] += 1
        x = (self._uniform(tokens, need.hidden) - 1).to(self._context.dtype)
        return [x, scores.topk(need.top_k).indices.int(), self._uniform(tokens, need.top_k)]

    def run(self, inputs: list[Tensor], fixed: bool) -> Tensor:
        """Dispatch, run this rank's stand-in experts, and combine."""
        return self._finish(self._dispatcher.dispatch(*inputs, fixed=fixed))

    def check(self, tokens: int, fixed: bool = False, load: Load = "even") -> None:
        """Check a step in which rank 0 has `tokens` tokens. Unless shapes are fixed, other ranks have fewer."""
        inputs = self.inputs(tokens if fixed else -(-tokens // (1 + self._dispatcher.group.rank % 3)), load)
        with guarded(inputs, "its inputs"):
            dispatched = self._dispatcher.dispatch(*inputs, fixed=fixed)
            self._validate(dispatched, tokens)
            out = self._finish(dispatched)
        self.compare(out, inputs)

    def check_replay(self, tokens: int) -> None:
        """Capture a step with its collectives in a CUDA graph, and replay it with tokens that go elsewhere."""
        buffers, inputs = self.inputs(tokens), self.inputs(tokens, "skewed")
        out, again = capture(lambda: self.run(buffers, fixed=True), self._context.device)
        for buffer, each in zip(buffers, inputs, strict=True):
            buffer.copy_(each)
        again()
        self.compare(out, inputs)

    def compare(self, out: Tensor, inputs: list[Tensor]) -> None:
        """Assert that `out` is the sum over all ranks' experts for these inputs."""
        x, ids, weights = inputs
        _assert_layout("the result of combine", out, self._context.dtype, x.shape)
        assert_close(out, self._experts(x, ids, weights, slice(None)), self._activation_quant)

    def _finish(self, dispatched: Dispatched[Any]) -> Tensor:
        first = self._dispatcher.group.rank * self._need.local_experts
        held = slice(first, first + self._need.local_experts)
        output = self._experts(dispatched.x, dispatched.expert_ids, dispatched.expert_weights, held)
        return self._dispatcher.combine(output.to(self._context.dtype), dispatched)

    def _experts(self, x: Tensor, ids: Tensor, weights: Tensor, held: slice) -> Tensor:
        by_expert = weights.new_zeros((len(x), self._need.experts)).scatter_(1, ids.long(), weights)
        return (by_expert[:, held] @ self._gains[held]).mul_(x)

    def _validate(self, dispatched: Dispatched[Any], most_sent: int) -> None:
        """Assert what MoE kernels take for granted."""
        need, rows = self._need, len(dispatched.x)
        if rows > need.ep_size * most_sent:
            raise AssertionError(
                f"dispatch gave {rows} rows, though {need.ep_size} ranks sent at most {most_sent} each"
            )
        _assert_layout("Dispatched.x", dispatched.x, self._context.dtype, (rows, need.hidden))
        _assert_layout("Dispatched.expert_ids", dispatched.expert_ids, torch.int32, (rows, need.top_k))
        _assert_layout("Dispatched.expert_weights", dispatched.expert_weights, torch.float32, (rows, need.top_k))
        ids = dispatched.expert_ids.sort(dim=1).values
        if ((ids < 0) | (ids >= need.experts)).any() or not ids.diff(dim=1).all():
            raise AssertionError("Dispatched.expert_ids must be valid and distinct in each row; see global_ids")

    def _uniform(self, *shape: int) -> Tensor:
        """Draw values between 0.5 and 1.5, whose sums never cancel."""
        return torch.empty(shape, device=self._context.device).uniform_(0.5, 1.5, generator=self._generator)


def _assert_layout(name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if (tensor.dtype, tensor.shape) != (dtype, shape) or not tensor.is_contiguous():
        found = f"{tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()}"
        raise AssertionError(f"{name} must be contiguous {dtype} {list(shape)}, but is {found}")
