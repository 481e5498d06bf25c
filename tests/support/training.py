"""What tests need to play a trainer: changed weights, and a process group made as SGLang's trainers make it."""

import copy
import socket
from datetime import timedelta

import torch
from torch import distributed
from torch.distributed import distributed_c10d as c10d

from core.testing.models import assert_matches, greedy, random_prompt

PROMPT = random_prompt(37)


@torch.no_grad()
def trained(model, seed=1, spread=0.05):
    """Return a copy of a transformers model in which every parameter has moved."""
    other, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for each in other.parameters():
        each.add_(spread * torch.randn(each.shape, generator=generator))
    return other


def assert_serves(engine, model, prompt=PROMPT):
    (output,) = engine.generate([prompt], greedy(4))
    assert_matches(model, prompt, output)
    return output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def trainer_group(port, world_size, name):
    """Join as rank 0, through the private helper that slime, verl and OpenRLHF all call."""
    timeout = timedelta(seconds=120)
    store, _, _ = next(distributed.rendezvous(f"tcp://127.0.0.1:{port}", 0, world_size, timeout=timeout))
    store = distributed.PrefixStore(name, store)
    group, _ = c10d._new_process_group_helper(world_size, 0, [], "gloo", store, group_name=name, timeout=timeout)
    c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(world_size)}
    return group


def listed(tensors):
    """Return the fields by which an update over a process group describes these tensors."""
    dtypes = [str(each.dtype).removeprefix("torch.") for each in tensors.values()]
    return {"names": list(tensors), "dtypes": dtypes, "shapes": [list(each.shape) for each in tensors.values()]}
