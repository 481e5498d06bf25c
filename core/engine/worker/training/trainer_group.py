"""A process group that the engine's ranks share with a trainer, whose rank 0 broadcasts new weights."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from core.api import E8M0, torch_dtype
from core.errors import RequestError
from core.messages.rollouts import JoinGroup
from core.utils.daemon import in_daemon_thread

_ERROR_HANDLING, _ABORT_ONLY_THE_GROUP = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "2"


class TrainerGroup:
    """One rank's membership. It is apart from `torch.distributed`'s own groups, which a single rank does not have."""

    def __init__(self, op: JoinGroup, rank: int, device: torch.device) -> None:
        """Wait for the trainer and the other ranks. Raises `RequestError` if they do not come."""
        c10d: Any = distributed  # Its stubs do not export the stores and the backends.
        if op.backend == "nccl" and device.type != "cuda":
            raise RequestError("nccl needs a GPU; on a CPU, use the backend gloo", "backend")
        self._device = device if op.backend == "nccl" else torch.device("cpu")
        self._timeout = timedelta(seconds=op.timeout)
        try:
            store = _connected_store(op)
            # Trainers prefix the store with the group's name. torch adds that name again, and the device's type.
            for prefix in (op.group_name, f"{op.group_name}/", f"{self._device.type}/"):
                store = c10d.PrefixStore(prefix, store)
            if op.backend == "gloo":
                self._group = c10d.ProcessGroupGloo(store, rank, op.world_size, self._timeout)
            else:
                with _surviving_nccl_errors():
                    self._group = c10d.ProcessGroupNCCL(store, rank, op.world_size, c10d.ProcessGroupNCCL.Options())
        except RuntimeError as error:
            where = f"{op.master_address}:{op.master_port}"
            raise RequestError(f"cannot join the group {op.group_name!r} at {where}: {first_line(error)}") from error

    def receive(self, dtype: str, shape: Sequence[int]) -> Tensor:
        """Receive the next tensor that rank 0 broadcasts."""
        tensor = torch.empty(shape, dtype=torch_dtype(dtype), device=self._device)
        options = distributed.BroadcastOptions()
        options.rootRank = 0
        self._group.broadcast([tensor.reshape(-1).view(torch.uint8)], options).wait(self._timeout)
        return tensor.view(torch.float8_e8m0fnu) if dtype == E8M0 else tensor

    def close(self) -> None:
        """Leave without waiting for the trainer, which may be gone."""
        with suppress(RuntimeError):
            self._group.abort()


def _connected_store(op: JoinGroup) -> Any:
    """Connect to the trainer's store, or raise `RuntimeError` once the timeout has passed.

    `TCPStore` retries past its own timeout, and waits for ever on a port that accepts but belongs to something else.
    """
    c10d: Any = distributed
    timeout = timedelta(seconds=op.timeout)
    store = in_daemon_thread(c10d.TCPStore, op.master_address, op.master_port, op.world_size, False, timeout)
    try:
        return store.result(op.timeout)
    except TimeoutError:
        raise RuntimeError(f"no torch.distributed store answered there in {op.timeout:g} s") from None


def first_line(error: BaseException) -> str:
    """Return an error's message without the C++ stack that torch may append."""
    return str(error).partition("\n")[0] or type(error).__name__


@contextmanager
def _surviving_nccl_errors() -> Iterator[None]:
    """Keep torch from ending this process when a group that is made in this block loses its trainer."""
    before, os.environ[_ERROR_HANDLING] = os.environ.get(_ERROR_HANDLING), _ABORT_ONLY_THE_GROUP
    try:
        yield
    finally:
        if before is None:
            del os.environ[_ERROR_HANDLING]
        else:
            os.environ[_ERROR_HANDLING] = before
