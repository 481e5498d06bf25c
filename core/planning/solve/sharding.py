"""Computes the shapes that one rank holds under tensor and expert parallelism. They are the same on every rank."""

from collections.abc import Iterator, Mapping
from functools import lru_cache

from msgspec.structs import replace

from core.api import WeightFormat
from core.api.models import AttentionSite, ExpertsSite, Matrix, ModelDescription, Part, PlainTensor, WeightedSite
from core.plan import Layout


def shard(model: ModelDescription, layout: Layout) -> ModelDescription:
    """Return the description of one rank's shard of the model.

    It returns a description even if the layout has `sharding_errors`, so that planning can go on to find other
    problems.
    """
    if layout.tp == 1:
        return model
    ways = layout.attention_tp

    def experts(matrix: Matrix) -> Matrix:
        return replace(_sharded(matrix, layout.experts_tp), experts=_shard_size(matrix.experts, layout.ep))

    def attention(site: AttentionSite) -> AttentionSite:
        return replace(site, heads=_shard_size(site.heads, ways), kv_heads=_shard_size(site.kv_heads, ways))

    def tensor(whole: PlainTensor) -> PlainTensor:
        if not whole.sharded or ways == 1:
            return whole
        rows, *rest = whole.shape
        return replace(whole, shape=(_shard_size(rows, ways), *rest), starts=_starts(rows, ways, ways))

    return replace(
        model,
        linears=tuple(replace(site, matrix=_sharded(site.matrix, ways)) for site in model.linears),
        experts=tuple(replace(site, gate_up=experts(site.gate_up), down=experts(site.down)) for site in model.experts),
        attentions=tuple(map(attention, model.attentions)),
        tensors={name: tensor(each) for name, each in model.tensors.items()},
    )


def sharding_errors(model: ModelDescription, formats: Mapping[str, WeightFormat], layout: Layout) -> dict[str, bool]:
    """Return the reasons why the layout cannot shard this model, one for each kind of error.

    Each message maps to whether the error is in the experts, where another EP size may help.
    """
    if layout.tp == 1:
        return {}
    errors, ways = {}, layout.attention_tp
    for site in model.attentions:
        if site.heads % ways:
            errors["heads"] = f"{site.heads} attention heads do not divide among {ways} ranks"
        elif site.kv_heads % ways and ways % site.kv_heads:
            errors["heads"] = f"{site.kv_heads} KV heads neither divide among {ways} ranks nor repeat evenly over them"
    for experts in model.experts:
        if experts.down.experts % layout.ep:
            errors["experts"] = f"{experts.down.experts} experts do not divide into {layout.ep} groups"
    for weighted in model.weighted_sites:
        # The LM head may be sharded unevenly. Attention projections are skipped if the head count is already reported.
        if weighted.layer is not None and not ("heads" in errors and ".self_attn." in weighted.name):
            among = layout.experts_tp if isinstance(weighted, ExpertsSite) else ways
            for error in _matrix_errors(weighted, formats[weighted.name], among):
                errors.setdefault(type(weighted).__name__, error)
    return {error: kind in ("experts", ExpertsSite.__name__) for kind, error in errors.items()}


def _matrix_errors(site: WeightedSite, stored: WeightFormat, ways: int) -> Iterator[str]:
    for matrix in site.matrices:
        for part in matrix.parts if matrix.parallel else ():
            axis = 0 if matrix.parallel == "column" else 1
            size, pieces = (matrix.columns, ways) if axis else (part.rows // part.folds, _pieces(part, ways))
            block = max(spec.block[axis] for spec in stored.tensors) or 1
            subject = f"the {size} {'input' if axis else 'output'} features of {part.module(0)}"
            if size % pieces:
                yield f"{subject} do not divide among {pieces} ranks"
            elif pieces > 1 and axis and stored.scattered_columns:
                yield f"{subject} cannot be sharded, since {stored.name} scatters those that share a scale"
            elif pieces > 1 and (each := size // pieces) % block:
                yield f"{subject} give each of {pieces} ranks {each}, which cuts {stored.name}'s scale block of {block}"


def _shard_size(total: int, ways: int) -> int:
    return -(-total // ways)


def _pieces(part: Part, ways: int) -> int:
    """Return the number of distinct shards of a module.

    With fewer heads than ranks, several ranks hold the same shard.
    """
    return min(ways, part.heads or ways)


@lru_cache(maxsize=256)  # Every layer has the same sizes.
def _starts(total: int, pieces: int, ways: int, offset: int = 0) -> tuple[int, ...]:
    """Return the offset of each rank's shard. If the size does not divide evenly, the last shards overlap, not pad."""
    size = _shard_size(total, pieces)
    return tuple(offset + min(rank * pieces // ways * size, total - size) for rank in range(ways))


def _sharded(matrix: Matrix, ways: int) -> Matrix:
    if ways == 1 or matrix.parallel is None:
        return matrix
    if matrix.parallel == "row":
        return replace(
            matrix, columns=_shard_size(matrix.columns, ways), column_starts=_starts(matrix.columns, ways, ways)
        )
    parts = [
        Part(part.name, _shard_size(rows, pieces), starts=_starts(rows, pieces, ways, fold * rows))
        for part in matrix.parts
        for rows, pieces in [(part.rows // part.folds, _pieces(part, ways))]
        for fold in range(part.folds)
    ]
    return replace(matrix, parts=tuple(parts))
