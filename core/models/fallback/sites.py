"""Describes a traced model to the planner: its sites and tensors, and their names in the checkpoint."""

import re
from collections.abc import Collection, Iterator

from msgspec import structs

from core.api.models import (
    EXPERT,
    LM_HEAD,
    CheckpointError,
    Config,
    ExpertsSite,
    LinearSite,
    Matrix,
    ModelDescription,
    Part,
    PlainTensor,
)
from core.models.fallback import ops
from core.models.fallback.analysis import Analysis, analyze
from core.models.fallback.graph import TRACED_DTYPE, Node, UnsupportedError, ancestors
from core.models.fallback.tensor_names import TensorNames

_LAYER = re.compile(r"\.(\d+)(?:\.|$)")
_OLDER_KEYS = ("rope_scaling", "rope_theta")


def describe(config: Config, on_disk: Collection[str]) -> ModelDescription:
    try:
        analysis = analyze(config)
        model = _describe(config, analysis, TensorNames(analysis.skeleton, on_disk))
    except UnsupportedError as error:
        raise CheckpointError(f"the transformers fallback cannot serve {config.architecture}: {error}") from error
    known = analysis.skeleton.config.to_dict()
    config.asked.update(known, _OLDER_KEYS if "rope_parameters" in known else ())
    return model


def _describe(config: Config, analysis: Analysis, names: TensorNames) -> ModelDescription:
    nodes = ancestors(analysis.logits)
    attentions = [node.args[-1] for node in nodes if node.op in (ops.attention, ops.fused_attention)]
    angles = ancestors(*(each for record in attentions for each in record.cos_sin))
    tensors = dict(each for node in (*nodes, *angles) for each in _tensors(node))
    vocabulary = analysis.logits.shape[-1]
    if any(each.sharded and each.shape[0] < vocabulary for each in tensors.values()):
        raise UnsupportedError("its LM head has tokens that its embedding lacks")
    records = dict.fromkeys(node.args[1] for node in nodes if node.op is ops.linear)
    if len(records) == 1:
        raise UnsupportedError("its layers have no linear layer that core recognizes")
    model = ModelDescription(
        architecture=config.architecture,
        factory="core.models.fallback.modules:build",
        config=dict(config.values),
        hidden_size=analysis.head.args[0].shape[-1],
        vocab_size=vocabulary,
        max_context=analysis.max_context,
        linears=tuple(_linear(each, names) for each in records),
        experts=tuple(_experts(node.args[3], names) for node in nodes if node.op is ops.experts),
        attentions=tuple(structs.replace(each.site, layer=_layer(each.site.name)) for each in attentions),
        tensors=tensors,
        unused_prefixes=(),
    )
    return names.applied_to(model)


def _layer(name: str) -> int:
    """Return the number of the decoder layer that holds a module, or 0 if none does."""
    return int(found[1]) if (found := _LAYER.search(name)) else 0


def _tensors(node: Node) -> Iterator[tuple[str, PlainTensor]]:
    """Yield the plain tensors that a node loads. A norm's weight that gets an offset needs float32 for the sum."""
    record = node.args[-1] if node.args else None
    if node.op is ops.weight:
        dtype = None if node.dtype == TRACED_DTYPE else str(node.dtype).removeprefix("torch.")
        if dtype not in (None, "float32", "int32", "int64"):
            raise UnsupportedError(f"{node.args[0]} is a tensor of {dtype}, which core does not load")
        yield node.args[0], PlainTensor(node.shape, dtype)
    elif node.op is ops.embedding:
        yield node.args[1], PlainTensor(node.args[2], sharded=True)
    elif isinstance(record, ops.Experts):
        for name, each in record.router_tensors.items():
            yield name, PlainTensor(each.shape, "float32" if name == record.router.bias else None)
    for norm in record.norms if isinstance(record, ops.Attention) else [record] if type(record) is ops.Norm else ():
        yield f"{norm.name}.weight", PlainTensor((norm.width,), "float32" if norm.offset else None)


def _linear(record: ops.Linear, names: TensorNames) -> LinearSite:
    if record.name != LM_HEAD:
        return LinearSite(name=record.name, layer=_layer(record.name), matrix=record.matrix, bias=record.bias)
    (part,) = record.matrix.parts
    matrix = structs.replace(record.matrix, parts=(structs.replace(part, name=names.head_module(part.name)),))
    return LinearSite(name=LM_HEAD, layer=None, matrix=matrix, plain=True)


def _experts(record: ops.Experts, names: TensorNames) -> ExpertsSite:
    if names.has(f"{record.name}.gate_up_proj.weight"):
        prefix, gate_up = record.name, [Part(f"{record.name}.gate_up_proj", 2 * record.width, folds=2)]
    else:
        prefix = f"{record.name}.{EXPERT}"
        gate_up = [Part(f"{prefix}.{each}", record.width) for each in ("gate_proj", "up_proj")]
    down = Part(f"{prefix}.down_proj", record.hidden)
    return ExpertsSite(
        name=record.name,
        layer=_layer(record.name),
        router=record.router,
        gate_up=Matrix(parts=tuple(gate_up), columns=record.hidden, experts=record.count, parallel="column"),
        down=Matrix(parts=(down,), columns=record.width, experts=record.count, parallel="row"),
    )
