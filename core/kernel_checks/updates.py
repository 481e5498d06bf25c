"""What the checks of a backend's `updatable` claim share: replacing its weights in place, as the engine does."""

from typing import Any

import torch

from core.checkpoint.updates.nested import overwrite, storages
from core.errors import CheckpointError

STALE = (
    "the backend declares `updatable`, but is wrong once its weights have been overwritten in place: it must keep "
    "nothing that it computed from them, and no address"
)


def update_in_place(held: Any, fresh: Any, spared: Any = ()) -> None:
    """Copy `fresh` into `held`, and then zero its memory, which the engine would free. That of `spared` is left."""
    try:
        overwrite(held, fresh)
    except CheckpointError:
        raise AssertionError(
            "the backend declares `updatable`, but what prepare returns for two sets of weights differs in more than "
            "the values of its tensors, as with a Python number, a closure or an object that is not a dataclass"
        ) from None
    for storage in storages(fresh) - storages([held, spared]):
        torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).zero_()
