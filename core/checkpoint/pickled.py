"""Reads tensor names, dtypes and shapes from a `torch.save` file, without torch and without running pickled code."""

import pickle
import zipfile
from collections import OrderedDict
from typing import IO, Any

from core.errors import CheckpointError

PICKLED = "pytorch_model.bin"
_STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "BoolStorage": "bool",
}


class _Outline(pickle.Unpickler):
    """An unpickler that replaces the globals of a plain state dict with harmless stand-ins, and rejects all others."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda dtype, offset, shape, *rest: (dtype, tuple(shape))
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *rest: tensor
            case "torch", storage if storage in _STORAGE_DTYPES:
                return _STORAGE_DTYPES[storage]
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")

    def persistent_load(self, storage: Any) -> Any:
        return storage[1]


def read_outline(file: IO[bytes], label: str) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Return each tensor's (dtype, shape), by name. `label` names the file in error messages."""
    try:
        with zipfile.ZipFile(file) as archive:
            (member,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            tensors = _Outline(archive.open(member)).load()
        return {str(name): (str(dtype), tuple(map(int, shape))) for name, (dtype, shape) in tensors.items()}
    except zipfile.BadZipFile as error:
        raise CheckpointError(f"{label} is truncated, or was not saved by torch 1.6 or later") from error
    except (pickle.UnpicklingError, AttributeError, EOFError, IndexError, TypeError, ValueError) as error:
        raise CheckpointError(f"{label} holds something other than named tensors: {error}") from error
