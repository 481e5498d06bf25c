"""What the device knows of each request. Its lengths are the truth: the host learns them a step late."""

import torch
from torch import Tensor

from core.api import BuildContext
from core.engine.step import NULL_ROW
from core.plan import Plan


class DeviceSequences:
    def __init__(self, plan: Plan, context: BuildContext) -> None:
        rows = plan.max_sequences + 1
        self._page_size = plan.kv.page_size
        self.page_table = torch.zeros((rows, plan.pages_per_sequence), dtype=torch.int32, device=context.device)
        self.lengths = self.page_table.new_zeros(rows)
        self.last_tokens = self.page_table.new_zeros(rows)
        self.counting = torch.arange(max(rows, plan.step_width), dtype=torch.int32, device=context.device)
        """0, 1, 2 and so on, for slicing."""

    def slots(self, rows: Tensor, positions: Tensor) -> Tensor:
        """Flat. `rows` is broadcast to `positions`."""
        entries = torch.add(positions // self._page_size, rows, alpha=self.page_table.shape[1])
        pages = self.page_table.view(-1).index_select(0, entries.flatten())
        return torch.add(positions.flatten() % self._page_size, pages, alpha=self._page_size)

    def advance(self, rows: Tensor, lengths: Tensor, last_tokens: Tensor) -> None:
        indices = rows.long()
        self.last_tokens.index_copy_(0, indices, last_tokens)
        self.lengths.index_copy_(0, indices, lengths)
        self.lengths[NULL_ROW].zero_()
