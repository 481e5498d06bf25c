"""Replays a release's saved plans, and lists the keys under which kernels look into a tuning table."""

import json
import re
from dataclasses import fields
from importlib.metadata import entry_points
from pkgutil import resolve_name

import torch

from core.api import BuildContext, LinearNeed, MoENeed
from tests.compat.support import core, read, write_model

_TUNABLE = {"triton": ["unquantized", "fp8_block", "fp8_channel", "nvfp4"], "triton_int4": ["awq_g128"]}
_HOOKS = {"quant": "core_quant_methods", "moe": "core_moe_runners"}


def installed_backends():
    """As KIND:NAME."""
    return sorted(set(re.findall(r"(?m)^\w+:[\w.+-]+(?=\s)", core("plugins", "--gpu", "h100").output)))


def replay_faults(release, name, parent, *flags, saved=None):
    """Why `--expect` does not accept one of the release's plans, or the file `saved` in its place.

    A backend that is newer than the release may win under `auto`, and `--expect` is meant to refuse that. So those
    are excluded, as its fix would advise.
    """
    index = read(release, "plans.json")
    model, *own = index["commands"][name].split()
    newer = [f"--exclude-backend={each}" for each in installed_backends() if each not in index["backends"]]
    saved = saved or release / "plans" / f"{name}.json"
    done = core("plan", write_model(parent, model), *own, *newer, *flags, "--expect", saved, "--json")
    problems = [each["message"] for each in json.loads(done.output)["problems"]] if done.output else [done.errors]
    return [f"the saved plan {name}: {each}" for each in problems]


def describe_tuning_keys():
    """By backend and shape: the token counts that are asked about, and the field names of the candidates."""
    described = {}
    for kind, backend in _tunable_backends():
        shapes = described.setdefault(f"{kind}:{backend.name}", {})

        def choose(shape, tokens, candidates, shapes=shapes):
            listed, entry = list(candidates), shapes.setdefault(shape, {"tokens": [], "knobs": []})
            spellings = {" ".join(sorted(field.name for field in fields(each))) for each in listed}
            entry.update(tokens=sorted({*entry["tokens"], tokens}), knobs=sorted({*entry["knobs"], *spellings}))
            return listed[0]

        limits = {"max_sequences": 64, "max_tokens": 256, "context_length": 256}
        idle = {"fused_ops": False, "options": {}, "route": None}
        context = BuildContext(device=torch.device("cpu"), dtype=torch.bfloat16, choose=choose, **limits, **idle)
        for weight_format in _TUNABLE[backend.name]:
            resolve_name(backend.factory)(_need(kind, weight_format), context)
    return described


def _tunable_backends():
    for entry in entry_points(group="core.plugins"):
        if entry.dist.name in ("core-serve", "core-quant-int4"):
            for kind, hook in _HOOKS.items():
                yield from ((kind, each) for each in getattr(entry.load(), hook, list)() if each.name in _TUNABLE)


def _need(kind, weight_format):
    shared = {"device": "sm90", "dtype": "bfloat16", "weight_format": weight_format}
    if kind == "quant":
        return LinearNeed(**shared, rows=2112, columns=7168)
    return MoENeed(**shared, hidden=7168, intermediate=256, experts=256, top_k=8, routing="softmax_renormalized")
