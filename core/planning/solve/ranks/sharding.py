"""Computes the shapes that one rank holds under tensor and expert parallelism. They are the same on every rank."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import accumulate

from msgspec.structs import replace

from core.api import WeightFormat
from core.api.models import (
    AttentionSite,
    ExpertsSite,
    Matrix,
    ModelDescription,
    Part,
    PlainTensor,
    RecurrentSite,
    WeightedSite,
)
from core.plan import Layout


def shard(
    model: ModelDescription, layout: Layout, formats: Mapping[str, WeightFormat] | None = None
) -> ModelDescription:
    """Return the description of one rank's shard of the model.

    It returns a description even if the layout has `sharding_errors`, so that planning can go on to find other
    problems. `formats` has each site's weight format, which may ask for experts to be sharded in whole scale blocks.
    """
    if layout.tp == 1 and not any(_is_interleaved(site.matrix) for site in model.linears):
        return model
    ways = layout.attention_tp

    def experts(site: ExpertsSite) -> ExpertsSite:
        block, count = _padding_block(site, (formats or {}).get(site.name)), _shard_size(site.down.experts, layout.ep)
        gate_up, down = (replace(_sharded(each, layout.experts_tp, block), experts=count) for each in site.matrices)
        return replace(site, gate_up=gate_up, down=down)

    def attention(site: AttentionSite) -> AttentionSite:
        return replace(site, heads=_shard_size(site.heads, ways), kv_heads=_shard_size(site.kv_heads, ways))

    def recurrent(site: RecurrentSite) -> RecurrentSite:
        key_heads = _shard_size(site.key_heads, ways)
        return replace(site, key_heads=key_heads, heads=key_heads * (site.heads // site.key_heads))

    def tensor(whole: PlainTensor) -> PlainTensor:
        if not whole.sharded or ways == 1:
            return whole
        rows, *rest = whole.shape
        sections = tuple(_shard_size(each, ways) for each in whole.sections)
        shape = (sum(sections) or _shard_size(rows, ways), *rest)
        return replace(whole, shape=shape, starts=_starts(rows, ways, ways), sections=sections)

    return replace(
        model,
        linears=tuple(replace(site, matrix=_sharded(site.matrix, ways)) for site in model.linears),
        experts=tuple(map(experts, model.experts)),
        attentions=tuple(map(attention, model.attentions)),
        recurrents=tuple(map(recurrent, model.recurrents)),
        tensors={name: tensor(each) for name, each in model.tensors.items()},
    )


def sharding_errors(model: ModelDescription, formats: Mapping[str, WeightFormat], layout: Layout) -> dict[str, bool]:
    """Return the reasons why the layout cannot shard this model, one for each kind of error.

    Each message maps to whether the error is in the experts, where another EP size may help.
    """
    errors: dict[str, str] = {}
    for weighted in model.weighted_sites:
        for error in _interleave_errors(weighted, formats[weighted.name]):
            errors.setdefault("interleave", error)
    if layout.tp == 1:
        return dict.fromkeys(errors.values(), False)
    ways = layout.attention_tp
    for site in model.attentions:
        if site.heads % ways:
            errors["heads"] = f"{site.heads} attention heads do not divide among {ways} ranks"
        elif site.kv_heads % ways and ways % site.kv_heads:
            errors["heads"] = f"{site.kv_heads} KV heads neither divide among {ways} ranks nor repeat evenly over them"
    # A key head is never replicated: Mamba-2's norm spans a group, and the convolution's channels would repeat.
    undivided = tuple(f"{site.name}." for site in model.recurrents if site.key_heads % ways)
    for each in model.recurrents:
        if each.key_heads % ways:
            noun = "Mamba groups" if each.variant == "mamba2" else "linear attention key heads"
            errors["key_heads"] = f"{each.key_heads} {noun} do not divide among {ways} ranks"
    for linear in model.linears:
        if linear.diagonal_blocks % ways:
            errors["blocks"] = f"the {linear.diagonal_blocks} groups of {linear.name} do not divide among {ways} ranks"
    for experts in model.experts:
        if experts.down.experts % layout.ep:
            errors["experts"] = f"{experts.down.experts} experts do not divide into {layout.ep} groups"
    for weighted in model.weighted_sites:
        # The LM head may be sharded unevenly. Attention projections are skipped if the head count is already reported.
        is_reported = weighted.name.startswith(undivided) or ("heads" in errors and ".self_attn." in weighted.name)
        if weighted.layer is not None and not is_reported and _padding_block(weighted, formats[weighted.name]) == 1:
            among = layout.experts_tp if isinstance(weighted, ExpertsSite) else ways
            for error in _matrix_errors(weighted, formats[weighted.name], among):
                errors.setdefault(type(weighted).__name__, error)
    return {error: kind in ("experts", ExpertsSite.__name__) for kind, error in errors.items()}


def _padding_block(site: WeightedSite, stored: WeightFormat | None) -> int:
    """Return the multiple that a shard of the experts' intermediate size is rounded up to, or 1 if it is not."""
    if not (isinstance(site, ExpertsSite) and stored and stored.pads_experts):
        return 1
    block = max(size for spec in stored.tensors for size in spec.block)
    return 1 if site.down.columns % block else block


def _matrix_errors(site: WeightedSite, stored: WeightFormat, ways: int) -> Iterator[str]:
    for matrix in site.matrices:
        sections = [(part, rows) for part in matrix.parts for rows in _sections(part)]
        for part, rows in sections if matrix.parallel else ():
            axis = 0 if matrix.parallel == "column" else 1
            size, pieces = (matrix.columns, ways) if axis else (rows, _pieces(part, ways))
            block = max(spec.block[axis] for spec in stored.tensors) or 1
            subject = f"the {size} {'input' if axis else 'output'} features of {part.module(0)}"
            if size % pieces:
                yield f"{subject} do not divide among {pieces} ranks"
            elif pieces > 1 and axis and stored.scattered_columns:
                yield f"{subject} cannot be sharded, since {stored.name} scatters those that share a scale"
            elif pieces > 1 and (each := size // pieces) % block:
                yield f"{subject} give each of {pieces} ranks {each}, which cuts {stored.name}'s scale block of {block}"


def _interleave_errors(site: WeightedSite, stored: WeightFormat) -> Iterator[str]:
    """Yield an error if putting interleaved sections in order would part output features that share a scale."""
    matrix, block = site.matrices[0], max(spec.block[0] for spec in stored.tensors) or 1
    if matrix.alternates and block > 1:
        yield f"{matrix.parts[0].name} alternates gate and up, which cuts {stored.name}'s scale block of {block}"
    for part in matrix.parts:
        for rows in part.sections if part.interleave > 1 else ():
            if (run := rows // part.interleave) % block:
                yield f"{part.name} interleaves {run} features, which cuts {stored.name}'s scale block of {block}"


def _shard_size(total: int, ways: int, block: int = 1) -> int:
    return -(-total // (ways * block)) * block


def _pieces(part: Part, ways: int) -> int:
    """Return the number of distinct shards of a module.

    With fewer heads than ranks, several ranks hold the same shard.
    """
    return min(ways, part.heads or ways)


@lru_cache(maxsize=256)  # Every layer has the same sizes.
def _starts(total: int, pieces: int, ways: int, offset: int = 0, block: int = 1) -> tuple[int, ...]:
    """Return the offset of each rank's shard. If the size does not divide evenly, the last shards overlap, not pad."""
    size = _shard_size(total, pieces, block)
    return tuple(offset + min(rank * pieces // ways * size, total - size) for rank in range(ways))


def _sharded(matrix: Matrix, ways: int, block: int = 1) -> Matrix:
    if matrix.parallel is None or (ways == 1 and not _is_interleaved(matrix)):
        return matrix
    if matrix.parallel == "row":
        size, starts = _shard_size(matrix.columns, ways, block), _starts(matrix.columns, ways, ways, 0, block)
        overlaps = tuple(min(rank * size - start, size) for rank, start in enumerate(starts)) if block > 1 else ()
        return replace(matrix, columns=size, column_starts=starts, column_overlaps=overlaps)
    block *= 2 if matrix.alternates else 1
    return replace(matrix, parts=tuple(run for part in matrix.parts for run in _runs(part, ways, block)))


def _runs(part: Part, ways: int, block: int) -> Iterator[Part]:
    """Yield a rank's shard of a column-parallel module, as runs of output features that are consecutive on disk."""
    sizes = [rows // part.interleave for rows in _sections(part)]
    offsets = list(accumulate(sizes, initial=0))
    for rows, offset in ((sizes[each], offsets[each]) for each in part.order or range(len(sizes))):
        if part.interleave == 1:
            pieces = _pieces(part, ways)
            yield Part(part.name, _shard_size(rows, pieces, block), starts=_starts(rows, pieces, ways, offset, block))
            continue
        for group in range(_shard_size(part.interleave, ways)):
            groups = _starts(part.interleave, ways, ways, group)
            yield Part(part.name, rows, starts=tuple(each * sum(sizes) + offset for each in groups))


def _sections(part: Part) -> tuple[int, ...]:
    """Return the output features of each matrix that a module stacks."""
    return part.sections or (part.rows // part.folds,) * part.folds


def _is_interleaved(matrix: Matrix) -> bool:
    return any(part.interleave > 1 for part in matrix.parts)
