"""Tells checkpoints and adapters of the same architecture apart, without reading them whole."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from core.plan import Adapter, Source, WeightsPlan

_FILES, _SAMPLES, _SAMPLE_BYTES = 8, 64, 256


def fingerprint(weights: WeightsPlan) -> str | None:
    """Return a hash of samples from the weight files, or None if they are not on this host.

    It differs between fine-tunes, but may miss a change to a few tensors.
    """
    return "dummy" if weights.dummy else _sampled(weights.source, weights.files)


def adapter_fingerprint(adapter: Adapter) -> str:
    """Return what tells a LoRA adapter from another of the same name: samples from its file, and its scales."""
    scales = sorted({each.scale for each in adapter.modules.values()})
    return f"{_sampled(adapter.source, [adapter.file])} {scales}"


def _sampled(source: Source, files: Iterable[str]) -> str | None:
    if not (names := sorted(files)):
        return None
    digest = hashlib.sha256()
    try:
        for name in names[:: -(-len(names) // _FILES)]:
            path = Path(source.folder, name)
            size = path.stat().st_size
            with path.open("rb", buffering=0) as file:
                for sample in range(1, _SAMPLES + 1):
                    file.seek(size * sample // (_SAMPLES + 1))
                    digest.update(file.read(_SAMPLE_BYTES))
    except OSError:
        return None
    return digest.hexdigest()[:12]
