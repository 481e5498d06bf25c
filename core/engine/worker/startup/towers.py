"""Builds and loads a plan's vision and audio encoders, which every rank of the first pipeline stage holds whole."""

from collections.abc import Iterator
from functools import partial
from pkgutil import resolve_name

from core.api import BuildContext
from core.api.models import Config, Encoder, Model
from core.checkpoint.updates.store import WeightStore
from core.engine.runner.media import Towers
from core.errors import CheckpointError, CoreError
from core.messages import Media
from core.plan import Plan


class Encoders:
    """The encoders of a plan's towers. They are built without weights, so that a broken library is detected early."""

    def __init__(self, plan: Plan, context: BuildContext) -> None:
        self._context_length = plan.context_length
        self._towers = plan.towers if plan.is_first_stage else ()
        self._encoders: list[Encoder] = []
        for tower in self._towers:
            try:
                self._encoders.append(resolve_name(tower.encoder)(tower, Config(plan.model.config), context))
            except Exception as error:
                raise CoreError(f"the {tower.kind} tower cannot be built: {error}; drop --enable-multimodal") from error

    def load(self, store: WeightStore) -> None:
        for tower, encoder in zip(self._towers, self._encoders, strict=True):
            for name, tensor in encoder.weights.items():
                try:
                    store.keep_tensor(tower.prefix + name, tensor)
                except (StopIteration, RuntimeError) as error:
                    wanted = f"{tower.prefix}{name} of shape {list(tensor.shape)}"
                    raise CheckpointError(f"the weight files lack {wanted}, for the {tower.kind} tower") from error

    def bound_to(self, model: Model) -> Towers:
        """Return the encoders as the runner calls them."""
        pairs = zip(self._towers, self._encoders, strict=True)
        return {tower.kind: partial(lambda encoder, data: encoder(data, model), encoder) for tower, encoder in pairs}

    def largest_inputs(self) -> Iterator[Media]:
        """Yield each tower's costliest input that fits the context, at the start of a prompt."""
        for tower, encoder in zip(self._towers, self._encoders, strict=True):
            yield Media.of(tower.kind, 0, encoder.largest_input(min(tower.tokens, self._context_length)))
