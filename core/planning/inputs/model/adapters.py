"""Checks a LoRA adapter against the base model and the plan's limits, at start-up and whenever one is loaded later."""

import re
from collections.abc import Collection, Iterable, Mapping

import msgspec

from core.api.models import LinearSite, ModelDescription
from core.checkpoint.adapter import ADAPTER_FILE, StoredAdapter, read_adapter
from core.errors import CheckpointError
from core.plan import AdaptedModule, Adapter, LoRAPlan, Plan
from core.planning.inputs.model.tensor_names import spellings
from core.planning.wording import some

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_VOCABULARY = re.compile(r"\b(lm_head|embed_tokens|lora_embedding_[AB])\b")
_FLOATS = ("float32", "float16", "bfloat16")


class AdapterSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An adapter as an operator names it, in SGLang's JSON form."""

    lora_name: str
    lora_path: str
    pinned: bool = False

    def __post_init__(self) -> None:
        if not (self.lora_name and self.lora_path):
            raise ValueError("lora_name and lora_path must not be empty")

    @classmethod
    def parse(cls, text: str) -> "AdapterSpec":
        """Read one value of `--lora-paths`: `PATH`, `NAME=PATH` or JSON. Raises `ValueError` for a bad one."""
        if text.lstrip().startswith("{"):
            return msgspec.json.decode(text, type=cls)
        name, equals, path = text.partition("=")
        return cls(name, path if equals else name)


def why_not_adaptable(site: LinearSite, model: ModelDescription) -> str | None:
    """Return why a linear site cannot take adapters, or None if it can. That takes one input row for each token."""
    if site.layer is None:
        return "outside the decoder layers"
    if site.expanded:
        return "folded into attention as the model loads"
    owner, _, role = site.name.rpartition(".indexer.")
    is_sparse = role and owner and any(each.name == owner and each.variant == "sparse_mla" for each in model.attentions)
    return "part of a sparse indexer" if is_sparse else None


def adaptable_shapes(model: ModelDescription) -> dict[str, tuple[int, int]]:
    """Return the output and input features of each module that can take an adapter. `model` must be unsharded."""
    refused = _refused_modules(model)
    parts = ((part, site.matrix.columns) for site in model.linears for part in site.matrix.parts)
    return {part.name: (part.rows, columns) for part, columns in parts if part.name not in refused}


def _refused_modules(model: ModelDescription) -> dict[str, str]:
    reasons = ((site, why_not_adaptable(site, model)) for site in model.linears)
    return {part.name: reason for site, reason in reasons if reason for part in site.matrix.parts}


def matched_adapter(
    number: int,
    spec: AdapterSpec,
    stored: StoredAdapter,
    model: ModelDescription,
    shapes: Mapping[str, tuple[int, int]],
    has_towers: bool,
) -> Adapter:
    """Match an adapter's tensors to the model's modules. Raises `CheckpointError` if any of them does not fit.

    Tensors of a part that is not loaded, such as a vision tower without `has_towers`, cannot matter, and are skipped.
    """
    modules: dict[str, AdaptedModule] = {}
    unserved: dict[str, list[str]] = {}
    refused = _refused_modules(model)
    for name, header in stored.headers.items():
        found = _TENSOR.fullmatch(name)
        path = found[1] if found else name.removeprefix("base_model.model.")
        names = list(spellings(path, model.checkpoint_prefix))
        if not (found and (module := next((each for each in names if each in shapes), None))):
            if has_towers or not any(each.startswith(model.unused_prefixes) for each in names):
                unserved.setdefault(_why_unserved(names, bool(found), refused, model), []).append(path)
            continue
        a, b = (f"{name[: found.start(2)]}{side}.weight" for side in "AB")
        if missing := [each for each in (a, b) if each not in stored.headers]:
            raise CheckpointError(f"it has {name}, but no {missing[0]}")
        rank, (rows, columns) = max((1, *stored.headers[a].shape[:1])), shapes[module]
        if header.shape != (wanted := (rank, columns) if name == a else (rows, rank)):
            raise CheckpointError(f"it is for another base model: {name} is {list(header.shape)}, not {list(wanted)}")
        if header.dtype not in _FLOATS:
            raise CheckpointError(f"{name} is {header.dtype}, and adapters must be {', '.join(_FLOATS)}")
        modules[module] = AdaptedModule(a, b, rank, stored.scale(path, rank))
    if unserved:
        raise CheckpointError("; ".join(f"{why}: {some(list(dict.fromkeys(it)), 2)}" for why, it in unserved.items()))
    if not modules:
        raise CheckpointError("it adapts no module of this model")
    given = {"name": spec.lora_name, "path": spec.lora_path}
    return Adapter(id=number, pinned=spec.pinned, source=stored.source, file=ADAPTER_FILE, modules=modules, **given)


def _why_unserved(names: list[str], is_lora: bool, refused: Mapping[str, str], model: ModelDescription) -> str:
    if re.search(r"\.experts\b", names[0]):
        return "adapters on experts are not served"
    if _VOCABULARY.search(names[0]):
        return "adapters on the embedding or the LM head are not served"
    if not is_lora:
        return "it has tensors other than LoRA's A and B"
    if reason := next(filter(None, map(refused.get, names)), None):
        return f"it adapts modules that are {reason}"
    if any(f"{each}.weight" in model.tensors or each.startswith(model.unused_prefixes) for each in names):
        return "adapters on routers, norms and towers are not served"
    return "it adapts modules that the base model does not have"


def short_names(modules: Iterable[str]) -> list[str]:
    """Return the names by which `--lora-target-modules` knows these modules, such as `q_proj`."""
    return list(dict.fromkeys(module.rpartition(".")[2] for module in modules))


def limit_faults(adapter: Adapter, loaded: Collection[Adapter], lora: LoRAPlan) -> dict[str, str]:
    """Return why an adapter cannot join the `loaded` ones, by the setting whose limit it breaks."""
    faults = {}
    if any(each.name == adapter.name for each in loaded):
        faults["lora_paths"] = "another adapter has this name"
    if adapter.rank > lora.rank:
        faults["max_lora_rank"] = f"its rank is {adapter.rank}, and --max-lora-rank is {lora.rank}"
    if others := short_names(sorted(adapter.modules.keys() - lora.targeted)):
        faults["lora_target_modules"] = f"it adapts {', '.join(others)}, which --lora-target-modules leaves out"
    if lora.max_loaded is not None and len(loaded) >= lora.max_loaded:
        faults["max_loaded_loras"] = f"--max-loaded-loras is {lora.max_loaded}, and that many are loaded"
    if adapter.pinned and sum(each.pinned for each in loaded) + 1 >= lora.slots:
        faults["max_loras_per_batch"] = (
            f"pinning it would leave none of the {lora.slots} slots (--max-loras-per-batch) for other adapters"
        )
    return faults


def checked_adapter(
    number: int, spec: AdapterSpec, plan: Plan, lora: LoRAPlan, loaded: Collection[Adapter], cache_dir: str | None
) -> Adapter:
    """Read an adapter that is to join a running engine's `loaded` ones. Raises `CheckpointError` if it cannot."""
    stored = read_adapter(spec.lora_path, cache_dir)
    adapter = matched_adapter(number, spec, stored, plan.model, lora.shapes, bool(plan.towers))
    if faults := limit_faults(adapter, loaded, lora):
        raise CheckpointError("; ".join(faults.values()))
    return adapter
