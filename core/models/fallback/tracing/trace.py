"""Traces a model on a short and on a long sequence, and joins the two into one graph for any token count."""

from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from core.models.fallback import ops
from core.models.fallback.graph import Length, Node, UnsupportedError, ancestors
from core.models.fallback.tracing.recorder import CPU, META, RECORDER, Recorder, Traced, aten
from core.models.fallback.tracing.skeleton import summary

_SHORT = 5


def trace(model: Any, context: int) -> Node:
    """Return the node of the model's logits for one sequence. `context` is the longest that it may be."""
    if context <= _SHORT + 1:
        raise UnsupportedError(f"it covers only {context} positions")
    # Not the whole context: indexing records nothing for a slice that happens to span its table.
    lengths = _SHORT, context - 1
    short = _record(model, lengths[0], first := Recorder())
    long = _record(model, lengths[1], Recorder(most_operations=2 * first.operations))
    _generalize(ancestors(short), ancestors(long), lengths)
    return _simplified(short)


def _record(model: Any, length: int, recorder: Recorder) -> Node:
    handles, originals = [], []
    stand_ins = _stand_ins(model)
    for name, module in model.named_modules():
        handles.append(module.register_forward_pre_hook(lambda *_, name=name: recorder.scopes.append(name)))
        handles.append(module.register_forward_hook(lambda *_: recorder.scopes.__delitem__(-1)))
        for tensors in (module._parameters, module._buffers):
            originals.append((tensors, dict(tensors)))
            tensors.update({key: stand_ins[id(each)] for key, each in tensors.items() if each is not None})
    previous = RECORDER.set(recorder)
    try:
        with recorder:
            ids = recorder.emit(ops.tokens, (), (length,), torch.int32).long()[None]
            logits: Traced = model(input_ids=ids, use_cache=False, return_dict=True).logits
    except UnsupportedError:
        raise
    except Exception as error:
        raise UnsupportedError(f"{recorder.scopes[-1] or 'it'} fails on text alone: {summary(error)}") from error
    finally:
        RECORDER.reset(previous)
        for handle in handles:
            handle.remove()
        for tensors, original in originals:
            tensors.update(original)
    return logits.node


def _stand_ins(model: Any) -> dict[int, Traced]:
    """Return a traced tensor for each parameter and buffer, by its `id`. Tied weights go by their first name."""
    saved = {id(each) for each in model.state_dict(keep_vars=True).values()}
    in_float32 = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    stand_ins = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        is_widened = tensor.is_floating_point() and any(each in name for each in in_float32)
        dtype = torch.float32 if is_widened else getattr(tensor, "traced_dtype", tensor.dtype)
        op, args = (ops.weight, (name,)) if id(tensor) in saved else (ops.constant, (tensor, dtype, CPU))
        node = Node(op, args, tuple(tensor.shape), dtype, name)
        stand_ins[id(tensor)] = Traced(node, torch.empty(tensor.shape, dtype=dtype, device=META))
    return stand_ins


def _generalize(short: list[Node], long: list[Node], lengths: tuple[int, int]) -> None:
    """Rewrite the `short` graph with a `Length` for each integer in which the two differ. All else must be equal."""
    twins = dict(zip(short, long, strict=False))

    def joined(first: Any, second: Any) -> Any:
        if isinstance(first, tuple | list):
            return tuple(joined(*pair) for pair in zip(first, second, strict=True))
        if isinstance(first, Node | Tensor):
            is_same = twins[first] is second if isinstance(first, Node) else first is second or first.equal(second)
        elif type(first) is type(second) is int and first != second:
            scale, rest = divmod(second - first, lengths[1] - lengths[0])
            first, is_same = Length(scale, first - scale * lengths[0]), not rest
        else:
            is_same = first == second
        if not is_same:
            raise ValueError
        return first

    for node, twin in zip_longest(short, long):
        try:
            if node is None or twin is None or node.op != twin.op or node.kwargs.keys() != twin.kwargs.keys():
                raise ValueError
            node.shape = joined(node.shape, twin.shape)
            node.args = twin.args if node.op is ops.mask else joined(node.args, twin.args)
            node.kwargs = {key: joined(value, twin.kwargs[key]) for key, value in node.kwargs.items()}
        except (ValueError, TypeError):
            where = next((each.scope for each in (twin, node) if each and each.scope), "its forward pass")
            raise UnsupportedError(
                f"{where} computes differently once a sequence is long, so its results would depend on the batch"
            ) from None


def _simplified(output: Node) -> Node:
    """Drop the operations that change nothing, and compute only once what the model computes repeatedly."""
    kept: dict[Node, Node] = {}
    known: dict[Any, Node] = {}
    for node in ancestors(output):
        node.args, node.kwargs = node.map_arguments(lambda leaf: kept[leaf] if isinstance(leaf, Node) else leaf)
        if node.op is ops.reshape and node.args[0].op is ops.reshape:
            node.args = node.args[0].args[0], node.args[1]
        if node.op in (ops.reshape, ops.expand, aten.slice.Tensor) and node.shape == node.args[0].shape:
            kept[node] = node.args[0]
        elif node.op is ops.constant:
            kept[node] = node
        else:
            key = node.op, node.output, node.args, tuple(node.kwargs.items()), node.dtype
            kept[node] = known.setdefault((*key, node.scope if node.op is ops.experts else ""), node)
    return replace(kept[output])
