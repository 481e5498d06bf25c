"""The operations in plain torch: what a CPU runs, and what the Triton kernels are tested against."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, softplus


@dataclass(frozen=True, slots=True)
class Mixer:
    """The weights of one hyper-connection. From a token's `N` streams they compute its *mixes*, in float32.

    The first `N` mixes weigh the streams in a block's input (`pre`). The next `N` weigh its output in each stream
    (`post`), and the last `N * N` weigh the streams in each other (`comb`). A model's last mixer has only `pre`.
    """

    projection: Tensor
    """`[mixes, N * hidden]`. It is applied to the streams, end to end, after an RMS norm without a weight."""
    base: Tensor
    """The bias of each mix."""
    scale: Tensor
    """One factor each for the projections of `pre`, `post` and `comb`."""
    norm_weight: Tensor | None
    """The weight of an RMS norm of the block's input, or None for no norm."""
    norm_eps: float
    eps: float
    sinkhorn_steps: int

    @property
    def only_collapses(self) -> bool:
        """Whether the mixer has only `pre`, because no block follows it."""
        return len(self.scale) == 1


def merge(update: Tensor, streams: Tensor, mixing: Tensor | None) -> None:
    """Merge a block's output into `streams`, `[tokens, N, hidden]`, in place.

    `mixing` is float32 `[tokens, 1 + N, N]`: the weight in each new stream of `update`, then of each old stream.
    Without it, `update` is added to every stream.
    """
    if mixing is None:
        streams += update[:, None]
    else:
        streams.copy_(mixing.transpose(1, 2) @ torch.cat([update[:, None], streams], dim=1).float())


def connect(
    update: Tensor | None, streams: Tensor, mixing: Tensor | None, next_mixing: Tensor | None, mixer: Mixer
) -> Tensor:
    """Merge any `update` into `streams`, and return the next block's input, `[tokens, hidden]`.

    Unless the mixer only collapses, this writes how that block's output is to be merged into `next_mixing`, which may
    be `mixing` itself.
    """
    if update is not None:
        merge(update, streams, mixing)
    (_, count, hidden), exact = streams.shape, streams.float()
    projected = linear(rms_norm(exact.flatten(1), [count * hidden], eps=mixer.norm_eps), mixer.projection)

    def mixes(part: int, span: slice) -> Tensor:
        return projected[:, span] * mixer.scale[part] + mixer.base[span]

    if next_mixing is not None and not mixer.only_collapses:
        next_mixing[:, 0] = 2 * mixes(1, slice(count, 2 * count)).sigmoid()
        next_mixing[:, 1:] = _balanced(mixes(2, slice(2 * count, None)).unflatten(1, (count, count)), mixer)
    collapsed = ((mixes(0, slice(count)).sigmoid() + mixer.eps)[:, :, None] * exact).sum(dim=1)
    if mixer.norm_weight is not None:
        collapsed = rms_norm(collapsed, [hidden], mixer.norm_weight.float(), mixer.norm_eps)
    return collapsed.to(streams.dtype)


def _balanced(logits: Tensor, mixer: Mixer) -> Tensor:
    """Turn each token's square of logits into a matrix whose rows and columns sum to about 1 (Sinkhorn-Knopp)."""
    matrix = logits.softmax(dim=2) + mixer.eps
    for axis in [1, *[2, 1] * (mixer.sinkhorn_steps - 1)]:
        matrix = matrix / (matrix.sum(dim=axis, keepdim=True) + mixer.eps)
    return matrix


def route(
    logits: Tensor, bias: Tensor | None, table: Tensor | None, tokens: Tensor, top_k: int, scale: float
) -> tuple[Tensor, Tensor]:
    """Return each token's experts and their weights, which are their scores, scaled to sum to `scale`.

    A score is the root of a logit's softplus. The experts are the token's row of `table`, if there is one, and
    otherwise the top k of score plus `bias`.
    """
    scores = softplus(logits).sqrt()
    biased = scores if bias is None else scores + bias
    experts = biased.topk(top_k).indices if table is None else table.index_select(0, tokens)
    weights = scores.gather(1, experts)
    return experts.int(), weights * (scale / (weights.sum(dim=1, keepdim=True) + 1e-20))
