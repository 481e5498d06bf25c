"""Moves a step's activations from one pipeline stage to the next, between the stages' CUDA graphs."""

from collections.abc import Callable

import torch

from core.layers.groups import Group
from core.layers.stage import StageModel
from core.plan import Plan


class StageLink:
    """Fills a stage's inbox from the stage before it, and sends its outbox to the stage after it.

    Each rank deals with the one that has its TP rank, so partial sums cross as they are, with no collective.
    """

    def __init__(self, plan: Plan, model: StageModel, stages: Group) -> None:
        self._stages = stages
        self._inbox = model.inbox.rows if model.inbox else None
        self._outbox = model.outbox.rows if model.outbox else None
        self._through_host = plan.on_gpu and plan.layout.collectives == "gloo"  # Gloo sends only host memory.
        self._sending = None
        """A copy of the outbox, so that the next step can run while this one's activations are on their way."""
        if self._outbox is not None:
            self._sending = torch.empty_like(self._outbox, device="cpu" if self._through_host else None)
        self._wait_until_sent: Callable[[], None] = lambda: None
        self._received = 0
        # NCCL connects two ranks, and allocates for that, at their first transfer. Free memory is measured after this.
        self.receive(1)
        self.send(1)

    def receive(self, tokens: int) -> None:
        """Receive the next step's activations. The rows that pad them to a graph's size are zeros."""
        if self._inbox is None:
            return
        if tokens < self._received:
            self._inbox[tokens : self._received].zero_()
        self._received, rows = tokens, self._inbox[:tokens]
        if tokens and self._through_host:
            self._stages.receive(on_host := torch.empty_like(rows, device="cpu"), self._stages.rank - 1)
            rows.copy_(on_host)
        elif tokens:
            self._stages.receive(rows, self._stages.rank - 1)

    def send(self, tokens: int) -> None:
        """Start sending the activations of the step that has just been launched."""
        if self._outbox is None or self._sending is None or not tokens:
            return
        self._wait_until_sent()
        rows = self._sending[:tokens].copy_(self._outbox[:tokens])
        self._wait_until_sent = self._stages.send(rows, self._stages.rank + 1)
