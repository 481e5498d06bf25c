"""This host's GPUs, as NVML describes them. Unlike CUDA, NVML needs no torch and takes no GPU memory."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pynvml

from core.errors import UsageError
from core.planning.inputs.machine.hardware import Device


def visible_gpus(variable: str | None, host_memory: int) -> tuple[list[Device], str | None]:
    """Return the GPUs that CUDA will see, and why there are none on a host that seems to have some.

    They are in CUDA's order, given `CUDA_DEVICE_ORDER=PCI_BUS_ID`. NVML itself ignores `CUDA_VISIBLE_DEVICES`, for
    which `variable` stands in if it is given.
    """
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return [], None if absent else f"the NVIDIA driver does not answer ({error})"
    try:
        return _inspect(os.environ.get("CUDA_VISIBLE_DEVICES") if variable is None else variable, host_memory)
    except pynvml.NVMLError as error:
        raise UsageError(f"the GPU cannot be inspected ({error}); --device cpu does without it") from error
    finally:
        pynvml.nvmlShutdown()


def visible_indices(variable: str | None, uuids: Sequence[str]) -> list[int]:
    """Read `CUDA_VISIBLE_DEVICES` as CUDA does: indices or UUID prefixes, up to the first invalid entry."""
    if variable is None:
        return list(range(len(uuids)))
    indices = []
    for entry in map(str.strip, variable.split(",")):
        matches = [
            index
            for index, uuid in enumerate(uuids)
            if (entry == str(index) and not uuid.startswith("MIG-")) or (entry and uuid.startswith(entry))
        ]
        if len(matches) != 1:
            break
        indices += matches
    return indices


def _inspect(variable: str | None, host_memory: int) -> tuple[list[Device], str | None]:
    cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    instances = {index: _mig_instances(card) for index, card in enumerate(cards) if _is_in_mig_mode(card)}
    # Every device that CUDA_VISIBLE_DEVICES can name, with the index of its card: whole cards, then MIG instances.
    nameable = [*enumerate(cards), *((index, each) for index, own in instances.items() for each in own)]
    uuids = [pynvml.nvmlDeviceGetUUID(handle) for _, handle in nameable]
    named = [nameable[place] for place in visible_indices(variable, uuids)]

    # A CUDA process takes the first MIG instance that it can see, and then sees no other device.
    for index, handle in named:
        if instances.get(index):
            instance = instances[index][0] if handle is cards[index] else handle
            return [_describe(cards[index], instance, host_memory)], None
    gpus = [_describe(card, card, host_memory) for index, card in named if index not in instances]
    if gpus or not cards:
        return gpus, None
    if named:
        return [], "it is in MIG mode, and has no instance that this process may use"
    return [], f"CUDA_VISIBLE_DEVICES={variable} names no whole GPU and no MIG instance"


def _is_in_mig_mode(card: Any) -> bool:
    try:
        current, _pending = pynvml.nvmlDeviceGetMigMode(card)
    except pynvml.NVMLError:  # Most cards have no such mode.
        return False
    return bool(current == pynvml.NVML_DEVICE_MIG_ENABLE)


def _mig_instances(card: Any) -> list[Any]:
    instances = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        # A slot may be empty, or hold another container's instance.
        with suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
            instances.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index))
    return instances


def _describe(card: Any, handle: Any, host_memory: int) -> Device:
    """Describe `handle`, a card or one of its MIG instances. Under MIG, only an instance can report its memory."""
    name = pynvml.nvmlDeviceGetName(handle)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    except pynvml.NVMLError_NotSupported:  # A GPU with unified memory, such as the GB10, has none of its own.
        memory = host_memory
    architecture = "sm{}{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(card))
    return Device(name, architecture, memory)
