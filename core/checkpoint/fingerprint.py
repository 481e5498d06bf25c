"""Tells checkpoints of the same architecture apart, without reading them whole."""

import hashlib
from pathlib import Path

from core.plan import WeightsPlan

_FILES, _SAMPLES, _SAMPLE_BYTES = 8, 64, 256


def fingerprint(weights: WeightsPlan) -> str | None:
    """Return a hash of samples from the weight files, or None if they are not on this host.

    It differs between fine-tunes, but may miss a change to a few tensors.
    """
    if weights.dummy:
        return "dummy"
    if not (names := sorted(weights.files)):
        return None
    digest = hashlib.sha256()
    try:
        for name in names[:: -(-len(names) // _FILES)]:
            path = Path(weights.source.folder, name)
            size = path.stat().st_size
            with path.open("rb", buffering=0) as file:
                for sample in range(1, _SAMPLES + 1):
                    file.seek(size * sample // (_SAMPLES + 1))
                    digest.update(file.read(_SAMPLE_BYTES))
    except OSError:
        return None
    return digest.hexdigest()[:12]
