"""The checks that a case of an all-to-all dispatch backend runs. Each rank is a thread, and all share one device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pkgutil import resolve_name
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from core.api import DispatchNeed
from core.kernel_checks.causes import NotRun, bucket_counts, check_each_count
from core.kernel_checks.dispatch import DispatchCase, Load
from core.kernel_checks.graphs import capture
from core.layers.groups import Group
from core.testing.conformance.cases.design import Case
from core.testing.conformance.checks.building import Check, replay_name
from core.testing.threads import Threads

_Result = TypeVar("_Result")
_MOST_FIXED_TOKENS = 128


@dataclass(frozen=True, slots=True)
class _Tape:
    """The rows of each of a step's exchanges."""

    sent: list[Tensor] = field(default_factory=list)
    received: list[Tensor] = field(default_factory=list)


class _TapedGroup(Group):
    """One rank's group, which can keep the rows of its exchanges, so that the rank can later repeat a step alone."""

    def __init__(self, peers: Group) -> None:
        self.rank, self.size = peers.rank, peers.size
        self._peers = peers
        self._recording: _Tape | None = None
        self._playing: Iterator[tuple[Tensor, Tensor]] | None = None

    @property
    def process_group(self) -> Any:
        raise NotRun("it needs a torch.distributed group, and these ranks are threads; the start-up probe checks it")

    def all_to_all(self, x: Tensor, sent: Sequence[int] | None = None, received: Sequence[int] | None = None) -> Tensor:
        return self._exchange(partial(self._peers.all_to_all, sent=sent, received=received), x)

    def all_gather(self, x: Tensor) -> Tensor:
        return self._exchange(self._peers.all_gather, x)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return self._exchange(self._peers.reduce_scatter, x)

    def _exchange(self, collective: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if self._playing:
            outgoing, incoming = next(self._playing)
            outgoing.copy_(x)
            return incoming.clone()
        out = collective(x)
        if self._recording:
            self._recording.sent.append(x.clone())
            self._recording.received.append(out.clone())
        return out

    def record(self) -> _Tape:
        """Return a new tape, on which the next exchanges are kept."""
        self._recording = _Tape()
        return self._recording

    def play(self, tape: _Tape) -> None:
        """Answer the next exchanges from a tape, and overwrite its `sent` with what they send."""
        self._playing = zip(tape.sent, tape.received, strict=True)


def dispatch_checks(case: Case) -> Iterator[Check]:
    """Yield the checks of a dispatch case."""
    small, large = case.design.machine.batch_sizes

    def check(tokens: int, fixed: bool = False, load: Load = "even") -> None:
        _on_every_rank(case, lambda layer, _: layer.check(tokens, fixed, load))

    for name, tokens in {"one token": 1, f"{small} tokens": small, f"{large:,} tokens": large}.items():
        yield name, partial(check, tokens)
    yield "all tokens to the same experts", partial(check, small, load="skewed")
    if case.design.offer.graph != "none":
        yield (
            "fixed shapes",
            partial(check_each_count, (1, small, _MOST_FIXED_TOKENS), "tokens", partial(check, fixed=True)),
        )
        yield "fixed shapes, all tokens to the same experts", partial(check, small, True, "skewed")
    if replay := replay_name(case):
        yield replay, partial(_check_replay, case, small)
    if case.has_large_batches:
        counts = bucket_counts(case.design.machine.largest_batch[0])
        yield "every bucket of token counts", partial(check_each_count, counts, "tokens", check)


def _on_every_rank(case: Case, work: Callable[[DispatchCase, _TapedGroup], _Result]) -> list[_Result]:
    """Make each rank's dispatcher in a thread of its own, and return each rank's `work(layer, group)`."""
    need, threads = cast(DispatchNeed, case.need), Threads()
    shared = case.design.machine.context(need.dtype, case.options)
    fixed = 0 if case.design.offer.graph == "none" else _MOST_FIXED_TOKENS
    groups = list(map(_TapedGroup, threads.group(need.ep_size)))

    @torch.inference_mode()
    def run(rank: int) -> _Result:
        context = replace(shared, expert_group=groups[rank], max_fixed_tokens=fixed)
        dispatcher = resolve_name(case.design.installed.backend.factory)(need, context)
        return work(DispatchCase(dispatcher, case.design.offer.activation_quant), groups[rank])

    return threads.run(run, need.ep_size)


def step_of_one_rank(case: Case, tokens: int) -> Callable[[], Tensor]:
    """Return a dispatch and a combine that one rank can repeat alone, to time all but the transfers."""
    return _taped_steps(case, tokens, ["even"])[0].repeat


@dataclass(frozen=True, slots=True)
class _TapedStep:
    """One rank's step, with all that it sent and received."""

    layer: DispatchCase
    group: _TapedGroup
    fixed: bool
    inputs: list[Tensor]
    tape: _Tape

    def repeat(self) -> Tensor:
        self.group.play(self.tape)
        return self.layer.run(self.inputs, self.fixed)


def _taped_steps(case: Case, tokens: int, loads: Sequence[Load]) -> list[_TapedStep]:
    """Run a step for each load on all ranks, and return the last rank's steps."""
    fixed = case.design.offer.graph != "none"

    def run(layer: DispatchCase, group: _TapedGroup) -> list[_TapedStep]:
        steps = []
        for load in loads:
            steps.append(_TapedStep(layer, group, fixed, layer.inputs(tokens, load), group.record()))
            layer.run(steps[-1].inputs, fixed)
        return steps

    return _on_every_rank(case, run)[-1]


def _check_replay(case: Case, tokens: int) -> None:
    """Capture one rank's step, and replay it on other tokens. Threads cannot capture together, hence the tapes."""
    captured, later = _taped_steps(case, tokens, ["even", "skewed"])
    buffers, values = ([*each.inputs, *each.tape.received] for each in (captured, later))
    if [each.shape for each in buffers] != [each.shape for each in values]:
        raise AssertionError("with fixed shapes, the sizes of its exchanges depend on the routing")
    out, again = capture(captured.repeat, buffers[0].device)
    for buffer, each in zip(buffers, values, strict=True):
        buffer.copy_(each)
    again()
    later.layer.compare(out, later.inputs)
    if not all(map(torch.equal, captured.tape.sent, later.tape.sent)):
        raise AssertionError("a replayed graph sends other rows than the same step does without a graph")
