"""Decides which of a model's vision and audio encoders (its towers) are loaded."""

import math
from dataclasses import dataclass, replace

from core.api import dtype_bytes
from core.api.models import ModelDescription, Tower
from core.planning.inputs.machine.host import Host
from core.planning.inputs.model.checkpoint import StoredModel
from core.planning.inputs.model.overrides import pixel_limits
from core.planning.inputs.model.tensors import tower_faults
from core.planning.problems import Edit, Problem
from core.planning.settings import Settings


@dataclass(frozen=True, slots=True)
class Towers:
    """The vision and audio encoders to load, with any problems and notes about them."""

    loaded: tuple[Tower, ...] = ()
    size: int = 0
    """The bytes that the encoders' weights take on every rank."""
    problems: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()

    def activations(self, context_length: int) -> int:
        """Return the most values that an encoder holds at once. One input is encoded at a time."""
        return max((each.activations * min(each.tokens, context_length) for each in self.loaded), default=0)

    def chunk_problems(self, model: ModelDescription, chunk: int, context: int, dp_groups: int) -> list[Problem]:
        """Return a problem if an image must be prefilled in one step, and the largest would not fit in a chunk."""
        tokens = min(max((each.tokens for each in self.loaded if each.kind == "image"), default=0), context)
        if tokens <= chunk or not any(site.bidirectional for site in model.attentions):
            return []
        message = f"a prefill chunk has {chunk} tokens, but must hold an image's {tokens}, since those see each other"
        return [Problem(message, (Edit("chunked_prefill_size", tokens * dp_groups), Edit.drop("enable_multimodal")))]


def choose_towers(settings: Settings, stored: StoredModel, host: Host, dtype: str) -> Towers:
    """Select the encoders to load, and note whatever in `--mm-process-config` has no effect on them."""
    towers, given = _choose(settings, stored, host, dtype), settings.mm_process_config
    if given and not any(tower.tokens_vary for tower in towers.loaded):
        note = "--mm-process-config has no effect: no tower is loaded that takes images of any size"
    elif given and given != {"image": pixel_limits(given)}:
        note = "of --mm-process-config, only image.min_pixels and image.max_pixels have an effect"
    else:
        return towers
    return replace(towers, notes=(*towers.notes, note))


def _choose(settings: Settings, stored: StoredModel, host: Host, dtype: str) -> Towers:
    """With `--enable-multimodal`, select each encoder whose weights and libraries are present. Refuse if none is."""
    towers, headers = stored.description.towers, stored.metadata.headers
    if not settings.enable_multimodal:
        kinds = " and ".join(tower.kind for tower in towers)
        return Towers(notes=(f"input is text only; --enable-multimodal adds {kinds}",) if towers else ())
    if stored.tower_fault:
        return Towers(problems=(Problem(stored.tower_fault, (Edit.drop("enable_multimodal"),)),))
    if not towers:
        return Towers(notes=("--enable-multimodal has no effect: this architecture is served for text only",))
    loaded, parameters, faults = [], 0, []
    for tower in towers:
        own = tuple(tower.prefix + name for name in tower.tensors) or tower.prefix
        on_disk = sum(math.prod(header.shape) for name, header in headers.items() if name.startswith(own))
        absent = [] if settings.gpu else [name for name in tower.libraries if not host.version(name)]
        if headers and not on_disk:
            faults.append(f"there is no {tower.kind} input: the weight files lack {tower.prefix}*")
        elif headers and (unfit := tower_faults(tower, headers)):
            faults.append(f"there is no {tower.kind} input: {'; '.join(unfit)}")
        elif absent:
            faults.append(f"there is no {tower.kind} input without {' and '.join(absent)}, from the extra `media`")
        else:
            loaded.append(tower)
            parameters += on_disk or tower.published_parameters
    if not loaded:
        return Towers(problems=tuple(Problem(fault, (Edit.drop("enable_multimodal"),)) for fault in faults))
    return Towers(tuple(loaded), parameters * dtype_bytes(dtype), notes=tuple(faults))
