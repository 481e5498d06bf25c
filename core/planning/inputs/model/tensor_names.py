"""Matches a model's description to the tensor names that its checkpoint really has.

A family describes the layout that its publisher uses. transformers also reads and writes others: with each layer's
experts stacked, with its own module names, with another prefix, or with a tied matrix stored as the LM head. Nothing
here depends on the family, so a plugin's family loads from these layouts too.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, product

from msgspec.structs import replace

from core.api.models.description import EXPERT, LM_HEAD, ExpertsSite, ModelDescription, Part
from core.planning.inputs.model.tensors import Headers

_PREFIXES = (
    ("", ""),
    ("", "model."),
    ("model.", ""),
    ("model.", "backbone."),
    ("_orig_mod.", ""),  # From torch.compile.
    ("module.", ""),  # From DistributedDataParallel.
    ("model.language_model.", "language_model.model."),
    ("model.language_model.", "model."),
    (LM_HEAD, f"language_model.{LM_HEAD}"),
)
"""Pairs of a prefix in the checkpoint and the prefix that a description may have in its place."""
_MODULES = (
    ("", ""),
    (".mlp.", ".block_sparse_moe."),
    (".router.weight", ".router.layer.weight"),
    ("model.blocks.", "model.layers."),
    (".LayerNorm.gamma", ".LayerNorm.weight"),
    (".LayerNorm.beta", ".LayerNorm.bias"),
)
"""Pairs of a part of a name that transformers uses in memory or once wrote, and its usual spelling."""
_STACKED = re.compile(r"(\.experts\.(?:gate_up|up|down)_proj)(_\w+)?$")
"""Stacked experts are bare parameters: `down_proj` is the weight, `down_proj_bias` the bias, and so on."""
_LAYER = re.compile(r"(?:\.layers|^layers|model\.blocks)\.(\d+)\.")


@dataclass(frozen=True, slots=True)
class Matched:
    """A description, and the checkpoint's tensor headers under the names that the description uses."""

    model: ModelDescription
    headers: Headers
    names_on_disk: Mapping[str, str] = field(default_factory=dict)
    """The name in the checkpoint of each tensor that the description calls something else."""


def match_names(describe: Callable[[Headers], ModelDescription], headers: Headers) -> Matched:
    """Describe a model so that it fits the checkpoint's layout. `describe` takes the headers that it may consult."""
    matched = _match(describe(headers), headers)
    head = next((name for name in headers if name.endswith(f"{LM_HEAD}.weight")), None)
    if head is None or all(name in matched.headers for name in matched.model.tensors):
        return matched
    # The embedding may be missing because it is tied to the LM head, and only the head's name was saved.
    others = {name: header for name, header in headers.items() if name != head}
    tied = _match(describe(others), others)
    for site in tied.model.linears:
        embedding = f"{site.matrix.parts[0].name}.weight"
        if site.name == LM_HEAD and embedding in tied.model.tensors and embedding not in tied.headers:
            return Matched(
                tied.model, {**tied.headers, embedding: headers[head]}, {**tied.names_on_disk, embedding: head}
            )
    return matched


def outside_the_model(model: ModelDescription, headers: Headers) -> list[str]:
    """Return the tensors of modules that the model does not have at all, such as a value head or a projector.

    Skipping these is safe. An unknown tensor inside a layer is not listed, since the layer may be wrong without it.
    """
    described = {LM_HEAD, *model.tensors, *(part.name for site in model.linears for part in site.matrix.parts)}
    modules = {module for name in described for module in _paths(name)}
    # These modules only hold others: the root, and those on the way from it to the layers.
    holders = {
        "",
        *(path for name in described if (found := _LAYER.search(name)) for path in _paths(name[: found.start()])),
    }
    layers = {str(site.layer) for site in (*model.attentions, *model.weighted_sites)}
    layers |= {found[1] for name in model.tensors if (found := _LAYER.search(name))}

    def is_outside(name: str) -> bool:
        unknown = next((path for path in _paths(name) if path not in modules), None)
        if unknown is not None and unknown.rpartition(".")[0] in holders:
            return True
        return (found := _LAYER.search(name)) is not None and found[1] not in layers

    # An unknown tensor keeps the checkpoint's spelling, which may hide that it is inside a layer.
    return [
        name
        for name in headers
        if not name.startswith(model.unused_prefixes) and all(map(is_outside, spellings(name, model.checkpoint_prefix)))
    ]


def _paths(name: str) -> Iterator[str]:
    """Yield `a`, `a.b` and `a.b.c` for the name `a.b.c`."""
    return accumulate(name.split("."), "{}.{}".format)


def _match(model: ModelDescription, headers: Headers) -> Matched:
    if model.names_on_disk:
        described_as = {name: described for described, name in model.names_on_disk.items()}
        headers = {described_as.get(name, name): header for name, header in headers.items()}
        return Matched(replace(model, names_on_disk={}), headers, model.names_on_disk)
    # An MTP layer is numbered from 0 too, and may be stored in another layout than the target's layers.
    used = (name for name in headers if not name.startswith(model.unused_prefixes))
    stacked = {_layer_number(name) for name in used if name.endswith((".experts.down_proj", ".down_proj_blocks"))}
    if not headers or (not stacked and all(name in headers for name in model.tensors)):
        return Matched(model, headers)
    model = replace(
        model, experts=tuple(stack_experts(s) if _layer_number(s.name) in stacked else s for s in model.experts)
    )
    modules = {
        part.module(expert)
        for site in model.weighted_sites
        for matrix in site.matrices
        for part, expert in product(matrix.parts, range(matrix.experts or 1))
    } | {site.name for site in model.attentions}  # KV scales may be the attention module's own tensors.

    def is_described(name: str) -> bool:
        return name in model.tensors or name.rpartition(".")[0] in modules

    renamed, names_on_disk = {}, {}
    for name, header in headers.items():
        others = spellings(name, model.checkpoint_prefix)
        described = name if is_described(name) else next(filter(is_described, others), name)
        # If two tensors claim one name, the second keeps its own, and is reported as unexpected.
        if described == name or described in headers or described in renamed:
            renamed[name] = header
        else:
            renamed[described], names_on_disk[described] = header, name
    model = replace(model, experts=tuple(_as_laid_out(site, renamed) for site in model.experts))
    return Matched(model, renamed, names_on_disk)


def _as_laid_out(site: ExpertsSite, headers: Headers) -> ExpertsSite:
    """Describe stacked experts as transposed if that is how both their tensors are stored, as Qwen3-VL publishes them.

    Either tensor may be square, but not both, so the shapes always tell.
    """
    for matrix in site.matrices:
        header = headers.get(f"{matrix.parts[0].name}.weight")
        if not (site.gated and header and header.shape == (matrix.experts, matrix.columns, matrix.rows)):
            return site
    return replace(site, gate_up=replace(site.gate_up, transposed=True), down=replace(site.down, transposed=True))


def _layer_number(name: str) -> str | None:
    return found[1] if (found := _LAYER.search(name)) else None


def stack_experts(site: ExpertsSite) -> ExpertsSite:
    """Describe a layer's experts as transformers holds them: one tensor for gate and up, and one for down."""
    if site.gate_up.alternates:  # transformers holds these as they are published.
        return site
    down = site.down.parts[0]
    parent = down.name.partition(f".{EXPERT}")[0] if EXPERT in down.name else down.name.rpartition(".")[0]
    parent = f"{parent.removesuffix('.experts')}.experts"
    first, folds = ("gate_up_proj", 2) if site.gated else ("up_proj", 1)
    return replace(
        site,
        gate_up=replace(site.gate_up, parts=(Part(f"{parent}.{first}", site.gate_up.rows, folds=folds),)),
        down=replace(site.down, parts=(Part(f"{parent}.down_proj", down.rows),)),
    )


def spellings(name: str, checkpoint_prefix: str) -> Iterator[str]:
    """Yield the names that a description may have for a tensor of the checkpoint."""
    name = _STACKED.sub(lambda found: found[1] + (".bias" if found[2] == "_bias" else f".weight{found[2] or ''}"), name)
    for (prefix, described), module in product((*_PREFIXES, (checkpoint_prefix, "")), _MODULES):
        if name.startswith(prefix):
            yield described + name.removeprefix(prefix).replace(*module)
