"""An LLM inference server that negotiates its backends before any weights load."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from core.api.models import description
from core.messages import sampling_params as sampling
from core.utils.version import __version__ as __version__

if TYPE_CHECKING:
    from core.embedded import Engine
    from core.errors import CoreError, RequestError
    from core.messages.sampling_params import SamplingParams
    from core.text.generation import Output

__all__ = ["CoreError", "Engine", "Output", "RequestError", "SamplingParams"]

# Release 0.1.0 defined public classes in these two modules, so imports and pickles may still name them.
sys.modules.update({"core.description": description, "core.sampling": sampling})

_HOMES = {
    "CoreError": "core.errors",
    "Engine": "core.embedded",
    "Output": "core.text.generation",
    "RequestError": "core.errors",
    "SamplingParams": "core.messages.sampling_params",
}


def __getattr__(name: str) -> Any:
    # Import lazily: the planner and every plugin declaration import this package, and must not load torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'core' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
