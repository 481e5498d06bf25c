"""The attention, mask and experts functions that transformers calls while it is traced.

Each records one node, after checking on small real tensors that the model's own eager code computes what core's kernels
do. So a soft cap, a sink or a clamp is noticed however the model spells it.
"""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from core.models.fallback import ops
from core.models.fallback.evaluation import Probe
from core.models.fallback.graph import TRACED_DTYPE, UnsupportedError, ancestors
from core.models.fallback.tracing.recorder import RECORDER, Traced

NAME = "core"
"""The name of the attention and experts implementations that these hooks register."""
_FEATURES = {"softcap": "a soft cap on its scores (softcap)", "s_aux": "attention sinks (s_aux)"}
_MASK_ROWS = 8


def register() -> None:
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)
    ExpertsInterface.register(NAME, _experts)


def _mask(*, q_length: int, kv_length: int, mask_function: Any, attention_mask: Any = None, **_: Any) -> Tensor:
    """Record a mask by its window: 0 if it is fully causal at this length, and None if it is not causal."""
    recorder = RECORDER.get()
    is_padded = attention_mask is not None and not recorder.read_on_host(attention_mask.all())
    with _disable_current_modes():
        window = None if is_padded or q_length != kv_length else _window(mask_function, kv_length)
    return recorder.emit(ops.mask, (window,), (1, 1, q_length, kv_length), TRACED_DTYPE)


def _window(sees: Callable[..., Tensor], length: int) -> int | None:
    queries, keys = torch.linspace(0, length - 1, _MASK_ROWS, dtype=torch.float64).long()[:, None], torch.arange(length)
    try:
        seen = sees(torch.tensor(0), torch.tensor(0), queries, keys[None]).expand(_MASK_ROWS, length)
    except (RuntimeError, TypeError, IndexError):  # It depends on the tokens.
        return None
    window = int(seen[-1].sum())
    return window % length if window and torch.equal(seen, (keys <= queries) & (keys > queries - window)) else None


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **keywords: Any) -> Any:
    recorder = RECORDER.get()
    where = recorder.scopes[-1]
    if attention_mask is None:  # Then transformers' own backends go by this flag.
        if not (getattr(module, "is_causal", True) if (flag := keywords.get("is_causal")) is None else flag):
            raise UnsupportedError(f"{where} is not causal")
        if keywords.get("sliding_window"):
            raise UnsupportedError(f"{where} has a sliding_window but no mask")
    for key, value in keywords.items():
        if isinstance(value, Traced) and any(each.op is ops.tokens for each in ancestors(value.node)):
            raise UnsupportedError(f"{where} gives attention the tensor {key}, which core's kernels do not take")
    scale = float(keywords.get("scaling") or q.shape[-1] ** -0.5)
    with _disable_current_modes():
        if not _is_plain_attention(module, [each.shape for each in (q, k, v)], scale, keywords):
            named = [phrase for key, phrase in _FEATURES.items() if keywords.get(key) is not None]
            feature = " and ".join(named) or "more than softmax attention"
            raise UnsupportedError(f"{where} has {feature}, which core's kernels do not compute")
    # Keys and values are cached at one width. Zeros change neither the scores nor the kept part of the output.
    width, kept = max(q.shape[-1], v.shape[-1]), v.shape[-1]
    q, k, v = (functional.pad(x, (0, width - x.shape[-1])) if x.shape[-1] < width else x for x in (q, k, v))
    out = recorder.emit(ops.attention, (q, k, v, attention_mask, scale), q.transpose(1, 2).shape, TRACED_DTYPE)
    return out[..., :kept], None


def _is_plain_attention(module: Any, shapes: list[torch.Size], scale: float, keywords: dict[str, Any]) -> bool:
    """Whether the eager attention in the module's own file is softmax attention, when given the same keywords."""
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    probe = Probe(tokens=4)
    q, k, v = (probe.normal(1, heads, 4, dim) for _, heads, _, dim in shapes)
    q *= torch.tensor([1.0, 1, 1, 10])[:, None] / (scale * q.shape[-1] ** 0.5)
    k += 10 * probe.normal(k.shape[-1])  # Softmax ignores what all keys share, but a cap on the scores does not.
    mask = torch.full((1, 1, 4, 4), -torch.inf).triu(1)
    expected = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(1, 2)
    try:
        return eager is not None and torch.allclose(eager(module, q, k, v, mask, **keywords)[0], expected, atol=2e-3)
    except (RuntimeError, TypeError):  # It uses a weight or another traced tensor.
        return False


def _experts(module: Any, x: Tensor, ids: Tensor, weights: Tensor, *others: Any, **keywords: Any) -> Tensor:
    recorder = RECORDER.get()
    with _disable_current_modes():
        if others or keywords or not _are_swiglu_experts(module):
            raise UnsupportedError(f"{recorder.scopes[-1]} are not plain SwiGLU experts, which core's kernels compute")
    return recorder.emit(ops.experts, (x, ids, weights, *module.down_proj.shape), x.shape, x.dtype)


def _are_swiglu_experts(module: Any) -> bool:
    """Whether the module's eager code computes SwiGLU experts, on a copy of it with narrow matrices."""
    if module._parameters.keys() - {key for key, value in module._parameters.items() if value is None} != _MATRICES:
        return False
    probe, narrow, count = Probe(), copy.copy(module), len(module.down_proj)
    gate_up, down = probe.normal(count, 8, 6), probe.normal(count, 6, 4)
    narrow._parameters = module._parameters | {"gate_up_proj": gate_up, "down_proj": down}
    x = probe.normal(16, 6) * torch.logspace(-2, 3, 16)[:, None]
    ids, weights = torch.tensor([[0, count - 1]] * 16), probe.normal(16, 2).abs()
    each = [ops.silu_and_mul(x @ gate_up[expert].T) @ down[expert].T for expert in (0, -1)]
    try:
        actual = type(module).forward.__wrapped__(narrow, x, ids, weights)
    except RuntimeError:
        return False
    return probe.agree(actual, weights[:, :1] * each[0] + weights[:, 1:] * each[1])


_MATRICES = {"gate_up_proj", "down_proj"}
